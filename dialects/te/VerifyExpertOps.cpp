// Verifiers of the ops in ExpertOps.td.

#include "dialects/te/Verify.h"

using namespace mlir;
using namespace mlir::te;

static Dim getLastDim(Value value) { return getShape(value).back(); }

static Shape withColumns(Value value, Dim columns) {
  Shape shape = getShape(value);
  shape.back() = columns;
  return shape;
}

static LogicalResult verifyGroupSizes(Operation *op, Value sizes) {
  Shape shape = getShape(sizes);
  if (shape.size() == 1)
    return success();
  return op->emitOpError() << "group_sizes has shape " << describe(shape)
                           << ", but must be a vector with one element for each group";
}

/// The shapes and C1 of a grouped op.
template <typename Op>
static LogicalResult verifyGroups(Op op) {
  if (failed(verifyShapes(op)) || failed(verifyGroupSizes(op, op.getGroupSizes())))
    return failure();
  if (!op.getGroupOffsets())
    return success();
  return expectShape(op, "group_offsets", op.getGroupOffsets(), getShape(op.getGroupSizes()),
                     "that of group_sizes");
}

/// The weights, result and bias of a product whose groups lie along the rows of `input`.
template <typename Op>
static LogicalResult verifyRowProduct(Op op, Value input, StringRef name, Value weights,
                                      bool transposed) {
  Dim groups = getLastDim(op.getGroupSizes()), depth = getLastDim(input);
  Shape shape = getShape(weights);
  if (shape.size() != 3 || !isFixed(shape) || shape[0] != groups ||
      shape[transposed ? 2 : 1] != depth)
    return op.emitOpError() << name << " has shape " << describe(shape) << ", but must be "
                            << (transposed ? "[G, N, K]" : "[G, K, N]")
                            << " with G = " << groups.bound << ", K = " << depth.bound
                            << " and a fixed N";
  Dim width = shape[transposed ? 1 : 2];
  if (failed(expectShape(op, "result", op.getResult(), withColumns(input, width),
                         "the rows of the input and N columns")))
    return failure();
  if (!op.getBias())
    return success();
  return expectShape(op, "bias", op.getBias(), {groups, width}, "N elements for each group");
}

LogicalResult GroupedDenseOp::verify() {
  // C1 to C4
  if (failed(verifyGroups(*this)) ||
      failed(verifyRowProduct(*this, getInput(), "kernel", getKernel(), getTransposed())))
    return failure();
  // C5
  for (Value operand : {getInput(), getKernel(), getBias()})
    if (operand && getElementType(operand.getType()) != getType().getElementType())
      return emitOpError() << "mixes " << getElementType(operand.getType()) << " and "
                           << getType().getElementType()
                           << ", but must have one element type; add a te.convert";
  // C6
  if (getLayer() && getLayer()->empty())
    return emitOpError() << "layer is empty; name it, or leave the attribute out";
  return success();
}

/// C2 to C4 of a wgrad.
static LogicalResult verifyWeightGradient(GroupedGemmOp op) {
  if (op.getLhsDirection() != Direction::Columnwise ||
      op.getRhsDirection() != Direction::Columnwise || op.getBias())
    return op.emitOpError() << "is a wgrad, so it must have two columnwise operands and no bias";
  Dim width = getLastDim(op.getRhs());
  if (failed(
          expectShape(op, "rhs", op.getRhs(), withColumns(op.getLhs(), width), "the rows of lhs")))
    return failure();
  return expectShape(op, "result", op.getResult(),
                     {getLastDim(op.getGroupSizes()), getLastDim(op.getLhs()), width},
                     "the columns of lhs by those of rhs for each group");
}

LogicalResult GroupedGemmOp::verify() {
  // C1
  if (failed(verifyGroups(*this)))
    return failure();
  // C2 to C5
  bool isWgrad = getRole() == GemmRole::Wgrad;
  if (!isWgrad && getLhsDirection() != Direction::Rowwise)
    return emitOpError() << "has a columnwise lhs, which only a wgrad may have";
  if (failed(isWgrad ? verifyWeightGradient(*this)
                     : verifyRowProduct(*this, getLhs(), "rhs", getRhs(),
                                        getRhsDirection() == Direction::Rowwise)))
    return failure();
  return verifyProductTypes(*this, getLhs(), getRhs(), getResult()); // C6
}

LogicalResult GroupedColumnSumOp::verify() {
  // C1
  if (failed(verifyGroups(*this)))
    return failure();
  // C2
  return expectShape(*this, "result", getResult(),
                     {getLastDim(getGroupSizes()), getLastDim(getInput())},
                     "the columns of input for each group");
}

/// The shapes, C1 and C2 of a router and its gradient. `weights` may be their gradient.
template <typename Op>
static LogicalResult verifyChoice(Op op, StringRef name, Value weights) {
  if (failed(verifyShapes(op)))
    return failure();
  // C1
  Dim chosen = getLastDim(op.getExperts()), offered = getLastDim(op.getLogits());
  if (failed(expectShape(op, "experts", op.getExperts(), withColumns(op.getLogits(), chosen),
                         "the rows of logits")))
    return failure();
  if (chosen.bound > offered.bound)
    return op.emitOpError() << "chooses " << chosen.bound << " experts, but logits has only "
                            << offered.bound << " columns";
  // C2
  return expectShape(op, name, weights, getShape(op.getExperts()), "that of experts");
}

LogicalResult RouteOp::verify() { return verifyChoice(*this, "weights", getWeights()); }

LogicalResult RouteGradOp::verify() {
  if (failed(verifyChoice(*this, "grad", getGrad())))
    return failure();
  // C3
  return expectShape(*this, "result", getResult(), getShape(getLogits()), "that of logits");
}

LogicalResult SortByExpertOp::verify() {
  // C1, C2
  if (failed(verifyShapes(*this)) ||
      failed(expectShape(*this, "rows", getRows(), getShape(getExperts()), "that of experts")) ||
      failed(verifyGroupSizes(*this, getGroupSizes())))
    return failure();
  // C3
  if (int64_t count = getMaxElements(getShape(getExperts())); count > INT32_MAX)
    return emitOpError() << "sorts up to " << count
                         << " choices, but rows are counted in 32 bits; lower the bounds";
  return success();
}

namespace {
struct Named {
  StringRef name;
  Value value;
};
} // namespace

/// The shapes and C1 to C3 of the ops that go between tokens and their rows. `weights` may be null.
static LogicalResult verifyPermutation(Operation *op, Value rows, Named tokens, Named permuted,
                                       Named weights) {
  // C1
  if (failed(verifyShapes(op)) ||
      failed(expectShape(op, "rows", rows, withColumns(tokens.value, getLastDim(rows)),
                         "a row for each one of " + tokens.name)))
    return failure();
  // C2
  Shape shape = getShape(rows);
  shape.push_back(getLastDim(tokens.value));
  if (failed(expectShape(op, permuted.name, permuted.value, shape,
                         "that of rows, then the columns of " + tokens.name)))
    return failure();
  // C3
  if (!weights.value)
    return success();
  return expectShape(op, weights.name, weights.value, getShape(rows), "that of rows");
}

LogicalResult PermuteOp::verify() {
  return verifyPermutation(*this, getRows(), {"input", getInput()}, {"result", getResult()},
                           {"weights", getWeights()});
}

LogicalResult UnpermuteOp::verify() {
  return verifyPermutation(*this, getRows(), {"result", getResult()}, {"input", getInput()},
                           {"weights", getWeights()});
}

LogicalResult PermutedDotOp::verify() {
  return verifyPermutation(*this, getRows(), {"tokens", getTokens()}, {"permuted", getPermuted()},
                           {"result", getResult()});
}
