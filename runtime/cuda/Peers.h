// The other ranks of a loaded program.

#ifndef TE_RUNTIME_CUDA_PEERS_H
#define TE_RUNTIME_CUDA_PEERS_H

#include "runtime/cuda/Communicator.h"

namespace te::runtime {

class Peers {
public:
  /// A program that is `alone` is rank 0 of each group, and takes every peer to hold what it does.
  Peers(const Driver &driver, const format::Program &program, bool alone)
      : driver(driver), program(program), alone(alone) {}

  /// One for each group. Checks with the peers that they hold the same program.
  void connect(std::vector<std::shared_ptr<Communicator>> given);

  int64_t getRank(uint32_t group) const;

  /// Around an entry, on the caller's stream.
  void beginEntry(const format::Entry &entry, const Frame &frame);
  void endEntry(CUstream stream) noexcept;

  void communicate(const format::Collective &collective, const Frame &frame);

private:
  Communicator &get(uint32_t group) const;
  void mirror(const format::Collective &collective, const Frame &frame) const;

  const Driver &driver;
  const format::Program &program;
  const bool alone;
  std::vector<std::shared_ptr<Communicator>> communicators;
  /// Those that the running entry uses.
  std::vector<Communicator *> watched;
};

} // namespace te::runtime

#endif // TE_RUNTIME_CUDA_PEERS_H
