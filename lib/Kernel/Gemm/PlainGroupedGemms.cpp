// te-form-plain-grouped-gemms: calls of the device library's grouped_product.cuh, whose parameter
// lists this follows.

#include "dialects/kernel/Annotations.h"
#include "dialects/te/Storage.h"
#include "lib/Kernel/CallBuilder.h"
#include "lib/Kernel/Fusion/TileOps.h"
#include "lib/Kernel/KernelName.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "te/Kernel/Passes.h"
#include "te/Support/Remarks.h"
#include "llvm/ADT/StringExtras.h"

namespace mlir::te {
#define GEN_PASS_DEF_FORMPLAINGROUPEDGEMMSPASS
#include "te/Kernel/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

constexpr int64_t kThreads = 256, kTileColumns = 64, kTileK = 16;
constexpr int64_t kSharedBytes = kTileK * (kGroupTileRows + kTileColumns + 2) * sizeof(float);

static SmallVector<int64_t> describeFactor(Type type, Direction direction, bool isStacked) {
  auto quantized = dyn_cast<QuantizedType>(type);
  int64_t rowStride = getStorage(type).front().pitch, columnStride = 1;
  if (quantized && quantized.isTransposed())
    std::swap(rowStride, columnStride);
  int64_t groupRows = 0;
  if (isStacked)
    groupRows =
        quantized ? getPaddedRows(quantized) / quantized.getGroups() : getShape(type)[1].bound;
  SmallVector<int64_t> fields = {
      direction == Direction::Columnwise, getColumns(type), rowStride, columnStride, groupRows,
      quantized && quantized.isGrouped()};
  if (!quantized || quantized.isPerTensor()) {
    fields.append(4, 0);
    return fields;
  }
  ScaleLayout layout = getScaleLayout(quantized, 0);
  fields.append({layout.rows, layout.columns, layout.locate(layout.rows, 0),
                 layout.locate(0, layout.columns)});
  return fields;
}

static bool isLegalOperand(Value operand) {
  auto quantized = dyn_cast<QuantizedType>(operand.getType());
  return !operand.getDefiningOp<SliceOp>() && (!quantized || !quantized.getSwizzled());
}

static void reportPlainKernel(GemmOpInterface gemm) {
  InFlightDiagnostic remark = emitRemark(gemm.getLoc(), RemarkKind::Fallback)
                              << gemm.getLabel() << " runs in a plain kernel without tensor cores";
  if (auto reason = gemm->getAttrOfType<StringAttr>(kNotGeneratedAttr))
    remark << ": " << reason.getValue();
}

static LogicalResult replace(GemmOpInterface gemm, SymbolTable &symbols, const ProgramDims &dims) {
  if (!llvm::all_of(gemm->getOperands(), isLegalOperand))
    return gemm.emitOpError("has a slice or swizzled scales; run te-legalize");
  reportPlainKernel(gemm);

  CallBuilder call(gemm.getLoc());
  auto builder = OpBuilder::atBlockEnd(call.getBody());
  // The table stands in for what is absent.
  Value table = call.read(gemm.getGroups());
  auto read = [&](Value value) { return value ? call.read(resolveView(value).source) : table; };
  auto readScales = [&](Value value) {
    return isa<QuantizedType>(value.getType()) ? call.read(value, kScalesPart) : table;
  };
  Value lhs = gemm.getLhs(), rhs = gemm.getRhs(), alpha = gemm.getAlpha(),
        product = gemm->getResult(0);
  bool isFp4 = isa<Float4E2M1FNType>(getElementType(lhs.getType()));
  SmallVector<Value> buffers = {table,
                                read(lhs),
                                readScales(lhs),
                                read(rhs),
                                readScales(rhs),
                                read(gemm.getBias()),
                                isFp4 ? call.read(lhs, kAmaxPart) : read(alpha),
                                isFp4 ? call.read(rhs, kAmaxPart) : table,
                                call.write(product)};

  auto groups = cast<GroupsType>(gemm.getGroups().getType());
  bool isWgrad = gemm.getRole() == GemmRole::Wgrad;
  int64_t count = groups.getCount(), width = getColumns(product.getType());
  ArrayAttr parameters = builder.getArrayAttr(
      {builder.getI64IntegerAttr(count), builder.getBoolAttr(isWgrad),
       builder.getI64IntegerAttr(width),
       builder.getDenseI64ArrayAttr(describeFactor(lhs.getType(), gemm.getLhsDirection(), false)),
       builder.getDenseI64ArrayAttr(
           describeFactor(rhs.getType(), gemm.getRhsDirection(), !isWgrad)),
       builder.getBoolAttr(bool(gemm.getBias())), builder.getBoolAttr(bool(alpha))});
  AffineExpr rows = dims.getElements(getShape(groups.getRows()));
  AffineExpr tiles =
      isWgrad ? dims.getElements(getShape(lhs.getType()).back()).ceilDiv(kGroupTileRows) * count
              : rows.ceilDiv(kGroupTileRows) + 2 * count;

  int64_t bytes = 0;
  for (Value matrix : {lhs, rhs, product})
    bytes += getPackedBytes(getElementType(matrix.getType()),
                            getMaxElements(getShape(matrix.getType())));
  DeviceCallOp::create(builder, gemm.getLoc(), "grouped_product", parameters, buffers,
                       dims.getMap(rows),
                       dims.getMap(tiles * llvm::divideCeilSigned(width, kTileColumns)), kThreads,
                       bytes, "moe/grouped_product.cuh", kSharedBytes);

  builder.setInsertionPoint(gemm);
  gemm->replaceAllUsesWith(call.finish(builder, symbols, toKernelName("plain_" + gemm.getLabel()),
                                       builder.getStrArrayAttr({getShortName(gemm)})));
  gemm.erase();
  return success();
}

namespace {
struct FormPlainGroupedGemms : te::impl::FormPlainGroupedGemmsPassBase<FormPlainGroupedGemms> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    SymbolTable symbols(module);
    ProgramDims dims(module);
    SmallVector<GemmOpInterface> gemms;
    for (auto entry : module.getOps<func::FuncOp>())
      entry.walk([&](GemmOpInterface gemm) {
        if (gemm.getGroups())
          gemms.push_back(gemm);
      });
    if (gemms.empty())
      markAllAnalysesPreserved();
    for (GemmOpInterface gemm : gemms)
      if (failed(replace(gemm, symbols, dims)))
        return signalPassFailure();
  }
};
} // namespace
