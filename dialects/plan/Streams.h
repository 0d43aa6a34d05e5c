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
/// On a launch: the inputs in which it only raises maxima. Such launches may run at the same time.
constexpr StringLiteral kRaisesAttr = "te_plan.raises";

int64_t getStream(Operation *command);
void setStream(Operation *command, int64_t stream);
int64_t getSpareSms(Operation *command);

/// Whether one of the commands writes bytes that the other touches, wherever buffers are placed,
/// unless both only raise them.
bool dependOnEachOther(Operation *lhs, Operation *rhs);

/// A command of each stream, or -1.
using PerStream = std::array<int64_t, kStreams>;
constexpr PerStream kNoCommands = {-1, -1, -1, -1, -1, -1, -1, -1};
static_assert(kNoCommands.back() == -1);

/// Finds the commands that depend on each other, without going through all pairs.
class HazardTracker {
public:
  /// Takes the next command; they are counted from 0. Returns the last before it on each stream
  /// that it depends on.
  PerStream add(Operation *command);

private:
  /// The last commands to touch a buffer or a piece.
  struct Touches {
    Value memory;
    PerStream any = kNoCommands, writes = kNoCommands, besidesRaising = kNoCommands;
  };

  /// A hash table of values this large would not stay in the cache.
  llvm::MapVector<BufferOp, SmallVector<Touches, 1>> touches;
  int64_t count = 0;
};

/// The order that streams and events give to an entry's commands, which are counted from 0.
class StreamOrder {
public:
  explicit StreamOrder(EntryOp entry);

  ArrayRef<Operation *> getCommands() const { return commands; }

  /// Whether all commands are on the caller's stream.
  bool isSequential() const { return commandsOf[0].size() == commands.size(); }

  /// Whether command `first` has ended when `second` starts. One past the last command stands for
  /// the caller's next work.
  bool precedes(int64_t first, int64_t second) const {
    return starts[second].finished[streams[first]] >= first;
  }

  /// The last of `earlier` that may still run when `command` starts, or -1.
  int64_t findUnfinished(const PerStream &earlier, int64_t command) const;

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
    void learn(const Knowledge &other);

    /// For each stream, the last command that has ended.
    PerStream finished = kNoCommands;
    bool followsCaller = false;
  };

  SmallVector<Operation *> commands;
  SmallVector<int64_t> streams;
  std::array<SmallVector<int64_t, 0>, kStreams> commandsOf;
  std::vector<Knowledge> starts;
};

/// As for the entry that `order` is of.
llvm::MapVector<BufferOp, BufferUse> getBufferUses(const StreamOrder &order);

/// (C5) of an entry, for one of its ops. A StreamOrder relies on it.
LogicalResult verifyCounts(Operation *command);

/// (C6) and (C7) of an entry.
LogicalResult verifyOrder(const StreamOrder &order);

} // namespace mlir::te::plan

#endif // TE_DIALECTS_PLAN_STREAMS_H
