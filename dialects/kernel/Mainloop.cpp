// The rules and resources of te_kernel.mainloop, which mirror the device library's gemm.cuh.

#include "dialects/kernel/Ops.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

static constexpr int64_t kScaleBlock = 128;

LogicalResult TilingAttr::verify(function_ref<InFlightDiagnostic()> emitError, int64_t columns,
                                 int64_t stages, int64_t cluster, int64_t rasterGroup,
                                 int64_t threads, int64_t registers) {
  if (!llvm::is_contained({128, 256}, columns) || !llvm::is_contained({1, 2}, cluster) ||
      !llvm::is_contained({64, 128, 256}, threads))
    return emitError() << "a tiling has 128 or 256 columns, a cluster of 1 or 2, and 64, 128 or "
                          "256 threads";
  if (stages < 2 || stages > 8 || registers < 96 || registers > 232 || registers % 8 != 0)
    return emitError() << "a tiling has 2 to 8 stages, and 96 to 232 registers in steps of 8";
  if (rasterGroup <= 0 || rasterGroup > (1 << 16) || rasterGroup % (cluster * kRows) != 0)
    return emitError() << "a raster group is at most 65536 rows in steps of " << cluster * kRows
                       << ", not " << rasterGroup;
  return success();
}

MainloopOp KernelOp::getMainloop() {
  return getBody()->empty() ? nullptr : dyn_cast<MainloopOp>(getBody()->front());
}

KernelOp MainloopOp::getKernel() { return cast<KernelOp>((*this)->getParentOp()); }

SmallVector<int64_t, 2> kernel::getAccumulatorColumns(TileProgramOp tileProgram) {
  SmallVector<int64_t, 2> columns;
  for (AccumulatorOp accumulator : tileProgram.getOps<AccumulatorOp>())
    columns.push_back(int64_t(accumulator.getColumn()));
  llvm::sort(columns);
  columns.erase(llvm::unique(columns), columns.end());
  return columns;
}

static Type getElement(Value buffer) { return cast<BufferType>(buffer.getType()).getElementType(); }

AffineExpr MainloopOp::getProductRows() {
  return getSizes().getResult(0) * (getGrouping() == Grouping::K ? int64_t(getGroups()) : 1);
}

std::pair<AffineExpr, AffineExpr> MainloopOp::getStoredShape(unsigned operand,
                                                             const ProgramDims &dims) {
  AffineExpr rows = getSizes().getResult(operand), k = getSizes().getResult(2);
  auto pad = [&](AffineExpr &size) {
    AffineExpr bound = getAffineConstantExpr(dims.getBound(size), getContext());
    size = getMostTiles(bound, int64_t(getGroups()), /*gaps=*/false) * kGroupTileRows;
  };
  if (getScaling() != Scaling::None && getGrouping() == Grouping::K)
    pad(k);
  if (getScaling() != Scaling::None && getGrouping() == Grouping::Rows && operand == 0)
    pad(rows);
  return isTransposed(operand) ? std::pair(k, rows) : std::pair(rows, k);
}

/// Whether a tile program cuts its rows into tiles where the product does.
static bool hasSameTiles(MainloopOp gemm, TileProgramOp tileProgram) {
  if (tileProgram.getGroups())
    return gemm.getGrouping() != Grouping::None && *tileProgram.getGroups() == gemm.getGroups() &&
           tileProgram.getTable() ==
               (gemm.getGrouping() == Grouping::Rows ? gemm.getTable() : nullptr);
  return gemm.getGrouping() == Grouping::None ||
         (gemm.getGrouping() == Grouping::K &&
          gemm.getSizes().getResult(0).isMultipleOf(TilingAttr::kRows));
}

StringRef MainloopOp::whyIllegal(TileProgramOp tileProgram) {
  SmallVector<int64_t, 2> columns = getAccumulatorColumns(tileProgram);
  if (columns.size() > 2 || tileProgram.getRowCount() != getProductRows())
    return "needs the product's rows, and one range of its columns or two";
  if (!hasSameTiles(*this, tileProgram))
    return "needs the product's groups";
  int64_t unit = getScaling() == Scaling::RowsByBlocks ? kScaleBlock
                 : hasBlockScales()                    ? 4
                 : getBTransposed()                    ? 8
                                                       : 1;
  if (llvm::any_of(columns, [&](int64_t column) { return column % unit != 0; }))
    return "cuts a block of scales, or 16 bytes of a transposed operand";
  ScheduleAttr schedule = tileProgram.getScheduleAttr();
  int64_t width = getTiling().getColumns() / int64_t(columns.size());
  if (schedule.getTileRows() == 0 || TilingAttr::kRows % schedule.getTileRows() != 0 ||
      schedule.getSlots() != schedule.getSegmentColumns() * schedule.getSegmentsPerCta() ||
      width % schedule.getSlots() != 0 || schedule.getReversed())
    return "needs CTAs that divide a tile of the product, and are not reversed";
  return {};
}

static bool hasSoundOperands(MainloopOp gemm) {
  Type a = getElement(gemm.getA()), b = getElement(gemm.getB());
  auto isFp8 = llvm::IsaPred<Float8E4M3FNType, Float8E5M2Type>;
  bool typesFit = gemm.getScaling() == Scaling::None
                      ? a == b && isa<BFloat16Type, Float16Type>(a)
                      : isFp8(a) && isFp8(b) && (a != b || isa<Float8E4M3FNType>(a));
  bool needs16Bits = gemm.getATransposed() || gemm.getBTransposed() || gemm.getAlpha();
  bool biasFits =
      !gemm.getBias() || gemm.getFormat().isF32() || getElement(gemm.getBias()) == gemm.getFormat();
  if (!typesFit || !biasFits || (needs16Bits && gemm.getScaling() != Scaling::None) ||
      !llvm::all_of(gemm.getScales(), [](Value scales) { return getElement(scales).isF32(); }))
    return false;
  return llvm::all_of(llvm::seq(2u), [&](unsigned operand) {
    auto pitch = dyn_cast<AffineConstantExpr>(gemm.getPitches().getResult(operand));
    return pitch && (pitch.getValue() | gemm.getOffsets()[operand]) * getElementBytes(a) % 16 == 0;
  });
}

static bool hasSoundGroups(MainloopOp gemm) {
  Grouping grouping = gemm.getGrouping();
  size_t strides = gemm.getGroupStrides().value_or(ArrayRef<int64_t>()).size();
  if (bool(gemm.getTable()) != (grouping != Grouping::None) ||
      strides != (grouping == Grouping::Rows ? 2 : 0))
    return false;
  if (grouping == Grouping::K && gemm.getScaling() == Scaling::None)
    return gemm.getATransposed() && gemm.getBTransposed();
  return grouping == Grouping::None ? gemm.getGroups() == 1 : !gemm.getATransposed();
}

LogicalResult MainloopOp::verify() {
  if (getSizes().getNumResults() != 3 || getOffsets().size() != getNumOperands() - 1 || // C2
      getPitches().getNumResults() != (hasBlockScales() ? 4 : 2) ||
      getSizes().getNumDims() + getPitches().getNumDims() != 0 ||
      getScales().size() != (getScaling() == Scaling::None ? 0 : 2))
    return emitOpError(
        "needs three sizes, an offset for each operand that it reads, two scales unless its "
        "scaling is none, and a pitch for each matrix");
  if (!getElement(getCounter()).isInteger(32)) // C2
    return emitOpError("needs a counter of i32");
  if (!hasSoundGroups(*this)) // C2
    return emitOpError("needs a table if and only if it has a grouping, two strides for groups of "
                       "rows, and the groups of 16-bit operands along their rows in memory");
  if (!hasSoundOperands(*this) || (hasBlockScales() && !getSplit())) // C3
    return emitOpError("needs aligned FP8 operands with FP32 scales or 16-bit ones without, a bias "
                       "of its format, and `split` with block scales; only 16-bit operands are "
                       "transposed or have an alpha");
  if (getKernel().getMainloop() != *this) // C1
    return emitOpError("must be the first op of its kernel");
  return success();
}

LogicalResult MainloopOp::verifyTilePrograms() {
  bool isRead = false; // C1
  for (Operation &part : llvm::drop_begin(*getKernel().getBody())) {
    auto tileProgram = dyn_cast<TileProgramOp>(part);
    if (!tileProgram || !tileProgram.getSchedule() ||
        tileProgram.getScheduleAttr().getThreads() != getTiling().getThreads())
      return part.emitOpError() << "must be a scheduled tile program of "
                                << getTiling().getThreads() << " threads to follow a GEMM";
    if (tileProgram.getOps<AccumulatorOp>().empty())
      continue;
    isRead = true;
    if (StringRef reason = whyIllegal(tileProgram); !reason.empty()) // C4
      return tileProgram.emitOpError(reason);
  }
  return isRead ? success() : emitOpError("has no tile program that reads its product");
}

LogicalResult AccumulatorOp::verify() {
  if (!(*this)->getParentOfType<KernelOp>().getMainloop() || // C1
      getType().getVariation() != Variation::Full)
    return emitOpError("is a full tile, in a kernel that starts with a te_kernel.mainloop");
  return success();
}

int64_t MainloopOp::getEpilogueBytes() {
  int64_t bytes = 0;
  for (TileProgramOp tileProgram : getKernel().getOps<TileProgramOp>())
    bytes = std::max(bytes, tileProgram.getSharedBytes());
  return bytes;
}

int64_t MainloopOp::getSharedBytes() {
  constexpr int64_t kRows = TilingAttr::kRows, kScaleBytes = 4, kBarrierPairBytes = 16;
  constexpr int64_t kSpareColumns = ScheduleAttr::kVectorColumns, kQueueBytes = 16 * 12;
  int64_t columns = getTiling().getColumns(), stages = getTiling().getStages();
  int64_t scales = getScaling() == Scaling::RowsByRows ? kRows + columns
                   : hasBlockScales()                  ? kRows + 8
                                                       : 0;
  uint64_t front = llvm::alignTo(getEpilogueBytes(), 128) +
                   kRows * (columns + kSpareColumns) * getElementBytes(getFormat()) + kQueueBytes +
                   stages * scales * kScaleBytes + (stages + 1) * kBarrierPairBytes;
  return int64_t(llvm::alignTo(front, 1024)) +
         stages * (kRows + columns) * TilingAttr::kStageKBytes;
}

AffineExpr MainloopOp::getCtas() {
  int64_t across = 0, cluster = getTiling().getCluster();
  for (TileProgramOp tileProgram : getKernel().getOps<TileProgramOp>())
    across += int64_t(
        llvm::divideCeil(tileProgram.getColumns() * getAccumulatorColumns(tileProgram).size(),
                         uint64_t(getTiling().getColumns())));
  AffineExpr down = getSizes().getResult(0).ceilDiv(cluster * TilingAttr::kRows);
  auto groups = int64_t(getGroups());
  down = getGrouping() == Grouping::Rows ? down + groups : down * groups;
  // One more cluster runs the other tile programs even when the product has no rows.
  return (down * across + 1) * cluster;
}

int64_t MainloopOp::getBytesRead(const ProgramDims &dims) {
  auto bound = [&](unsigned size) { return dims.getBound(getSizes().getResult(size)); };
  int64_t layers = getGrouping() == Grouping::Rows ? int64_t(getGroups()) : 1;
  return (bound(0) + layers * bound(1)) * bound(2) * getElementBytes(getElement(getA()));
}
