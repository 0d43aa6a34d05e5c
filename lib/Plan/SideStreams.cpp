#include "SideStreams.h"

#include "dialects/plan/Streams.h"
#include "te/Target/Speeds.h"

using namespace mlir;
using namespace mlir::te;

static constexpr int64_t kFirstStream = plan::kCommunicationStream + 1;

/// The `m`, `n` and `k` of a GEMM without groups; null for any other command.
static AffineMap getGemmSizes(Operation *command, const SymbolTable &symbols) {
  if (auto gemm = dyn_cast<plan::GemmOp>(command))
    return gemm.getSizes();
  auto launch = dyn_cast<plan::LaunchOp>(command);
  kernel::MainloopOp gemm = launch ? plan::getKernel(launch, symbols).getMainloop() : nullptr;
  return gemm && !gemm.getTable() ? gemm.getSizes() : AffineMap();
}

/// A GEMM that fills the card only takes turns with its neighbour, and keeps its operands longer.
/// On an H200, moving the others made gpt2-block 2% faster, and 6% under `block`.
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

static void moveGemms(ArrayRef<Operation *> commands, const SymbolTable &symbols,
                      const ProgramDims &dims) {
  constexpr int64_t kSideStreams = 2;
  SmallVector<Operation *> moved;
  plan::HazardTracker later;
  for (Operation *command : llvm::reverse(commands)) {
    bool isAwaited = later.add(command) != plan::kNoCommands;
    AffineMap sizes = getGemmSizes(command, symbols);
    if (sizes && leavesRoom(sizes, dims) && !isAwaited && command != commands.back())
      moved.push_back(command);
  }
  for (auto [index, command] : llvm::enumerate(llvm::reverse(moved)))
    plan::setStream(command, kFirstStream + int64_t(index) % kSideStreams);
}

/// cuDNN's attention leaves most of the memory's bandwidth, and unlike a persistent kernel it
/// shares the card. Weight casts beside it made the Llama blocks 1% faster on an H200.
static void moveKernelsBeside(Operation *attention, ArrayRef<Operation *> before,
                              const SymbolTable &symbols, const ProgramDims &dims) {
  constexpr int64_t kLeastBytes = 16 << 20;
  for (Operation *command : llvm::reverse(before)) {
    auto launch = dyn_cast<plan::LaunchOp>(command);
    if (!launch || plan::getKernel(launch, symbols).getMainloop() ||
        plan::getKernel(launch, symbols).getBytesMoved(dims) < kLeastBytes ||
        plan::dependOnEachOther(launch, attention))
      return;
    plan::setStream(launch, kFirstStream);
  }
}

/// A large temporary would live as long as anything else runs beside its kernel.
static bool mayTakeTurns(plan::LaunchOp launch, const SymbolTable &symbols,
                         const ProgramDims &dims) {
  constexpr int64_t kLeastBytes = 2 << 20, kMostTemporaryBytes = 1 << 20;
  auto isLargeTemporary = [](Value operand) {
    plan::BufferOp buffer =
        isa<kernel::BufferType>(operand.getType()) ? plan::getBuffer(operand) : nullptr;
    return buffer && buffer.getSpace() == plan::Space::Workspace &&
           int64_t(buffer.getBytes()) > kMostTemporaryBytes;
  };
  return plan::getKernel(launch, symbols).getBytesMoved(dims) >= kLeastBytes &&
         llvm::none_of(launch->getOperands(), isLargeTemporary);
}

/// An optimizer is many kernels that need nothing of each other. On streams in turn, one fills the
/// card while another starts or ends. On an H200, that of Qwen3 0.6B takes 14% less time with two
/// streams, 20% with three, and no less with five.
static void alternateKernels(ArrayRef<Operation *> commands, const SymbolTable &symbols,
                             const ProgramDims &dims) {
  constexpr int64_t kLeastTurns = 4, kSideStreams = 3;
  SmallVector<std::pair<Operation *, int64_t>> moved;
  int64_t turn = 0;
  for (Operation *command : commands) {
    if (isa<plan::ZeroOp>(command))
      continue;
    auto launch = dyn_cast<plan::LaunchOp>(command);
    if (!launch || plan::getKernel(launch, symbols).getMainloop())
      return;
    if (!mayTakeTurns(launch, symbols, dims))
      continue;
    if (!moved.empty() && !plan::dependOnEachOther(moved.back().first, launch))
      ++turn;
    moved.emplace_back(launch, kFirstStream + turn % kSideStreams);
  }
  if (turn >= kLeastTurns)
    for (auto [launch, stream] : moved)
      plan::setStream(launch, stream);
}

void te::useSideStreams(plan::EntryOp entry, const SymbolTable &symbols, const ProgramDims &dims) {
  // Transfers have a claim on the idle multiprocessors, and streams may be assigned already.
  if (llvm::any_of(*entry.getBody(), llvm::IsaPred<plan::CollectiveOp, plan::SignalOp>))
    return;
  plan::StreamOrder order(entry);
  ArrayRef<Operation *> commands = order.getCommands();
  moveGemms(commands, symbols, dims);
  alternateKernels(commands, symbols, dims);
  for (auto [index, command] : llvm::enumerate(commands))
    if (isa<plan::AttentionOp>(command))
      moveKernelsBeside(command, commands.take_front(index), symbols, dims);
}
