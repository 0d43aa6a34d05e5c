// The walk over an entry's commands. It checks arguments and resolves sizes and addresses, and
// leaves the work to a back end.

#ifndef TE_RUNTIME_CORE_EXECUTOR_H
#define TE_RUNTIME_CORE_EXECUTOR_H

#include "runtime/core/Artifact.h"
#include "runtime/core/GemmSteps.h"
#include "runtime/core/SavedLayout.h"
#include "te/runtime.h"

#include <cstddef>

namespace te::runtime {

/// One run of an entry.
struct Frame {
  const Sizes &sizes;
  /// The memory of each of the entry's buffers. A tensor's has its live length.
  std::span<const std::span<std::byte>> buffers;
  void *stream;
  bool record;
  bool skipTransfers = false;

  void *resolve(const format::Address &address) const {
    std::byte *base = buffers[address.buffer()].data();
    return base ? base + address.offset() : nullptr;
  }
  /// An absent address gives null.
  void *resolve(const format::Address *address) const {
    return address ? resolve(*address) : nullptr;
  }
  void *resolve(const std::optional<format::Address> &address) const {
    return address ? resolve(*address) : nullptr;
  }
  void *resolve(const format::Matrix *matrix) const {
    return matrix ? resolve(matrix->data()) : nullptr;
  }
};

/// Its methods throw Error.
class Backend {
public:
  virtual ~Backend() = default;

  /// The commands that follow have these sizes, until the next call.
  virtual void prepare(const Sizes &sizes) {}
  /// Called around the commands of each run. The second is called even if a command fails.
  virtual void beginEntry(const format::Entry &entry, const Frame &frame) {}
  virtual void endEntry() noexcept {}
  /// May enqueue all commands at once, if it has seen the same run before. Says whether it did.
  virtual bool replay(const format::Entry &entry, const Frame &frame) { return false; }
  /// Called before endEntry if a command has failed.
  virtual void abandonEntry() noexcept {}
  /// Runs a command on its own stream, or an event. A back end with one stream need not tell apart.
  virtual void schedule(const format::Command &command, const Frame &frame);
  /// Calls the method below that fits the command, unless there is nothing to compute.
  virtual void execute(const format::Command &command, const Frame &frame);

  /// Has at least one block.
  virtual void launch(const format::Launch &launch, const Frame &frame) = 0;
  /// Clears `rowBytes` at the start of each of `rows` rows that are `pitchBytes` apart.
  virtual void zero(void *data, int64_t rows, int64_t rowBytes, int64_t pitchBytes,
                    const Frame &frame) = 0;
  virtual void copy(const RowCopy &copy, const Frame &frame) = 0;
  /// Has positive m, n and k.
  virtual void gemm(const GemmCall &call, const Frame &frame) = 0;
  /// Runs the generic kernels, unless the back end has something better.
  virtual void attention(const format::Attention &attention, const Frame &frame);
  /// Both fail unless the back end has peers.
  virtual void communicate(const format::Collective &collective, const Frame &frame);
  virtual int64_t getRank(uint32_t group) const;

protected:
  void zeroMatrix(const format::Matrix &matrix, int64_t rows, int64_t columns, const Frame &frame);

private:
  void multiply(const format::Gemm &command, const Frame &frame);
};

class Executor {
public:
  /// Prepares `backend`, which must outlive the executor, for the bounds.
  Executor(std::shared_ptr<const Artifact> artifact, Backend &backend);

  void prepare(std::span<const int64_t> dimensions);
  void run(size_t entry, const te_run_args &args);

private:
  std::span<std::byte> bindPiece(const format::Piece &piece, int64_t bytes) const;
  void bindBuffers(const format::Entry &entry, const te_run_args &args);

  std::shared_ptr<const Artifact> artifact;
  Backend &backend;
  Sizes sizes;
  SavedLayout saved;
  /// Whether the back end has accepted `sizes`.
  bool prepared = false;
  std::vector<std::span<std::byte>> buffers;
};

} // namespace te::runtime

#endif // TE_RUNTIME_CORE_EXECUTOR_H
