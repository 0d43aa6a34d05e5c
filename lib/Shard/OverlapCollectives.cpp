#include "Interleaving.h"
#include "Rings.h"
#include "dialects/te/Ranks.h"
#include "te/Shard/Passes.h"
#include "te/Support/Remarks.h"
#include "te/Transforms/EntryValues.h"
#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/Support/FormatVariadic.h"

namespace mlir::te {
#define GEN_PASS_DEF_OVERLAPCOLLECTIVESPASS
#include "te/Shard/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::shard;

static SmallVector<Operation *> getCollectives(func::FuncOp entry) {
  return llvm::filter_to_vector(llvm::make_pointer_range(entry.front()), isCollective);
}

/// Amaxes, counts and the gradients of vectors are too small to be worth a remark.
static bool movesRows(Operation *collective) {
  auto reduce = dyn_cast<AllReduceOp>(collective);
  return getShape(collective->getOperand(0).getType()).size() > 1 &&
         !(reduce && reduce.getKind() == Reduction::Max);
}

/// Whether another GEMM gives the gradient of the weight that `gemm` reads.
static bool hasWeightGradient(Operation *gemm) {
  return llvm::any_of(*gemm->getBlock(), [&](Operation &op) {
    return isWeightGradient(&op) && getLayer(&op) == getLayer(gemm);
  });
}

namespace {
class EntryOverlap {
public:
  EntryOverlap(func::FuncOp entry, const Timing &timing, bool always)
      : entry(entry), timing(timing), always(always) {}

  void run() {
    eraseDeadOps(entry);
    Interleaving plain(entry, timing, always);
    for (Operation *collective : getCollectives(entry))
      considerRing(collective, plain);

    Interleaving order(entry, timing, always);
    for (Operation *collective : getCollectives(entry))
      if (reasons.contains(collective) && !order.isOverlapped(collective) && movesRows(collective))
        emitRemark(collective->getLoc(), RemarkKind::DeclinedOverlap)
            << collective->getName().getStringRef() << " in @" << entry.getName()
            << " is not overlapped: no other work is worth running beside it, and "
            << reasons.at(collective);
    order.apply();
  }

private:
  void considerRing(Operation *collective, const Interleaving &plain) {
    auto [gemm, reason] = findRingPartner(collective);
    if (getRanks(collective).getSize() == 1)
      return;
    if (gemm && !always)
      reason = findLoss(collective, gemm, plain.getExposed(collective));
    else if (gemm && isa<ReduceScatterOp>(collective) && hasWeightGradient(gemm))
      reason = "it is left for the GEMM of the weight's gradient to hide";
    if (reason.empty())
      formRing(collective, gemm);
    else
      reasons[collective] = reason;
  }

  /// Why a ring would not pay, if it would not.
  std::string findLoss(Operation *collective, Operation *gemm, double exposed) const {
    int64_t ranks = getRanks(collective).getSize();
    double chunk = timing.compute(gemm, ranks);
    // The product goes through memory once more: to be summed, or for want of an epilogue.
    double ring = std::max(double(ranks) * chunk, chunk + exposed) +
                  Timing::stream(gemm->getResult(0).getType());
    double plain = timing.compute(gemm) + exposed;
    // The model is rough, and a ring has many more launches.
    constexpr double kMargin = 0.95;
    if (ring < kMargin * plain)
      return "";
    return llvm::formatv(
        "a ring with the GEMM of \"{0}\" would gain too little, at about {1:f0} us against {2:f0}",
        getLayer(gemm).getValue(), ring, plain);
  }

  func::FuncOp entry;
  const Timing &timing;
  bool always;
  /// Why each collective that is left forms no ring.
  DenseMap<Operation *, std::string> reasons;
};

struct OverlapCollectives : te::impl::OverlapCollectivesPassBase<OverlapCollectives> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(overlap(getOperation())))
      signalPassFailure();
  }

  LogicalResult overlap(ModuleOp module) {
    if (failed(verifyProgram(module)))
      return failure();
    if (!(linkBandwidth > 0) || !(linkLatency >= 0) || ncclSms < 0)
      return emitError(module.getLoc())
             << "link-bandwidth must be positive, and link-latency and nccl-sms not negative";
    if (getRankGroups(module).empty()) {
      markAllAnalysesPreserved();
      if (always)
        return emitError(module.getLoc())
               << "there is nothing to overlap: the program has one rank";
      return success();
    }
    Timing timing{linkBandwidth, linkLatency, ncclSms};
    for (auto entry : module.getOps<func::FuncOp>())
      if (SmallVector<Operation *> collectives = getCollectives(entry);
          !collectives.empty() && llvm::none_of(collectives, isStarted))
        EntryOverlap(entry, timing, always).run();
    return success();
  }
};
} // namespace
