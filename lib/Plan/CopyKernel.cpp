#include "CopyKernel.h"

#include <numeric>

using namespace mlir;
using namespace mlir::te;

/// The most bytes that one instruction can move at each place of `side`.
static int64_t getAlignment(const LineCopy::Side &side) {
  constexpr int64_t kWidestAccess = 16;
  int64_t alignment = std::gcd(kWidestAccess, std::gcd(side.step, side.pitch));
  for (Value memory = side.memory; auto piece = memory.getDefiningOp<plan::PieceOp>();
       memory = piece.getBuffer())
    alignment = std::gcd(alignment, int64_t(piece.getStep()));
  return alignment;
}

static void addDeviceCall(OpBuilder &builder, Location location, const LineCopy &copy,
                          ValueRange buffers, const ProgramDims &dims) {
  constexpr int64_t kThreads = 256;
  int64_t unit = std::gcd(copy.length, std::gcd(getAlignment(copy.from), getAlignment(copy.to)));
  int64_t bytes = copy.chunks * copy.lines * copy.length;
  ArrayAttr parameters = builder.getI64ArrayAttr(
      {kThreads, unit, copy.chunks, copy.lines, copy.length / unit, copy.from.step / unit,
       copy.from.pitch / unit, copy.to.step / unit, copy.to.pitch / unit});
  AffineExpr ctas = builder.getAffineConstantExpr(llvm::divideCeilSigned(bytes / unit, kThreads));
  kernel::DeviceCallOp::create(builder, location, "copy_lines", parameters, buffers,
                               dims.getMap({}), dims.getMap(ctas), kThreads, 2 * bytes,
                               "core/copy_lines.cuh");
}

plan::LaunchOp te::createCopyLaunch(OpBuilder &builder, SymbolTable &symbols, Location location,
                                    StringAttr label, ArrayRef<LineCopy> copies,
                                    const ProgramDims &dims) {
  OpBuilder inKernel(builder.getContext());
  auto kernel = kernel::KernelOp::create(inKernel, location, "copy_chunks");
  Block *body = inKernel.createBlock(&kernel.getRegion());
  auto inputs = llvm::map_to_vector(copies, [](const LineCopy &copy) { return copy.from.memory; });
  auto outputs = llvm::map_to_vector(copies, [](const LineCopy &copy) { return copy.to.memory; });
  for (Value memory : llvm::concat<Value>(inputs, outputs))
    body->addArgument(memory.getType(), location);
  for (auto [index, copy] : llvm::enumerate(copies))
    addDeviceCall(inKernel, location, copy,
                  {body->getArgument(index), body->getArgument(copies.size() + index)}, dims);

  Operation *entry = builder.getBlock()->getParentOp();
  StringAttr name = symbols.insert(kernel, entry->getIterator());
  return plan::LaunchOp::create(builder, location, label, /*signature=*/nullptr,
                                FlatSymbolRefAttr::get(name), inputs, outputs,
                                /*updated=*/nullptr, builder.getStrArrayAttr({"copy"}));
}
