#include "SideStreams.h"

#include "dialects/plan/Streams.h"
#include "te/Target/Speeds.h"

using namespace mlir;
using namespace mlir::te;

static constexpr int64_t kFirstStream = plan::kCommunicationStream + 1;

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

static void moveGemms(ArrayRef<Operation *> commands, const ProgramDims &dims) {
  constexpr int64_t kSideStreams = 2;
  int64_t moved = 0;
  for (auto [index, command] : llvm::enumerate(commands)) {
    AffineMap sizes = getGemmSizes(command);
    ArrayRef<Operation *> later = commands.drop_front(index + 1);
    if (sizes && leavesRoom(sizes, dims) && !later.empty() &&
        llvm::none_of(later, [&](Operation *op) { return plan::dependOnEachOther(command, op); }))
      plan::setStream(command, kFirstStream + moved++ % kSideStreams);
  }
}

/// Attention leaves most of the memory's bandwidth, and unlike a GEMM it shares the card.
static void moveKernelsBeside(Operation *attention, ArrayRef<Operation *> before,
                              const ProgramDims &dims) {
  constexpr int64_t kLeastBytes = 16 << 20;
  for (Operation *command : llvm::reverse(before)) {
    auto launch = dyn_cast<plan::LaunchOp>(command);
    if (!launch || plan::getKernel(launch).getMainloop() ||
        plan::getKernel(launch).getBytesMoved(dims) < kLeastBytes ||
        plan::dependOnEachOther(launch, attention))
      return;
    plan::setStream(launch, kFirstStream);
  }
}

void te::useSideStreams(plan::EntryOp entry, const ProgramDims &dims) {
  // Transfers have a claim on the idle multiprocessors, and streams may be assigned already.
  if (llvm::any_of(*entry.getBody(), llvm::IsaPred<plan::CollectiveOp, plan::SignalOp>))
    return;
  plan::StreamOrder order(entry);
  ArrayRef<Operation *> commands = order.getCommands();
  moveGemms(commands, dims);
  for (auto [index, command] : llvm::enumerate(commands))
    if (isa<plan::AttentionOp>(command))
      moveKernelsBeside(command, commands.take_front(index), dims);
}
