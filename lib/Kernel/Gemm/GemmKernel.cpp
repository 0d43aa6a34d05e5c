#include "GemmKernel.h"

#include "lib/Kernel/CallBuilder.h"
#include "lib/Kernel/Fusion/TileOps.h"
#include "lib/Kernel/Schedule/ScheduleConstraints.h"
#include "llvm/ADT/TypeSwitch.h"

#include <map>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

namespace {

/// A GEMM's operand, with its rows along the sum. Of stacked weights, it is the first group's.
struct Factor {
  Factor(Value value, Direction direction, int64_t stacked, const ProgramDims &dims)
      : view(resolveView(value)) {
    Type type = value.getType();
    auto quantized = dyn_cast<QuantizedType>(type);
    bool isColumnwise = direction == Direction::Columnwise;
    rows = dims.getElements(getRowShape(type)).floorDiv(std::max<int64_t>(stacked, 1));
    int64_t groupRows = stacked ? dims.getBound(rows) : 0;
    k = dims.getElements(getShape(type).back());
    if (isColumnwise)
      std::swap(rows, k);
    isAligned = getPackedBytes(getElementType(type), view.offset | view.pitch) % 16 == 0;
    if (!quantized) {
      isTransposed = isColumnwise;
      groupStride = groupRows * view.pitch;
      return;
    }
    groupRows = int64_t(llvm::alignTo(groupRows, kGroupTileRows));
    isTransposed = isColumnwise && !quantized.isTransposed();
    isGrouped = quantized.isGrouped();
    groupStride = groupRows * (quantized.isTransposed() ? 1 : view.pitch);
    if (!quantized.isPerTensor())
      locateBlockScales(groupRows, dims);
  }

  View view;
  AffineExpr rows, k, scalePitch;
  int64_t groupStride, scaleOffset = 0, scaleGroupStride = 0;
  bool isAligned, isTransposed = false, hasBlockScales = false, hasSquareBlocks = false;
  bool isGrouped = true;

private:
  void locateBlockScales(int64_t groupRows, const ProgramDims &dims) {
    auto type = cast<QuantizedType>(view.source.getType());
    hasBlockScales = true;
    // A square block has an 8-bit scale for each of its lines.
    hasSquareBlocks = type.hasSquareBlocks() && type.getScaleType().isF32();
    ScaleLayout layout = getScaleLayout(type, dims);
    // One row of scales is for a block of the sum, or with square blocks for 128 rows of codes.
    scalePitch = layout.columnwise == hasSquareBlocks ? layout.columnStride : layout.rowStride;
    if (!type.getScaleType().isF32())
      scalePitch = type.isTransposed() ? layout.columnStride : layout.rowStride;
    scaleOffset = view.offset / view.pitch;
    scaleGroupStride = groupRows ? layout.locate(groupRows, 0) : 0;
    isAligned &= view.offset % view.pitch == 0 &&
                 (hasSquareBlocks ? scaleOffset == 0 : scaleOffset % 4 == 0);
  }
};

/// Any of the four GEMM ops.
struct Gemm {
  static Gemm of(Operation *op, const ProgramDims &dims) {
    return TypeSwitch<Operation *, Gemm>(op)
        .Case<GemmOp, ScaledGemmOp, GroupedGemmOp, ScaledGroupedGemmOp>(
            [&](auto gemm) { return describe(gemm, dims); });
  }

  Factor a, b;
  Value bias, alpha, table;
  Grouping grouping;
  int64_t groups;
  Scaling scaling;
  bool split;

private:
  template <class Op>
  static Gemm describe(Op op, const ProgramDims &dims) {
    Value alpha, table;
    if constexpr (requires { op.getAlpha(); })
      alpha = op.getAlpha();
    if constexpr (requires { op.getGroups(); })
      table = op.getGroups();
    Grouping grouping = !table                            ? Grouping::None
                        : op.getRole() == GemmRole::Wgrad ? Grouping::K
                                                          : Grouping::Rows;
    int64_t groups = table ? cast<GroupsType>(table.getType()).getCount() : 1;
    int64_t stacked = grouping == Grouping::Rows ? groups : 0;
    if constexpr (requires { op.getFastAccumulation(); }) {
      Factor a(op.getLhs(), op.getLhs().getType().getDirection(), 0, dims);
      Factor b(op.getRhs(), op.getRhs().getType().getDirection(), stacked, dims);
      Scaling scaling = !a.hasBlockScales   ? Scaling::Tensor
                        : b.hasSquareBlocks ? Scaling::RowsByBlocks
                                            : Scaling::RowsByRows;
      if (QuantizedType type = op.getLhs().getType(); !type.getScaleType().isF32())
        scaling = type.isFp4() ? Scaling::Nvfp4 : Scaling::Mxfp8;
      bool split = !op.getFastAccumulation() || a.hasBlockScales;
      return {a, b, op.getBias(), alpha, table, grouping, groups, scaling, split};
    } else {
      Factor a(op.getLhs(), op.getLhsDirection(), 0, dims);
      Factor b(op.getRhs(), op.getRhsDirection(), stacked, dims);
      return {a, b, op.getBias(), alpha, table, grouping, groups, Scaling::None, false};
    }
  }
};

} // namespace

StringRef kernel::whyIllegal(Operation *op, const ProgramDims &dims, bool mmaSync) {
  Type operand = op->getOperand(0).getType(), result = op->getResultTypes().front();
  auto quantized = dyn_cast<QuantizedType>(operand);
  // Legalization leaves a grouped GEMM only such 8-bit scales as mma.sync takes.
  bool takesByteScales = mmaSync && isa<ScaledGroupedGemmOp>(op);
  if (quantized ? !quantized.getScaleType().isF32() && !takesByteScales
                : getElementType(operand).isF32())
    return "its operands are FP32, or have 8-bit scales";
  Gemm gemm = Gemm::of(op, dims);
  Type format = getElementType(result);
  if (gemm.bias && !format.isF32() && getElementType(gemm.bias.getType()) != format)
    return "its bias and its result differ in type";
  if (!gemm.a.isAligned || !gemm.b.isAligned)
    return "the rows of its operands are not aligned to 16 bytes";
  if (gemm.a.hasSquareBlocks)
    return "its first operand has square blocks";
  if (!getShape(result).back().isFixed())
    return "its result has no fixed width";

  // The device library counts rows, bytes of a row, tiles and scales in 32 bits.
  constexpr int64_t kLargest = 1 << 24;
  int64_t m = dims.getBound(gemm.a.rows), n = getColumns(result), k = dims.getBound(gemm.a.k);
  if (std::min({m, n, k}) == 0 || std::max({m, n, k, gemm.groups * kGroupTileRows}) > kLargest)
    return "it is empty or too large";
  int64_t eachGroup = n * (gemm.grouping == Grouping::K ? m : k);
  int64_t most = 64 * kLargest * 128;
  return std::max({m * n, m * k, n * k}) > most || eachGroup > most / gemm.groups
             ? "it is too large"
             : "";
}

/// The arguments for `source`, which becomes the kernel's last input unless it is one already.
static SmallVector<Value> read(GemmKernel &built, Value source) {
  Block *body = built.kernel->getBody();
  unsigned position = 0;
  for (Value input : built.inputs) {
    // Tile programs and the mainloop must be seen to have one table.
    if (input == source && isa<GroupsType>(source.getType()))
      return {body->getArgument(position)};
    position += getArgumentTypes(input.getType()).size();
  }
  built.inputs.push_back(source);
  return llvm::map_to_vector(getArgumentTypes(source.getType()), [&](Type type) -> Value {
    return body->insertArgument(position++, type, source.getLoc());
  });
}

/// The argument for a new last result.
static Value addResult(GemmKernel &built, Type type, Value original) {
  built.types.push_back(type);
  built.originals.push_back(original);
  built.tied.push_back(-1);
  return built.kernel->getBody()->addArgument(getArgumentTypes(type).front(),
                                              built.kernel->getLoc());
}

static void addMainloop(GemmKernel &built, Operation *op, const ProgramDims &dims, bool mmaSync) {
  Gemm gemm = Gemm::of(op, dims);
  const Factor &a = gemm.a, &b = gemm.b;
  SmallVector<Value> aParts = read(built, a.view.source), bParts = read(built, b.view.source);
  OpBuilder builder = OpBuilder::atBlockBegin(built.kernel->getBody());
  SmallVector<Value> scales;
  SmallVector<int64_t> offsets = {a.view.offset, b.view.offset};
  SmallVector<AffineExpr> pitches = {builder.getAffineConstantExpr(a.view.pitch),
                                     builder.getAffineConstantExpr(b.view.pitch)};
  if (gemm.scaling != Scaling::None) {
    scales = {aParts[kScalesPart], bParts[kScalesPart]};
    offsets.append({a.scaleOffset, b.scaleOffset});
  }
  if (gemm.scaling == Scaling::Nvfp4) {
    scales.append({aParts[kAmaxPart], bParts[kAmaxPart]});
    offsets.append(2, 0);
  }
  if (a.hasBlockScales)
    pitches.append({a.scalePitch, b.scalePitch});
  for (Value *operand : {&gemm.bias, &gemm.alpha, &gemm.table}) {
    if (!*operand)
      continue;
    View view = resolveView(*operand);
    offsets.push_back(view.offset);
    *operand = read(built, view.source).front();
  }

  Value counter;
  if (!mmaSync) {
    built.zeroed.push_back(std::ssize(built.tied));
    counter = addResult(built, getTensorType(Dim{1}, builder.getI32Type()), /*original=*/nullptr);
  }

  auto anyTiling =
      TilingAttr::get(builder.getContext(), /*columns=*/128, /*stages=*/2, /*cluster=*/1,
                      /*raster_group=*/128, /*threads=*/64, /*registers=*/168);
  DenseI64ArrayAttr groupStrides;
  if (gemm.grouping == Grouping::Rows)
    groupStrides = builder.getDenseI64ArrayAttr({b.groupStride, b.scaleGroupStride});
  MainloopOp::create(builder, op->getLoc(), aParts.front(), bParts.front(), scales, gemm.bias,
                     gemm.alpha, gemm.table, counter, dims.getMap({a.rows, b.rows, a.k}), offsets,
                     dims.getMap(pitches), gemm.scaling, gemm.split,
                     getElementType(op->getResultTypes().front()), anyTiling, a.isTransposed,
                     b.isTransposed, gemm.grouping, gemm.groups, groupStrides, mmaSync,
                     gemm.grouping == Grouping::Rows && !a.isGrouped);
}

static Value addAccumulator(OpBuilder &builder, Location loc, int64_t column) {
  return AccumulatorOp::create(builder, loc, TileType::get(builder.getContext(), Variation::Full),
                               column);
}

/// Turns the loads from `buffer` into reads of a product with `columns` columns.
static LogicalResult replaceLoads(Value buffer, int64_t columns) {
  for (Operation *user : llvm::make_early_inc_range(buffer.getUsers())) {
    auto load = dyn_cast<LoadOp>(user);
    auto tileProgram = dyn_cast<TileProgramOp>(user->getParentOp());
    if (!load || !tileProgram || load.getColumnMap() || load.getSources() || load.getGrouped() ||
        load.getGroupStride() != 0 || load.getColumnStride() != 1 ||
        int64_t(load.getRowStride()) != columns ||
        int64_t(load.getOffset() + tileProgram.getColumns()) > columns)
      return failure();
    OpBuilder builder(load);
    load.replaceAllUsesWith(addAccumulator(builder, load.getLoc(), int64_t(load.getOffset())));
    load.erase();
  }
  return success();
}

static bool canFollowMainloop(Operation &part) {
  auto tileProgram = dyn_cast<TileProgramOp>(part);
  if (!tileProgram || tileProgram.getSchedule() ||
      ScheduleConstraints::of(tileProgram).hasLongSegment())
    return false;
  // Any other tile program runs on the epilogue's few threads, which is only right for scalars.
  return !tileProgram.getOps<AccumulatorOp>().empty() ||
         (tileProgram.getColumns() == 1 &&
          tileProgram.getRowCount() == int64_t(tileProgram.getGroups().value_or(1)));
}

/// The product's ranges of columns that tile programs read, by their first column. There are none
/// if two overlap, since they would then be computed twice.
static std::optional<std::map<int64_t, AccumulatorOp>> findRanges(KernelOp kernel) {
  std::multimap<int64_t, AccumulatorOp> reads;
  kernel.walk([&](AccumulatorOp read) { reads.emplace(read.getColumn(), read); });
  int64_t end = 0;
  for (auto [first, read] : reads) {
    if (first < end)
      return std::nullopt;
    end = first + int64_t(read->getParentOfType<TileProgramOp>().getColumns());
  }
  return std::map<int64_t, AccumulatorOp>(reads.begin(), reads.end());
}

/// Stores each range from the tile program that reads it, and adds tile programs for the rest.
static void storeProduct(GemmKernel &built, Value product,
                         const std::map<int64_t, AccumulatorOp> &ranges) {
  Block *body = built.kernel->getBody();
  Location loc = product.getLoc();
  Value buffer = addResult(built, product.getType(), product);

  OpBuilder builder(loc.getContext());
  int64_t columns = getColumns(product.getType()), end = 0;
  auto storeUpTo = [&](int64_t column) {
    if (column == end)
      return;
    builder.setInsertionPointToEnd(body);
    MainloopOp gemm = built.kernel->getMainloop();
    auto rows = AffineMap::get(0, gemm.getSizes().getNumSymbols(), gemm.getProductRows());
    auto tileProgram =
        TileProgramOp::create(builder, loc, rows, column - end, nullptr, ScheduleAttr());
    builder.createBlock(&tileProgram.getRegion());
    StoreOp::create(builder, loc, addAccumulator(builder, loc, end), buffer, end, columns);
  };
  for (auto [first, read] : ranges) {
    storeUpTo(first);
    builder.setInsertionPointAfter(read);
    StoreOp::create(builder, loc, read, buffer, first, columns);
    end = first + int64_t(read->getParentOfType<TileProgramOp>().getColumns());
  }
  storeUpTo(columns);
}

/// Takes over the reader's kernel and call, less the product as an input.
static LogicalResult adopt(GemmKernel &built, Value product, CallOp reader, KernelOp callee) {
  built.kernel = callee.clone();
  built.inputs = reader.getInputs();
  built.originals = reader.getResults();
  built.types = llvm::to_vector(reader.getResultTypes());
  built.zeroed = llvm::to_vector(reader.getZeroed());
  int64_t index = llvm::find(built.inputs, product) - built.inputs.begin();
  for (int64_t input : reader.getTied())
    built.tied.push_back(input > index ? input - 1 : input);
  auto buffer = cast<BlockArgument>(CallArguments(reader, *built.kernel).inputs[index].front());
  if (llvm::count(built.inputs, product) != 1 || llvm::is_contained(reader.getTied(), index) ||
      buffer.use_empty() || failed(replaceLoads(buffer, getColumns(product.getType()))))
    return failure();
  built.kernel->getBody()->eraseArgument(buffer.getArgNumber());
  built.inputs.erase(built.inputs.begin() + index);
  return success(llvm::all_of(*built.kernel->getBody(), canFollowMainloop));
}

/// Gives a tile program that reads the product the product's groups, if it needs them.
static LogicalResult followGroups(TileProgramOp tileProgram, MainloopOp gemm, bool storesProduct) {
  bool alongRows = gemm.getGrouping() == Grouping::Rows;
  if (tileProgram.getGroups()) {
    if (!alongRows || !storesProduct)
      return success();
    // The product has zeros in the rows of no group, which nothing else here must count.
    tileProgram.setGaps(true);
    return success(tileProgram.getTable() && tileProgram.getOps<CountOp>().empty());
  }
  if (!alongRows && gemm.getSizes().getResult(0).isMultipleOf(TilingAttr::kRows))
    return success();
  if (!canRunInGroups(tileProgram))
    return failure();
  tileProgram.setGrouping(int64_t(gemm.getGroups()), alongRows ? gemm.getTable() : nullptr,
                          /*gaps=*/true);
  return success();
}

std::optional<GemmKernel> GemmKernel::build(Operation *gemm, CallOp reader, KernelOp callee,
                                            const ProgramDims &dims, bool mmaSync) {
  Value product = gemm->getResult(0);
  GemmKernel built;
  if (!reader) {
    OpBuilder builder(gemm->getContext());
    built.kernel = KernelOp::create(builder, gemm->getLoc(), "unnamed");
    built.kernel->getRegion().emplaceBlock();
  } else if (failed(adopt(built, product, reader, callee))) {
    return std::nullopt;
  }
  std::optional<std::map<int64_t, AccumulatorOp>> ranges = findRanges(*built.kernel);
  if (!ranges)
    return std::nullopt;
  addMainloop(built, gemm, dims, mmaSync);
  bool storesProduct = !reader || !product.hasOneUse();
  if (storesProduct)
    storeProduct(built, product, *ranges);
  MainloopOp mainloop = built.kernel->getMainloop();
  for (TileProgramOp tileProgram : built.kernel->getOps<TileProgramOp>())
    if (mainloop.getTable() && !tileProgram.getOps<AccumulatorOp>().empty() &&
        failed(followGroups(tileProgram, mainloop, storesProduct)))
      return std::nullopt;
  return built;
}
