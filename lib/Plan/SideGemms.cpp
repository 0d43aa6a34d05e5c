#include "SideGemms.h"

#include "dialects/plan/Streams.h"
#include "te/Target/Speeds.h"

using namespace mlir;
using namespace mlir::te;

/// The `m`, `n` and `k` of a GEMM without groups; null for any other command.
static AffineMap getGemmSizes(Operation *command) {
  if (auto gemm = dyn_cast<plan::GemmOp>(command))
    return gemm.getSizes();
  auto launch = dyn_cast<plan::LaunchOp>(command);
  kernel::MainloopOp gemm = launch ? plan::getKernel(launch).getMainloop() : nullptr;
  return gemm && !gemm.getTable() ? gemm.getSizes() : AffineMap();
}

/// A GEMM that fills the card only takes turns with its neighbour, and keeps its operands longer.
static bool leavesRoom(AffineMap sizes, const ProgramDims &dims) {
  constexpr int64_t kTileRows = 128, kTileColumns = 256;
  // Below this, the events cost the host more than the device gains.
  constexpr double kLeastFlops = 4e9, kMostFilled = 0.85;
  auto bound = [&](unsigned size) { return dims.getBound(sizes.getResult(size)); };
  int64_t tiles =
      llvm::divideCeilSigned(bound(0), kTileRows) * llvm::divideCeilSigned(bound(1), kTileColumns);
  return 2 * double(bound(0)) * double(bound(1)) * double(bound(2)) >= kLeastFlops &&
         double(tiles) < kMostFilled * double(llvm::alignTo(tiles, speeds::kMultiprocessors));
}

void te::moveGemmsAside(plan::EntryOp entry, const ProgramDims &dims) {
  constexpr int64_t kFirstStream = plan::kCommunicationStream + 1, kSideStreams = 2;
  // Transfers have a claim on the idle multiprocessors, and streams may be assigned already.
  if (llvm::any_of(*entry.getBody(), llvm::IsaPred<plan::CollectiveOp, plan::SignalOp>))
    return;
  plan::StreamOrder order(entry);
  int64_t moved = 0;
  for (auto [index, command] : llvm::enumerate(order.getCommands())) {
    AffineMap sizes = getGemmSizes(command);
    ArrayRef<Operation *> later = order.getCommands().drop_front(index + 1);
    if (sizes && leavesRoom(sizes, dims) && !later.empty() &&
        llvm::none_of(later, [&](Operation *op) { return plan::dependOnEachOther(command, op); }))
      plan::setStream(command, kFirstStream + moved++ % kSideStreams);
  }
}
