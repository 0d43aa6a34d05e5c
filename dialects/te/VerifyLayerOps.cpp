// Verifiers of the ops in LayerOps.td.

#include "dialects/te/Verify.h"

using namespace mlir;
using namespace mlir::te;

static LogicalResult expectInputShape(Operation *op, StringRef name, Value value, Value input) {
  return expectShape(op, name, value, getShape(input), "that of input");
}

/// Fails unless `vector` has one dimension, which divides the columns of `input`.
static LogicalResult verifyRun(Operation *op, StringRef name, Value vector, Value input) {
  Shape shape = getShape(vector);
  int64_t columns = getColumns(input.getType());
  if (shape.size() == 1 && columns % shape.front().bound == 0)
    return success();
  return op->emitOpError() << name << " has shape " << describe(shape)
                           << ", but must be a vector whose length divides the " << columns
                           << " columns of input";
}

static LogicalResult verifySeed(Operation *op, Value seed) {
  return expectShape(op, "seed", seed, Dim{2}, "a seed and an offset");
}

/// C2 and C3 of a norm and its gradient.
template <typename Op>
static LogicalResult verifyNormSettings(Op op) {
  if (failed(verifyRun(op, "gamma", op.getGamma(), op.getInput())))
    return failure();
  return verifyEpsilon([&] { return op.emitOpError(); }, op.getEpsilon().convertToFloat());
}

LogicalResult NormOp::verify() {
  // C1 to C3
  if (failed(verifyShapes(*this)) ||
      failed(expectInputShape(*this, "result", getResult(), getInput())) ||
      failed(verifyNormSettings(*this)))
    return failure();
  // C4
  if (!getBeta())
    return success();
  if (getKind() == NormKind::Rms)
    return emitOpError() << "has a beta, but RMSNorm takes none; follow it with a te.add";
  return expectShape(*this, "beta", getBeta(), getShape(getGamma()), "that of gamma");
}

LogicalResult NormGradOp::verify() {
  // C1 to C3
  if (failed(verifyShapes(*this)) ||
      failed(expectInputShape(*this, "grad", getGrad(), getInput())) ||
      failed(expectInputShape(*this, "input_grad", getInputGrad(), getInput())) ||
      failed(verifyNormSettings(*this)))
    return failure();
  // C4
  return expectShape(*this, "gamma_grad", getGammaGrad(), getShape(getGamma()), "that of gamma");
}

/// C1 to C3 of an activation and its gradient. `output` is the result or its gradient.
template <typename Op>
static LogicalResult verifyActivation(Op op, StringRef name, Value output) {
  if (failed(verifyShapes(op)))
    return failure();
  Activation kind = op.getKind();
  Shape shape = getShape(op.getInput());
  // C1
  if (isGated(kind) && shape.back().bound % 2 != 0)
    return op.emitOpError() << "input has " << shape.back().bound << " columns, but "
                            << stringifyActivation(kind) << " needs an even number to halve";
  // C2
  shape.back().bound /= isGated(kind) ? 2 : 1;
  if (failed(expectShape(op, name, output, shape,
                         isGated(kind) ? "half the columns of input" : "that of input")))
    return failure();
  // C3
  SmallVector<float> parameters = getActivationParameters(kind, op.getParameters());
  SmallVector<ActivationAttr::Parameter> expected = ActivationAttr::getParametersOf(kind);
  if (parameters.size() != expected.size())
    return op.emitOpError() << "has " << parameters.size() << " parameters, but "
                            << stringifyActivation(kind) << " takes " << expected.size();
  for (auto [index, parameter] : llvm::enumerate(parameters)) {
    bool isPositive = expected[index].mustBePositive;
    if (!std::isfinite(parameter) || (isPositive && parameter <= 0))
      return op.emitOpError() << "parameter #" << index << " is " << parameter
                              << ", but must be finite" << (isPositive ? " and positive" : "");
  }
  return success();
}

LogicalResult ActivationOp::verify() { return verifyActivation(*this, "result", getResult()); }

LogicalResult ActivationGradOp::verify() {
  if (failed(verifyActivation(*this, "grad", getGrad())))
    return failure();
  // C4
  return expectInputShape(*this, "result", getResult(), getInput());
}

LogicalResult RopeOp::verify() {
  // C1, C2
  if (failed(verifyShapes(*this, {getInput()})) ||
      failed(expectInputShape(*this, "result", getResult(), getInput())) ||
      failed(expectShape(*this, "positions", getPositions(), getRowShape(getType()),
                         "one element for each row")))
    return failure();
  // C3
  int64_t head = getHeadDimAttr().getInt(), columns = getColumns(getType());
  if (head < 1 || columns % head != 0)
    return emitOpError() << "head_dim is " << head << ", but must divide the " << columns
                         << " columns of input";
  // C4
  int64_t rotated = getRotaryDim() ? getRotaryDimAttr().getInt() : head;
  if (rotated < 2 || rotated > head || rotated % 2 != 0)
    return emitOpError() << "rotates " << rotated << " channels, but rotary_dim must be even and "
                         << "from 2 to head_dim, which is " << head;
  // C5
  if (std::optional<ArrayRef<float>> frequencies = getFrequencies()) {
    if (getBase())
      return emitOpError() << "has both frequencies and a base; give one of them";
    if (std::ssize(*frequencies) != rotated / 2 ||
        !llvm::all_of(*frequencies, [](float value) { return std::isfinite(value); }))
      return emitOpError() << "has " << frequencies->size() << " frequencies, but needs "
                           << rotated / 2 << " finite ones, one for each rotated pair";
  }
  // C6
  if (std::optional<APFloat> base = getBase();
      base && (!base->isFiniteNonZero() || base->isNegative()))
    return emitOpError() << "base is " << base->convertToDouble()
                         << ", but must be finite and positive";
  return success();
}

LogicalResult AddOp::verify() {
  // C1
  if (failed(verifyElementwiseShapes(*this)) ||
      failed(expectShape(*this, "result", getResult(), getShape(getLhs()), "that of lhs")))
    return failure();
  // C2
  Shape shape = getShape(getLhs());
  if (!shape.empty() && getShape(getRhs()) == Shape{shape.back()})
    return success();
  return expectShape(*this, "rhs", getRhs(), shape, "that of one row of lhs, or of all of it");
}

LogicalResult DropoutOp::verify() {
  // C1, C2
  if (failed(verifyShapes(*this, {getInput()})) ||
      failed(expectInputShape(*this, "result", getResult(), getInput())) ||
      failed(verifySeed(*this, getSeed())))
    return failure();
  // C3
  float rate = getRate().convertToFloat();
  if (!(rate >= 0 && rate < 1))
    return emitOpError() << "rate is " << rate << ", but must be at least 0 and below 1";
  return success();
}

LogicalResult ColumnSumOp::verify() {
  if (failed(verifyShapes(*this)))
    return failure();
  // C1
  return verifyRun(*this, "result", getResult(), getInput());
}

LogicalResult ClearPaddingOp::verify() {
  if (failed(verifyShapes(*this, {getInput()})))
    return failure();
  // C1
  Shape shape = getShape(getInput());
  if (shape.size() != 3)
    return emitOpError() << "input is " << describe(shape)
                         << ", but must be [batch, length, columns]";
  if (failed(expectType(*this, "result", getResult(), getInput().getType(), "that of input")))
    return failure();
  // C2
  return expectShape(*this, "lengths", getLengths(), shape[0], "one element for each sequence");
}
