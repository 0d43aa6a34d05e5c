#include "FoldClears.h"

using namespace mlir;
using namespace mlir::te;

constexpr int64_t kWordBytes = 4, kMostBytes = 16 << 10;
/// Each is an argument of the kernel, and a CTA.
constexpr size_t kMostBuffers = 32;

static bool canClear(plan::LaunchOp launch, Value memory) {
  auto buffer = memory.getDefiningOp<plan::BufferOp>();
  // A caller's tensor may be shorter than its bounds.
  return buffer && buffer.getSpace() != plan::Space::Tensor && buffer.getBytes() <= kMostBytes &&
         buffer.getBytes() % kWordBytes == 0 &&
         llvm::none_of(launch->getOperands(),
                       [&](Value operand) { return plan::getBuffer(operand) == buffer; });
}

static void addClear(plan::LaunchOp launch, kernel::KernelOp kernel, Value buffer,
                     const ProgramDims &dims) {
  auto builder = OpBuilder::atBlockEnd(kernel.getBody());
  int64_t threads = kernel.getThreads(), bytes = plan::getMemoryBytes(buffer);
  kernel::DeviceCallOp::create(
      builder, launch.getLoc(), "clear", builder.getI64ArrayAttr({threads, bytes / kWordBytes}),
      kernel.getBody()->addArgument(buffer.getType(), launch.getLoc()),
      dims.getMap(ArrayRef<AffineExpr>()), dims.getMap(builder.getAffineConstantExpr(1)), threads,
      bytes, "core/clear.cuh");
  launch.getOutputsMutable().append(buffer);
}

void te::foldClears(plan::EntryOp entry, const SymbolTable &symbols,
                    const llvm::StringSet<> &shared, const ProgramDims &dims) {
  SmallVector<plan::ZeroOp> clears;
  plan::LaunchOp launch;
  for (Operation &op : entry.getOps()) {
    if (auto zero = dyn_cast<plan::ZeroOp>(op)) {
      clears.push_back(zero);
    } else if (plan::isCommand(&op)) {
      launch = dyn_cast<plan::LaunchOp>(op);
      break;
    }
  }
  if (!launch || clears.empty())
    return;
  kernel::KernelOp kernel = plan::getKernel(launch, symbols);
  if (kernel.getMainloop() || kernel.getPersistentCall() || shared.contains(kernel.getName()))
    return;
  for (plan::ZeroOp zero : clears) {
    if (zero.getBuffers().size() > kMostBuffers ||
        !llvm::all_of(zero.getBuffers(), [&](Value buffer) { return canClear(launch, buffer); }))
      continue;
    for (Value buffer : zero.getBuffers())
      addClear(launch, kernel, buffer, dims);
    zero.erase();
  }
}
