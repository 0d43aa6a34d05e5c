// Which commands of an entry may run at the same time.

#ifndef TE_DIALECTS_PLAN_STREAMS_H
#define TE_DIALECTS_PLAN_STREAMS_H

#include "dialects/plan/Ops.h"

#include <array>

namespace mlir::te::plan {

/// Stream 0 is the caller's. The runtime makes the others, and gives the first of them priority.
constexpr int64_t kCommunicationStream = 1;
constexpr int64_t kStreams = 8;

/// On a command: its stream, if not 0.
constexpr StringLiteral kStreamAttr = "te_plan.stream";
/// On a command: the multiprocessors that a GEMM leaves to NCCL, if any.
constexpr StringLiteral kSpareSmsAttr = "te_plan.spare_sms";

int64_t getStream(Operation *command);
void setStream(Operation *command, int64_t stream);
int64_t getSpareSms(Operation *command);

/// Whether one of the commands writes bytes that the other touches, wherever buffers are placed.
bool dependOnEachOther(Operation *lhs, Operation *rhs);

/// The order that streams and events give to an entry's commands, which are counted from 0.
class StreamOrder {
public:
  explicit StreamOrder(EntryOp entry);

  ArrayRef<Operation *> getCommands() const { return commands; }

  /// Whether command `first` has ended when `second` starts. One past the last command stands for
  /// the caller's next work.
  bool precedes(int64_t first, int64_t second) const {
    return starts[second].finished[streams[first]] >= first;
  }

  /// As the function of that name, and quick for commands that share no buffer.
  bool dependOnEachOther(int64_t lhs, int64_t rhs) const;

  /// The earlier commands that may still run when `command` starts, the latest first.
  SmallVector<int64_t> getUnfinished(int64_t command) const;

  /// Whether a command starts after the work that the caller enqueued before the entry.
  bool followsCaller(int64_t command) const { return starts[command].followsCaller; }

  /// The last command that may start before `command` has ended, which may be itself.
  int64_t getLastOverlap(int64_t command) const;

  /// The commands on other streams that `command` is the first of its own to wait for.
  SmallVector<Operation *> getAwaited(int64_t command) const;

  /// Notes a new wait: `command` starts after `earlier` has ended, or with -1 after the entry has
  /// started. The commands that follow it do not learn of that.
  void addWait(int64_t command, int64_t earlier);

private:
  /// What is certain at some point of a stream.
  struct Knowledge {
    Knowledge() { finished.fill(-1); }
    void learn(const Knowledge &other);

    /// For each stream, the last command that has ended.
    std::array<int64_t, kStreams> finished{};
    bool followsCaller = false;
  };

  SmallVector<Operation *> commands;
  SmallVector<int64_t> streams;
  std::vector<SmallVector<Operation *>> buffers;
  std::array<SmallVector<int64_t, 0>, kStreams> commandsOf;
  std::vector<Knowledge> starts;
};

/// (C5) to (C7) of an entry.
LogicalResult verifyStreams(EntryOp entry);

} // namespace mlir::te::plan

#endif // TE_DIALECTS_PLAN_STREAMS_H
