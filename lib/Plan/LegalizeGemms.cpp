#include "LegalizeGemms.h"

#include "BlockScales.h"
#include "dialects/te/Storage.h"
#include "runtime/format/Libraries.h"
#include "te/Support/Remarks.h"

namespace mlir::te {
namespace {

/// One side of a value seen as a matrix.
enum class Side : uint8_t { Rows, Columns };

/// An operand of a GEMM of either kind.
struct Factor {
  OpOperand &operand;
  Direction direction;

  Side getContracted() const {
    return direction == Direction::Rowwise ? Side::Columns : Side::Rows;
  }
  Side getFree() const { return direction == Direction::Rowwise ? Side::Rows : Side::Columns; }
};

std::pair<Factor, Factor> getFactors(GemmOpInterface gemm) {
  return {{gemm.getLhsMutable(), gemm.getLhsDirection()},
          {gemm.getRhsMutable(), gemm.getRhsDirection()}};
}

int64_t getLength(Type type, Side side) {
  return side == Side::Columns ? getColumns(type) : getMaxRows(type);
}

int64_t getAxis(Type type, Side side) {
  return side == Side::Columns ? int64_t(getShape(type).size()) - 1 : 0;
}

/// Whether one axis makes up `side`, and te.slice and te.concat work along it.
bool isResizable(Type type, Side side) {
  Shape shape = getShape(type);
  return side == Side::Columns || (shape.size() == 2 && shape.front().isFixed());
}

Type resize(Type type, Side side, int64_t length) {
  Shape shape = getShape(type);
  shape[getAxis(type, side)] = {length};
  return withShape(type, shape);
}

Value slice(ImplicitLocOpBuilder &builder, Value value, Side side, int64_t offset, int64_t length) {
  Type type = value.getType();
  return SliceOp::create(builder, resize(type, side, length), value, getAxis(type, side), offset);
}

Value padWithZeros(ImplicitLocOpBuilder &builder, Value value, Side side, int64_t length) {
  Type type = value.getType();
  Value zeros = ZerosOp::create(builder, resize(type, side, length - getLength(type, side)));
  return ConcatOp::create(builder, resize(type, side, length), ValueRange{value, zeros},
                          getAxis(type, side));
}

/// Gives the result of `gemm` a new type. `restore` makes of it what its users had before.
void changeResult(Operation *gemm, Type type,
                  function_ref<Value(ImplicitLocOpBuilder &, Value)> restore) {
  Value result = gemm->getResult(0);
  auto uses = llvm::to_vector(llvm::make_pointer_range(result.getUses()));
  result.setType(type);
  ImplicitLocOpBuilder builder(gemm->getLoc(), gemm->getContext());
  builder.setInsertionPointAfter(gemm);
  Value restored = restore(builder, result);
  for (OpOperand *use : uses)
    use->set(restored);
}

void padResult(Operation *gemm, Side side, int64_t length) {
  Type type = gemm->getResult(0).getType();
  changeResult(gemm, resize(type, side, length), [&](ImplicitLocOpBuilder &builder, Value padded) {
    return slice(builder, padded, side, 0, getLength(type, side));
  });
}

/// Leaves the product in FP32, for a kernel to add the bias and round the sum once, as before.
template <class Op>
void finishInKernel(Op gemm) {
  Type type = gemm.getType();
  Value bias = gemm.getBias();
  gemm.getBiasMutable().clear();
  changeResult(gemm, withElementType(type, Float32Type::get(gemm.getContext())),
               [&](ImplicitLocOpBuilder &builder, Value product) -> Value {
                 if (bias)
                   return AddOp::create(builder, type, product, bias);
                 return ConvertOp::create(builder, type, product);
               });
}

/// cuBLASLt applies only the block scales of 4-bit codes.
void addAlpha(ScaledGemmOp gemm) {
  if (!gemm.getLhs().getType().isFp4() || gemm.getAlpha())
    return;
  ImplicitLocOpBuilder builder(gemm.getLoc(), gemm);
  Value alpha = GlobalScaleOp::create(builder, getTensorType({}, builder.getF32Type()),
                                      gemm.getLhs(), gemm.getRhs());
  gemm.getAlphaMutable().assign(alpha);
}

/// Takes back a padding of the result that the source asked for.
void trimResult(ScaledGemmOp gemm) {
  Type type = gemm.getType();
  int64_t columns = getLength(gemm.getRhs().getType(), getFactors(gemm).second.getFree());
  if (columns == getColumns(type))
    return;
  if (Value bias = gemm.getBias()) {
    ImplicitLocOpBuilder builder(gemm.getLoc(), gemm);
    gemm.getBiasMutable().assign(slice(builder, bias, Side::Columns, 0, columns));
  }
  changeResult(gemm, resize(type, Side::Columns, columns),
               [&](ImplicitLocOpBuilder &builder, Value trimmed) {
                 return padWithZeros(builder, trimmed, Side::Columns, getColumns(type));
               });
}

void reportEmulation(GemmOpInterface gemm, StringRef reason) {
  emitRemark(gemm.getLoc(), RemarkKind::Emulation)
      << "the " << stringifyGemmRole(gemm.getRole()) << " GEMM of '"
      << gemm.getLayerAttr().getValue() << "' is emulated in BF16: " << reason;
}

void emulateIfNeeded(ScaledGemmOp gemm, const Target &target) {
  std::string reason = findEmulationReason(gemm, target);
  if (reason.empty())
    return;
  reportEmulation(gemm, reason);
  trimResult(gemm);
  ImplicitLocOpBuilder builder(gemm.getLoc(), gemm);
  auto decode = [&](Value codes) -> Value {
    return DequantizeOp::create(builder, withElementType(codes.getType(), builder.getBF16Type()),
                                codes, /*groups=*/Value(),
                                /*blocks_only=*/gemm.getLhs().getType().isFp4());
  };
  auto [lhs, rhs] = getFactors(gemm);
  Value left = decode(gemm.getLhs());
  Value right = decode(gemm.getRhs());
  gemm.replaceAllUsesWith(GemmOp::create(builder, gemm.getType(), gemm.getRole(), left,
                                         lhs.direction, right, rhs.direction, gemm.getBias(),
                                         gemm.getAlpha(), gemm.getLayer(), /*recipe=*/nullptr)
                              .getResult());
  gemm.erase();
}

/// Grouped GEMMs are generated, and so take FP32 block scales wherever there is FP8.
std::string findGroupedEmulationReason(ScaledGroupedGemmOp gemm, const Target &target) {
  using ::te::format::ScaleMode;
  QuantizedType type = gemm.getLhs().getType();
  ScaleMode mode = type.getScaleType().isF32() ? ScaleMode::Tensor : getScaleMode(type);
  if (auto refusal = ::te::format::whyCublasRefuses(mode, mode, target.architecture))
    return (target.name + " " + *refusal).str();
  for (TypedValue<QuantizedType> codes : {gemm.getLhs(), gemm.getRhs()})
    if (mode != ScaleMode::Tensor &&
        (codes.getType().getSwizzled() || codes.getDefiningOp<SliceOp>()))
      return "a grouped GEMM takes no slice, and no swizzled scales";
  return "";
}

void emulateIfNeeded(ScaledGroupedGemmOp gemm, const Target &target) {
  std::string reason = findGroupedEmulationReason(gemm, target);
  if (reason.empty())
    return;
  reportEmulation(gemm, reason);
  QuantizedType type = gemm.getLhs().getType();
  ImplicitLocOpBuilder builder(gemm.getLoc(), gemm);
  auto decode = [&](TypedValue<QuantizedType> codes) -> Value {
    return DequantizeOp::create(builder, withElementType(codes.getType(), builder.getBF16Type()),
                                codes, codes.getType().isStacked() ? Value() : gemm.getGroups(),
                                /*blocks_only=*/type.isFp4());
  };
  Value left = decode(gemm.getLhs());
  Value right = decode(gemm.getRhs());
  Value alpha;
  if (type.isFp4())
    alpha = GlobalScaleOp::create(builder, getPerGroupType(gemm.getContext(), type.getGroups()),
                                  gemm.getLhs(), gemm.getRhs());
  Type product = gemm.getType();
  if (getElementType(product).isF16())
    product = withElementType(product, builder.getF32Type());
  Value result = GroupedGemmOp::create(builder, product, gemm.getRole(), left,
                                       gemm.getLhsDirection(), right, gemm.getRhsDirection(),
                                       gemm.getBias(), alpha, gemm.getGroups(), gemm.getLayer(),
                                       /*recipe=*/nullptr);
  gemm.replaceAllUsesWith(builder.createOrFold<ConvertOp>(gemm.getType(), result));
  gemm.erase();
}

/// The side of a GEMM's result that `part` cuts.
Side getCutSide(SliceOp part) {
  return int64_t(part.getAxis()) == getAxis(part.getType(), Side::Columns) ? Side::Columns
                                                                           : Side::Rows;
}

/// Whether `part` may be what padResult left, which splitting would only undo.
bool removesPadding(SliceOp part) {
  Side side = getCutSide(part);
  int64_t dropped = getLength(part.getInput().getType(), side) - getLength(part.getType(), side);
  return part.getOffset() == 0 && dropped < kQuantizedPadding;
}

/// The cast of `codes`, if casting some of its columns alone would give the same for those.
BlockQuantizeOp findSeparableCast(Value codes) {
  auto cast = codes.getDefiningOp<BlockQuantizeOp>();
  // Random bits follow an element's position, and counts are of the whole.
  if (!cast || cast.getCopy().getType().hasSquareBlocks() || cast.getSeed() || cast.getCounts())
    return nullptr;
  return cast;
}

/// Whether a GEMM can take `length` columns of its columnwise `operand`, from `offset` on.
bool canNarrow(OpOperand &operand, int64_t offset, int64_t length) {
  Value value = operand.get();
  return !isa<QuantizedType>(value.getType()) || findSeparableCast(value) ||
         canReadInPlace(value, offset, length, operand.getOperandNumber() == 1);
}

Value narrow(ImplicitLocOpBuilder &builder, OpOperand &operand, int64_t offset, int64_t length) {
  Value value = operand.get();
  BlockQuantizeOp whole = findSeparableCast(value);
  // A slice's FP32 scales have the pitch of the whole, so the runtime would have to copy them.
  if (!whole || (!whole.getCopy().getType().getScaleType().isF32() &&
                 canReadInPlace(value, offset, length, operand.getOperandNumber() == 1)))
    return slice(builder, value, Side::Columns, offset, length);

  ImplicitLocOpBuilder atCast(whole.getLoc(), whole);
  Value input = slice(atCast, whole.getInput(), Side::Columns, offset, length);
  auto part = cast<BlockQuantizeOp>(atCast.clone(*whole));
  part.getInputMutable().assign(input);
  part.getCopy().setType(cast<QuantizedType>(resize(value.getType(), Side::Columns, length)));
  return part.getCopy();
}

/// Makes a GEMM for each part of a joint weight's gradient, so that it can be written in place.
template <class Op>
void splitWeightGradient(Op gemm) {
  auto [lhs, rhs] = getFactors(gemm);
  if (gemm.getRole() != GemmRole::Wgrad || gemm.getBias() ||
      !isResizable(gemm.getType(), Side::Rows) || lhs.direction != Direction::Columnwise ||
      rhs.direction != Direction::Columnwise ||
      getColumns(gemm.getType()) != getColumns(gemm.getRhs().getType()))
    return;
  SmallVector<SliceOp> parts;
  for (Operation *user : gemm->getUsers()) {
    auto part = dyn_cast<SliceOp>(user);
    if (!part)
      return;
    Side side = getCutSide(part);
    if (!canNarrow((side == Side::Rows ? lhs : rhs).operand, part.getOffset(),
                   getLength(part.getType(), side)))
      return;
    parts.push_back(part);
  }
  if (parts.size() == 1 && removesPadding(parts.front()))
    return;

  llvm::sort(parts, [](SliceOp a, SliceOp b) { return a->isBeforeInBlock(b); });
  ImplicitLocOpBuilder builder(gemm.getLoc(), gemm);
  for (SliceOp part : parts) {
    Side side = getCutSide(part);
    OpOperand &operand = (side == Side::Rows ? lhs : rhs).operand;
    Value narrowed = narrow(builder, operand, part.getOffset(), getLength(part.getType(), side));
    Operation *piece = builder.clone(*gemm);
    piece->setOperand(operand.getOperandNumber(), narrowed);
    piece->getResult(0).setType(part.getType());
    part->replaceAllUsesWith(piece);
    part.erase();
  }
  SetVector<Operation *> casts;
  for (Value operand : gemm->getOperands())
    if (BlockQuantizeOp whole = findSeparableCast(operand))
      casts.insert(whole);
  gemm.erase();
  for (Operation *whole : casts)
    if (whole->use_empty())
      whole->erase();
}

void legalizeScaledGemm(ScaledGemmOp gemm) {
  // The FP4 kernels give no FP16.
  if (gemm.getLhs().getType().isFp4() && getElementType(gemm.getType()).isF16())
    finishInKernel(gemm);
  if (Value bias = gemm.getBias()) {
    // Beside an FP32 result, the FP8 kernels take a BF16 bias.
    Type result = getElementType(gemm.getType());
    Type expected = result.isF32() ? BFloat16Type::get(gemm.getContext()) : result;
    if (getElementType(bias.getType()) != expected ||
        getColumns(bias.getType()) % kQuantizedPadding != 0)
      finishInKernel(gemm);
  }
  if (int64_t columns = getColumns(gemm.getType()); columns % kQuantizedPadding != 0)
    padResult(gemm, Side::Columns, int64_t(llvm::alignTo(columns, kQuantizedPadding)));
}

/// cuBLASLt gives the operands' type or FP32, and adds a bias of the type that it gives. Only
/// emulation leaves another type of result.
void legalizeTypes(GemmOp gemm) {
  Type result = getElementType(gemm.getType());
  Value bias = gemm.getBias();
  if ((!result.isF32() && result != getElementType(gemm.getLhs().getType())) ||
      (bias && getElementType(bias.getType()) != result))
    finishInKernel(gemm);
}

/// Pads each size that is the length of some matrix's rows. Where that is impossible, cuBLASLt
/// still has a kernel, but a slow one.
void padSizes(GemmOp gemm) {
  ImplicitLocOpBuilder builder(gemm.getLoc(), gemm);
  int64_t multiple = kLibraryAlignment / getElementBytes(getElementType(gemm.getLhs().getType()));
  auto isPaddable = [&](const Factor &factor, Side side) {
    Type type = factor.operand.get().getType();
    return isResizable(type, side) && getLength(type, side) % multiple != 0;
  };
  auto pad = [&](const Factor &factor, Side side) {
    Value value = factor.operand.get();
    auto length = int64_t(llvm::alignTo(getLength(value.getType(), side), multiple));
    factor.operand.set(padWithZeros(builder, value, side, length));
    return length;
  };

  auto [lhs, rhs] = getFactors(gemm);
  if ((lhs.direction == Direction::Rowwise || rhs.direction == Direction::Rowwise) &&
      isPaddable(lhs, lhs.getContracted()) && isPaddable(rhs, rhs.getContracted())) {
    pad(lhs, lhs.getContracted());
    pad(rhs, rhs.getContracted());
  }
  if (isPaddable(rhs, rhs.getFree())) {
    int64_t columns = pad(rhs, rhs.getFree());
    if (Value bias = gemm.getBias())
      gemm.getBiasMutable().assign(padWithZeros(builder, bias, Side::Columns, columns));
    padResult(gemm, Side::Columns, columns);
  }
  if (lhs.direction == Direction::Columnwise && isPaddable(lhs, Side::Columns) &&
      isResizable(gemm.getType(), Side::Rows))
    padResult(gemm, Side::Rows, pad(lhs, Side::Columns));
}

template <class Op>
SmallVector<Op> collect(func::FuncOp entry) {
  return llvm::to_vector(entry.getOps<Op>());
}

} // namespace

void legalizeGemms(func::FuncOp entry, const Target &target) {
  sinkBlockSlices(entry);
  for (ScaledGemmOp gemm : collect<ScaledGemmOp>(entry)) {
    addAlpha(gemm);
    recodeAsMxfp8(gemm, target);
    emulateIfNeeded(gemm, target);
  }
  for (ScaledGroupedGemmOp gemm : collect<ScaledGroupedGemmOp>(entry))
    emulateIfNeeded(gemm, target);
  // What emulation decodes and what alpha reads may be slices.
  sinkBlockSlices(entry);

  llvm::for_each(collect<ScaledGemmOp>(entry), splitWeightGradient<ScaledGemmOp>);
  llvm::for_each(collect<GemmOp>(entry), splitWeightGradient<GemmOp>);

  llvm::for_each(collect<ScaledGemmOp>(entry), legalizeScaledGemm);
  swizzleGemmOperands(entry);
  for (GemmOp gemm : collect<GemmOp>(entry)) {
    legalizeTypes(gemm);
    padSizes(gemm);
  }
}

} // namespace mlir::te
