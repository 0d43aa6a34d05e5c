#include "GemmKernel.h"

#include "CallBuilder.h"
#include "Demands.h"
#include "TileOps.h"

#include <map>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

namespace {

/// A GEMM's operand, with its rows along the sum.
struct Factor {
  Factor(Value value, const ProgramDims &dims) : view(resolveView(value)) {
    Type type = value.getType();
    auto quantized = dyn_cast<QuantizedType>(type);
    rows = dims.getElements(getRowShape(type));
    depth = dims.getElements(getShape(type).back());
    if (quantized && quantized.isColumnwise())
      std::swap(rows, depth);
    isAligned = getPackedBytes(getElementType(type), view.offset | view.pitch) % 16 == 0;
    if (!quantized || quantized.isPerTensor())
      return;
    hasBlockScales = true;
    hasSquareBlocks = quantized.hasSquareBlocks();
    if (!quantized.getScaleType().isF32() || quantized.isFp4()) {
      isAligned = false;
      return;
    }
    ScaleLayout layout = getScaleLayout(cast<QuantizedType>(view.source.getType()), dims);
    // One row of scales is for a block of the sum, or with square blocks for 128 rows of codes.
    scalePitch = layout.columnwise == hasSquareBlocks ? layout.columnStride : layout.rowStride;
    scaleOffset = view.offset / view.pitch;
    isAligned &= view.offset % view.pitch == 0 &&
                 (hasSquareBlocks ? scaleOffset == 0 : scaleOffset % 4 == 0);
  }

  View view;
  AffineExpr rows, depth, scalePitch;
  int64_t scaleOffset = 0;
  bool isAligned, hasBlockScales = false, hasSquareBlocks = false;
};

} // namespace

static Value getBias(Operation *gemm) {
  auto scaled = dyn_cast<ScaledGemmOp>(gemm);
  return scaled ? scaled.getBias() : cast<GemmOp>(gemm).getBias();
}

bool kernel::canGenerate(Operation *gemm, const ProgramDims &dims) {
  Type result = gemm->getResultTypes().front(), format = getElementType(result);
  Value bias = getBias(gemm);
  if (format.isF32() || (bias && getElementType(bias.getType()) != format) ||
      gemm->getNumOperands() != (bias ? 3 : 2) || !getShape(result).back().isFixed())
    return false;
  if (auto plain = dyn_cast<GemmOp>(gemm))
    if (plain.getLhsDirection() != Direction::Rowwise ||
        plain.getRhsDirection() != Direction::Rowwise)
      return false;
  Factor a(gemm->getOperand(0), dims), b(gemm->getOperand(1), dims);
  // The device library counts rows, bytes of a row, tiles and scales in 32 bits.
  constexpr int64_t kLargest = 1 << 24;
  int64_t m = dims.getBound(a.rows), n = getColumns(result), k = dims.getBound(a.depth);
  return a.isAligned && b.isAligned && !a.hasSquareBlocks && std::min({m, n, k}) > 0 &&
         std::max({m, n, k}) <= kLargest && std::max({m * n, m * k, n * k}) / 128 <= 64 * kLargest;
}

/// Adds the mainloop, and as the kernel's last inputs those that it needs.
static void addMainloop(GemmKernel &built, Operation *gemm, const ProgramDims &dims) {
  Block *body = built.kernel->getBody();
  auto read = [&](Value source) {
    unsigned position = 0;
    for (Value input : built.inputs)
      position += getArgumentTypes(input.getType()).size();
    built.inputs.push_back(source);
    return llvm::map_to_vector(getArgumentTypes(source.getType()), [&](Type type) -> Value {
      return body->insertArgument(position++, type, source.getLoc());
    });
  };

  Factor a(gemm->getOperand(0), dims), b(gemm->getOperand(1), dims);
  SmallVector<Value> aParts = read(a.view.source), bParts = read(b.view.source), scales;
  OpBuilder builder = OpBuilder::atBlockBegin(body);
  SmallVector<int64_t> offsets = {a.view.offset, b.view.offset};
  SmallVector<AffineExpr> pitches = {builder.getAffineConstantExpr(a.view.pitch),
                                     builder.getAffineConstantExpr(b.view.pitch)};
  Scaling scaling = Scaling::None;
  auto scaled = dyn_cast<ScaledGemmOp>(gemm);
  if (scaled) {
    scaling = !a.hasBlockScales   ? Scaling::Tensor
              : b.hasSquareBlocks ? Scaling::RowsByBlocks
                                  : Scaling::RowsByRows;
    scales = {aParts[kScalesPart], bParts[kScalesPart]};
    offsets.append({a.scaleOffset, b.scaleOffset});
  }
  if (a.hasBlockScales)
    pitches.append({a.scalePitch, b.scalePitch});
  Value bias = getBias(gemm);
  if (bias) {
    View view = resolveView(bias);
    offsets.push_back(view.offset);
    bias = read(view.source).front();
  }

  auto getMap = [&](ArrayRef<AffineExpr> sizes) {
    return AffineMap::get(0, dims.getDims().size(), sizes, builder.getContext());
  };
  bool split = scaled && (!scaled.getFastAccumulation() || a.hasBlockScales);
  auto anyTiling = TilingAttr::get(builder.getContext(), 128, 2, 1, 128, 64, 168);
  MainloopOp::create(builder, gemm->getLoc(), aParts.front(), bParts.front(), scales, bias,
                     getMap({a.rows, b.rows, a.depth}), offsets, getMap(pitches), scaling, split,
                     getElementType(gemm->getResultTypes().front()), anyTiling);
}

static Value addProduct(OpBuilder &builder, Location loc, int64_t column) {
  return ProductOp::create(builder, loc, TileType::get(builder.getContext(), Variation::Full),
                           column);
}

/// Turns the loads from `buffer` into reads of a product with `columns` columns.
static LogicalResult replaceLoads(Value buffer, int64_t columns) {
  for (Operation *user : llvm::make_early_inc_range(buffer.getUsers())) {
    auto load = dyn_cast<LoadOp>(user);
    auto section = dyn_cast<SectionOp>(user->getParentOp());
    if (!load || !section || load.getPeriodic() || load.getColumnStride() != 1 ||
        int64_t(load.getRowStride()) != columns ||
        int64_t(load.getOffset() + section.getColumns()) > columns)
      return failure();
    OpBuilder builder(load);
    load.replaceAllUsesWith(addProduct(builder, load.getLoc(), int64_t(load.getOffset())));
    load.erase();
  }
  return success();
}

static bool canFollowMainloop(Operation &part) {
  auto section = dyn_cast<SectionOp>(part);
  if (!section || section.getSchedule() || Demands::of(section).hasLongSegment())
    return false;
  // Any other section runs on the epilogue's few threads, which is only right for scalars.
  return !section.getOps<ProductOp>().empty() ||
         (section.getColumns() == 1 && section.getRowCount() == 1);
}

/// The product's ranges of columns that sections read, by their first column. There are none if
/// two overlap, since they would then be computed twice.
static std::optional<std::map<int64_t, ProductOp>> findRanges(KernelOp kernel) {
  std::multimap<int64_t, ProductOp> reads;
  kernel.walk([&](ProductOp product) { reads.emplace(product.getColumn(), product); });
  int64_t end = 0;
  for (auto [first, product] : reads) {
    if (first < end)
      return std::nullopt;
    end = first + int64_t(product->getParentOfType<SectionOp>().getColumns());
  }
  return std::map<int64_t, ProductOp>(reads.begin(), reads.end());
}

/// Stores each range from the section that reads it, and adds sections for the rest.
static void storeProduct(GemmKernel &built, Value product,
                         const std::map<int64_t, ProductOp> &ranges) {
  Block *body = built.kernel->getBody();
  Location loc = product.getLoc();
  Value buffer = body->addArgument(getArgumentTypes(product.getType()).front(), loc);
  built.originals.push_back(product);
  built.tied.push_back(-1);

  OpBuilder builder(loc.getContext());
  int64_t columns = getColumns(product.getType()), end = 0;
  auto storeUpTo = [&](int64_t column) {
    if (column == end)
      return;
    builder.setInsertionPointToEnd(body);
    auto section =
        SectionOp::create(builder, loc, built.kernel->getMainloop().getSizes().getSubMap({0}),
                          column - end, nullptr, ScheduleAttr());
    builder.createBlock(&section.getRegion());
    StoreOp::create(builder, loc, addProduct(builder, loc, end), buffer, end, columns);
  };
  for (auto [first, read] : ranges) {
    storeUpTo(first);
    builder.setInsertionPointAfter(read);
    StoreOp::create(builder, loc, read, buffer, first, columns);
    end = first + int64_t(read->getParentOfType<SectionOp>().getColumns());
  }
  storeUpTo(columns);
}

/// Takes over the reader's kernel and call, less the product as an input.
static LogicalResult adopt(GemmKernel &built, Value product, CallOp reader, KernelOp callee) {
  built.kernel = callee.clone();
  built.inputs = reader.getInputs();
  built.originals = reader.getResults();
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

std::optional<GemmKernel> GemmKernel::build(Operation *gemm, CallOp reader, KernelOp callee,
                                            const ProgramDims &dims) {
  Value product = gemm->getResult(0);
  GemmKernel built;
  if (!reader) {
    OpBuilder builder(gemm->getContext());
    built.kernel = KernelOp::create(builder, gemm->getLoc(), "unnamed");
    built.kernel->getRegion().emplaceBlock();
  } else if (failed(adopt(built, product, reader, callee))) {
    return std::nullopt;
  }
  std::optional<std::map<int64_t, ProductOp>> ranges = findRanges(*built.kernel);
  if (!ranges)
    return std::nullopt;
  addMainloop(built, gemm, dims);
  if (!reader || !product.hasOneUse())
    storeProduct(built, product, *ranges);
  return built;
}
