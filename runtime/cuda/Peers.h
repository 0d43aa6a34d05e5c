// The other ranks of a loaded program.

#ifndef TE_RUNTIME_CUDA_PEERS_H
#define TE_RUNTIME_CUDA_PEERS_H

#include "runtime/cuda/Communicator.h"

namespace te::runtime {

class Peers {
public:
  Peers(const Driver &driver, const format::Program &program, uint32_t loadFlags)
      : driver(driver), program(program), alone((loadFlags & TE_LOAD_ALONE) != 0),
        trustsPeers((loadFlags & TE_LOAD_TRUST_PEERS) != 0) {}

  /// One for each group.
  void connect(std::vector<std::shared_ptr<Communicator>> given);

  int64_t getRank(uint32_t group) const;

  /// Around an entry, on the caller's stream.
  void beginEntry(const format::Entry &entry, const Frame &frame);
  void endEntry(CUstream stream) noexcept;

  void communicate(const format::Collective &collective, const Frame &frame);

private:
  /// Waits for the peers.
  void requireSameProgram(std::span<const std::shared_ptr<Communicator>> given) const;
  Communicator &get(uint32_t group) const;
  void mirror(const format::Collective &collective, const Frame &frame) const;

  const Driver &driver;
  const format::Program &program;
  /// This is rank 0 of each group, and takes every peer to hold what it does.
  const bool alone;
  const bool trustsPeers;
  std::vector<std::shared_ptr<Communicator>> communicators;
  /// Those that the running entry uses.
  std::vector<Communicator *> watched;
};

} // namespace te::runtime

#endif // TE_RUNTIME_CUDA_PEERS_H
