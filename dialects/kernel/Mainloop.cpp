// The rules and resources of te_kernel.mainloop, which mirror the device library's gemm.cuh and
// mma_sync.cuh.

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
  if (stages < 2 || stages > 8 || (registers != 0 && registers < 96) || registers > 232 ||
      registers % 8 != 0)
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
                 : getScaling() == Scaling::RowsByRows ? 4
                 : getBTransposed()                    ? 16 / getElementBytes(getElement(getB()))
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

static bool hasSoundScales(MainloopOp gemm) {
  return llvm::all_of(llvm::enumerate(gemm.getScales()), [&](auto scales) {
    Type element = getElement(scales.value());
    if (!gemm.hasByteScales() || scales.index() >= 2)
      return element.isF32();
    return gemm.getScaling() == Scaling::Mxfp8 ? isa<Float8E8M0FNUType>(element)
                                               : isa<Float8E4M3FNType>(element);
  });
}

static bool suitsInstruction(MainloopOp gemm) {
  TilingAttr tiling = gemm.getTiling();
  if (!gemm.getMmaSync())
    return tiling.getRegisters() != 0 && !gemm.hasByteScales() && !gemm.getAUngrouped();
  return tiling.getColumns() == 128 && tiling.getCluster() == 1 && tiling.getThreads() >= 128 &&
         tiling.getRegisters() == 0;
}

static bool hasSoundOperands(MainloopOp gemm) {
  Type a = getElement(gemm.getA()), b = getElement(gemm.getB());
  auto isFp8 = llvm::IsaPred<Float8E4M3FNType, Float8E5M2Type>;
  bool typesFit = gemm.getScaling() == Scaling::None ? a == b && isa<BFloat16Type, Float16Type>(a)
                  : gemm.getScaling() == Scaling::Nvfp4
                      ? a == b && isa<Float4E2M1FNType>(a)
                      : isFp8(a) && isFp8(b) && (a != b || isa<Float8E4M3FNType>(a));
  bool isTransposed = gemm.getATransposed() || gemm.getBTransposed();
  bool needs16Bits = gemm.getAlpha() || (isTransposed && gemm.getScaling() != Scaling::Mxfp8);
  bool biasFits =
      !gemm.getBias() || gemm.getFormat().isF32() || getElement(gemm.getBias()) == gemm.getFormat();
  if (!typesFit || !biasFits || (needs16Bits && gemm.getScaling() != Scaling::None) ||
      !hasSoundScales(gemm))
    return false;
  return llvm::all_of(llvm::seq(2u), [&](unsigned operand) {
    auto pitch = dyn_cast<AffineConstantExpr>(gemm.getPitches().getResult(operand));
    return pitch &&
           (pitch.getValue() | gemm.getOffsets()[operand]) * a.getIntOrFloatBitWidth() % 128 == 0;
  });
}

static bool hasSoundGroups(MainloopOp gemm) {
  Grouping grouping = gemm.getGrouping();
  size_t strides = gemm.getGroupStrides().value_or(ArrayRef<int64_t>()).size();
  if (bool(gemm.getTable()) != (grouping != Grouping::None) ||
      strides != (grouping == Grouping::Rows ? 2 : 0) ||
      (gemm.getAUngrouped() && grouping != Grouping::Rows))
    return false;
  if (grouping == Grouping::K &&
      llvm::is_contained({Scaling::None, Scaling::Mxfp8}, gemm.getScaling()))
    return gemm.getATransposed() && gemm.getBTransposed();
  return grouping == Grouping::None ? gemm.getGroups() == 1 : !gemm.getATransposed();
}

LogicalResult MainloopOp::verify() {
  if (getSizes().getNumResults() != 3 || // C2
      getOffsets().size() != getNumOperands() - (getCounter() ? 1 : 0) ||
      getPitches().getNumResults() != (hasBlockScales() ? 4 : 2) ||
      getSizes().getNumDims() + getPitches().getNumDims() != 0 ||
      getScales().size() != (getScaling() == Scaling::None    ? 0
                             : getScaling() == Scaling::Nvfp4 ? 4
                                                              : 2))
    return emitOpError(
        "needs three sizes, an offset for each operand that it reads, two scales unless its "
        "scaling is none, two amaxes under nvfp4, and a pitch for each matrix");
  if (getMmaSync() ? bool(getCounter())
                   : !getCounter() || !getElement(getCounter()).isInteger(32)) // C2
    return emitOpError("needs a counter of i32, or mma_sync and no counter");
  if (!hasSoundGroups(*this)) // C2
    return emitOpError("needs a table if and only if it has a grouping, two strides for groups of "
                       "rows, and the groups of 16-bit operands along their rows in memory");
  if (!hasSoundOperands(*this) || (hasBlockScales() && !getSplit())) // C3
    return emitOpError(
        "needs aligned codes with the scales of its scaling or 16-bit operands without, "
        "a bias of its format, and `split` with block scales; only 16-bit operands "
        "have an alpha, and only those and MXFP8 are transposed");
  if (!suitsInstruction(*this)) // C5
    return emitOpError("needs 128 columns, no cluster, 128 or 256 threads and no registers with "
                       "mma_sync; without, it needs registers, and FP32 scales or none");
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

/// The finished tile and the memory of its tile programs take the place of the ring and the scales.
static int64_t getMmaSyncBytes(MainloopOp gemm) {
  constexpr int64_t kLines = 2 * TilingAttr::kRows, kLineBytes = 64, kWordBytes = 4;
  constexpr int64_t kTileElements = TilingAttr::kRows * (128 + ScheduleAttr::kVectorColumns);
  int64_t scaleWords = gemm.hasByteScales() ? 4 : gemm.hasBlockScales() ? 2 : 0;
  return std::max(kLines * (gemm.getTiling().getStages() * kLineBytes + scaleWords * kWordBytes),
                  int64_t(llvm::alignTo(gemm.getEpilogueBytes(), 128)) +
                      kTileElements * getElementBytes(gemm.getFormat()));
}

int64_t MainloopOp::getSharedBytes() {
  if (getMmaSync())
    return getMmaSyncBytes(*this);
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
  // Under mma_sync a CTA takes only one tile, and the gap before each group may have its own.
  down = getGrouping() == Grouping::Rows ? down + groups * (getMmaSync() ? 2 : 1) : down * groups;
  // One more cluster runs the other tile programs even when the product has no rows.
  return (down * across + 1) * cluster;
}

int64_t MainloopOp::getBytesRead(const ProgramDims &dims) {
  auto bound = [&](unsigned size) { return dims.getBound(getSizes().getResult(size)); };
  int64_t layers = getGrouping() == Grouping::Rows ? int64_t(getGroups()) : 1;
  return getPackedBytes(getElement(getA()), (bound(0) + layers * bound(1)) * bound(2));
}
