// An order of an entry point's products and collectives in which transfers run beside products.

#ifndef TE_LIB_SHARD_INTERLEAVING_H
#define TE_LIB_SHARD_INTERLEAVING_H

#include "Timing.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::te::shard {

/// Products keep their order, but for *fillers*: those that only results need, as weight gradients
/// are. They are held back until a transfer would leave the GPU idle. A collective starts when its
/// operands are there; one that only fillers need starts beside an earlier product.
class Interleaving {
public:
  /// With `always`, a filler is used however little that gains.
  Interleaving(func::FuncOp entry, const Timing &timing, bool always);

  /// Whether anything is computed while `collective` is under way.
  bool isOverlapped(Operation *collective) const { return transfers.lookup(collective).overlapped; }

  /// For how long the GPU waits for it.
  double getExposed(Operation *collective) const { return transfers.lookup(collective).exposed; }

  /// Puts the ops in this order, and gives each overlapped collective a start and a wait.
  void apply();

private:
  struct Transfer {
    double end = 0, exposed = 0;
    bool overlapped = false, awaited = false;
  };
  struct Step {
    Operation *op;
    bool isWait;
  };

  void findSources();
  void classify();
  double getStall(Operation *op) const;
  void place(Operation *op);
  void finish(Operation *op);
  void start(Operation *collective);
  void await(Operation *collective);
  void run(double duration);
  void startReadyCollectives();
  void prefetchBeside(Operation *product);
  void fillStall(Operation *op);

  func::FuncOp entry;
  const Timing &timing;
  bool always;

  /// For each op, the nearest products and collectives that it depends on.
  DenseMap<Operation *, SetVector<Operation *>> sources;
  /// The products and collectives of which each is a source, and how many of their own sources
  /// are still to be placed, or awaited.
  DenseMap<Operation *, SmallVector<Operation *>> readers;
  DenseMap<Operation *, size_t> unfinished;
  /// The collectives that could start without a wait that has not been placed, and those under way
  /// beside which nothing has run.
  SmallVector<Operation *> ready, unhidden;
  /// Each holds those that are not placed yet, in their first order.
  SetVector<Operation *> critical, fillers, prefetches;

  DenseSet<Operation *> placed;
  llvm::MapVector<Operation *, Transfer> transfers;
  SmallVector<Step> steps;
  double now = 0, linkFree = 0, weightCasts = 0;
};

} // namespace mlir::te::shard

#endif // TE_LIB_SHARD_INTERLEAVING_H
