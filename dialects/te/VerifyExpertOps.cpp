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

/// The shapes and C1 of an op that takes the sizes of groups.
template <typename Op>
static LogicalResult verifySizesAndOffsets(Op op) {
  if (failed(verifyShapes(op)) || failed(verifyGroupSizes(op, op.getGroupSizes())))
    return failure();
  if (!op.getGroupOffsets())
    return success();
  return expectShape(op, "group_offsets", op.getGroupOffsets(), getShape(op.getGroupSizes()),
                     "that of group_sizes");
}

static LogicalResult verifyErrorFlags(Operation *op, Value errors, Value newErrors) {
  if (bool(errors) != bool(newErrors))
    return op->emitOpError() << "must take and give errors, or do neither";
  for (Value flags : {errors, newErrors})
    if (flags && failed(expectShape(op, "errors", flags, Dim{1}, "one element")))
      return failure();
  return success();
}

LogicalResult GroupTableOp::verify() {
  // C1
  if (failed(verifySizesAndOffsets(*this)) ||
      failed(expectShape(*this, "group_sizes", getGroupSizes(),
                         Dim{getGroups().getType().getCount()}, "one element for each group")))
    return failure();
  return verifyErrorFlags(*this, getErrors(), getNewErrors()); // C2
}

LogicalResult CheckIndicesOp::verify() {

  if (getAscending() && getLimit()) // C2
    return emitOpError("takes a limit or `ascending`, but not both");
  return success(succeeded(verifyBounded(*this)) &&
                 succeeded(verifyErrorFlags(*this, getErrors(), getNewErrors()))); // C1
}

/// The weights, result and bias of a product whose groups lie along the rows of `input`.
template <typename Op>
static LogicalResult verifyRowProduct(Op op, Dim groups, Value input, StringRef name, Value weights,
                                      bool transposed) {
  Dim depth = getLastDim(input);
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
  if (failed(verifySizesAndOffsets(*this)) ||
      failed(verifyRowProduct(*this, getLastDim(getGroupSizes()), getInput(), "kernel", getKernel(),
                              getTransposed())) ||
      failed(GroupsType::verify(
          [&] { return emitOpError(); }, getLastDim(getGroupSizes()).bound,
          getTensorType(getRowShape(getInput().getType()), getType().getElementType()))))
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

/// G4, and C1 to C4 of both grouped GEMM ops.
template <typename Op>
static LogicalResult verifyGroupedProduct(Op op) {
  Dim groups{op.getGroups().getType().getCount()};
  if (failed(verifyShapes(op)) ||
      failed(verifyGroups(op, op.getGroups(), op.getLhs(), /*mayBePlain=*/true)))
    return failure();
  if (op.getRole() != GemmRole::Wgrad) {
    if (op.getLhsDirection() != Direction::Rowwise)
      return op.emitOpError() << "has a columnwise lhs, which only a wgrad may have";
    return verifyRowProduct(op, groups, op.getLhs(), "rhs", op.getRhs(),
                            op.getRhsDirection() == Direction::Rowwise);
  }
  if (op.getLhsDirection() != Direction::Columnwise ||
      op.getRhsDirection() != Direction::Columnwise || op.getBias())
    return op.emitOpError() << "is a wgrad, so it must have two columnwise operands and no bias";
  Dim width = getLastDim(op.getRhs());
  if (failed(expectShape(op, "rhs", op.getRhs(), withColumns(op.getLhs(), width),
                         "the rows of lhs")) ||
      failed(verifyGroups(op, op.getGroups(), op.getRhs())))
    return failure();
  return expectShape(op, "result", op.getResult(), {groups, getLastDim(op.getLhs()), width},
                     "the columns of lhs by those of rhs for each group");
}

LogicalResult GroupedGemmOp::verify() {
  if (failed(verifyPerGroup(*this, "alpha", getAlpha(), getGroups().getType().getCount())) ||
      failed(verifyGroupedProduct(*this)))
    return failure();
  return verifyProductTypes(*this, getLhs(), getRhs(), getResult()); // C5
}

LogicalResult ScaledGroupedGemmOp::verify() {
  QuantizedType lhs = getLhs().getType(), rhs = getRhs().getType();
  if (failed(verifyGroupedProduct(*this)))
    return failure();
  // C5
  if (!lhs.isRagged() && (lhs.isColumnwise() || !isa<Float8E8M0FNUType>(lhs.getScaleType())))
    return emitOpError() << "has the lhs " << lhs << ", but only rowwise MXFP8 needs no groups";
  if (getRole() != GemmRole::Wgrad && !rhs.isStacked())
    return emitOpError() << "has the rhs " << rhs << ", but weights must be stacked";
  return verifyScaledFactors(*this, lhs, rhs);
}

LogicalResult GroupedColumnSumOp::verify() {
  if (failed(verifyShapes(*this)) || failed(verifyGroups(*this, getGroups(), getInput())))
    return failure();
  // C1
  return expectShape(*this, "result", getResult(),
                     {Dim{getGroups().getType().getCount()}, getLastDim(getInput())},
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
