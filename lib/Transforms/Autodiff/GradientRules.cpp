// The derivative of each op. No rule knows a recipe or an FP8 format.

#include "Gradients.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::te;

namespace {
/// Rules may build gradients that nobody wants: those end up unused, and are erased.
class Rules {
public:
  Rules(ImplicitLocOpBuilder &builder, OpResult result, Value grad, Gradients &gradients)
      : builder(builder), result(result), grad(grad), gradients(gradients) {}

  void apply(GemmOp op) {
    if (op.getBias())
      derive<ColumnSumOp>(op.getBias(), grad);
    deriveFactors(op);
  }

  void apply(GroupedGemmOp op) {
    if (op.getBias())
      derive<GroupedColumnSumOp>(op.getBias(), grad, op.getGroups());
    deriveFactors(op, /*alpha=*/Value(), op.getGroups());
  }

  void apply(RouteOp op) {
    derive<RouteGradOp>(op.getLogits(), op.getScore(), grad, op.getLogits(), op.getExperts(),
                        op.getRenormalize());
  }

  void apply(PermuteOp op) {
    derive<UnpermuteOp>(op.getInput(), grad, op.getRows(), op.getWeights());
    if (op.getWeights())
      derive<PermutedDotOp>(op.getWeights(), op.getInput(), grad, op.getRows());
  }

  void apply(UnpermuteOp op) {
    derive<PermuteOp>(op.getInput(), grad, op.getRows(), op.getWeights());
    if (op.getWeights())
      derive<PermutedDotOp>(op.getWeights(), grad, op.getInput(), op.getRows());
  }

  void apply(NormOp op) {
    auto both = NormGradOp::create(builder, op.getInput().getType(), op.getGamma().getType(),
                                   op.getKindAttr(), grad, op.getInput(), op.getGamma(),
                                   op.getEpsilonAttr(), op.getZeroCenteredAttr());
    gradients.add(op.getInput(), both.getInputGrad());
    gradients.add(op.getGamma(), both.getGammaGrad());
    if (op.getBeta())
      derive<ColumnSumOp>(op.getBeta(), grad);
  }

  void apply(ActivationOp op) {
    derive<ActivationGradOp>(op.getInput(), op.getKindAttr(), grad, op.getInput(),
                             op.getParametersAttr());
  }

  void apply(RopeOp op) { repeatOnGradient(op).setInverse(!op.getInverse()); }

  void apply(DropoutOp op) { repeatOnGradient(op); }

  void apply(ClearPaddingOp op) { repeatOnGradient(op); }

  void apply(AttentionOp op) {
    auto all = AttentionGradOp::create(
        builder, op.getQuery().getType(), op.getKey().getType(), op.getValue().getType(), grad,
        op.getOutput(), op.getLogSumExp(), op.getQuery(), op.getKey(), op.getValue(),
        op.getQueryLengths(), op.getKeyLengths(), op.getSeed(), op.getConfig());
    gradients.add(op.getQuery(), all.getQueryGrad());
    gradients.add(op.getKey(), all.getKeyGrad());
    gradients.add(op.getValue(), all.getValueGrad());
  }

  void apply(AddOp op) {
    passOn(op.getLhs());
    if (op.getRhs().getType().getRank() == op.getType().getRank())
      passOn(op.getRhs());
    else
      derive<ColumnSumOp>(op.getRhs(), grad);
  }

  void apply(ColumnSumOp op) {
    Type type = op.getInput().getType();
    int64_t columns = getColumns(type);
    SmallVector<Value> runs(columns / getColumns(op.getType()), grad);
    Value row = builder.createOrFold<ConcatOp>(
        getTensorType(Dim{columns}, op.getType().getElementType()), runs, 0);
    derive<AddOp>(op.getInput(), ZerosOp::create(builder, type), row);
  }

  void apply(ConvertOp op) { passOn(op.getInput()); }

  void apply(CopyOp op) { passOn(op.getInput()); }

  void apply(SliceOp op) { gradients.addPart(op, grad); }

  void apply(ConcatOp op) {
    int64_t offset = 0;
    for (Value part : op.getInputs()) {
      derive<SliceOp>(part, grad, op.getAxis(), offset);
      offset += getShape(part.getType())[op.getAxis()].bound;
    }
  }

  void apply(ReshapeOp op) { derive<ReshapeOp>(op.getInput(), grad); }

  void apply(TransposeOp op) {
    SmallVector<int64_t> inverse(op.getPermutation().size());
    for (auto [index, dim] : llvm::enumerate(op.getPermutation()))
      inverse[dim] = int64_t(index);
    derive<TransposeOp>(op.getInput(), grad, inverse);
  }

  void apply(AllGatherOp op) { derive<ReduceScatterOp>(op.getInput(), grad, op.getRanks()); }

  void apply(ReduceScatterOp op) { derive<AllGatherOp>(op.getInput(), grad, op.getRanks()); }

  void apply(AllReduceOp op) { passOn(op.getInput()); }

  void apply(FanOutOp op) {
    derive<AllReduceOp>(op.getInput(), Reduction::Sum, grad, op.getRanks());
  }

  void apply(AllToAllOp op) { derive<AllToAllOp>(op.getInput(), grad, op.getRanks()); }

  void apply(RingExchangeOp op) {
    unsigned index = result.getResultNumber();
    int64_t back = -(op.getShifts()[index] % op.getRanks().getSize());
    auto exchange = RingExchangeOp::create(builder, grad.getType(), grad, back, op.getRanks());
    gradients.add(op.getInputs()[index], exchange.getResult(0));
  }

  void apply(WaitOp op) { passOn(op.getInput()); }

  void apply(ChunkOp op) { derive<AllGatherOp>(op.getInput(), grad, op.getRanks()); }

  void apply(SelectRowsOp op) {
    derive<SelectRowsOp>(op.getInput(), grad, op.getPlaces(), op.getSources());
  }

private:
  /// Adds the result of a new op to the gradient of `target`.
  template <typename Op, typename... Args>
  void derive(Value target, Args &&...args) {
    gradients.add(target, Op::create(builder, target.getType(), std::forward<Args>(args)...));
  }

  /// The dgrad and wgrad of a GEMM, which share its `groups` if it has any.
  template <typename Op, typename... Groups>
  void deriveFactors(Op op, Groups... groups) {
    Value input = op.getLhs(), weight = op.getRhs();
    Value narrow = convert(grad, getElementType(input.getType()));
    auto multiply = [&](Value target, GemmRole role, Value lhs, Direction lhsDirection, Value rhs,
                        Direction rhsDirection) {
      derive<Op>(target, role, lhs, lhsDirection, rhs, rhsDirection, /*bias=*/Value(), groups...,
                 op.getLayer(), op.getRecipeAttr());
    };
    constexpr Direction rowwise = Direction::Rowwise, columnwise = Direction::Columnwise;
    if (op.getRhsDirection() == rowwise) {
      multiply(input, GemmRole::Dgrad, narrow, rowwise, weight, columnwise);
      multiply(weight, GemmRole::Wgrad, narrow, columnwise, input, columnwise);
    } else {
      multiply(input, GemmRole::Dgrad, narrow, rowwise, weight, rowwise);
      multiply(weight, GemmRole::Wgrad, input, columnwise, narrow, columnwise);
    }
  }

  Value convert(Value value, Type element) {
    if (getElementType(value.getType()) == element)
      return value;
    return ConvertOp::create(builder, withElementType(value.getType(), element), value);
  }

  void passOn(Value target) {
    gradients.add(target, convert(grad, getElementType(target.getType())));
  }

  /// For an op that is linear in its input, and is its own transpose but for an attribute.
  template <typename Op>
  Op repeatOnGradient(Op op) {
    auto copy = cast<Op>(builder.clone(*op));
    copy.getInputMutable().assign(grad);
    copy.getResult().setType(op.getInput().getType());
    gradients.add(op.getInput(), copy.getResult());
    return copy;
  }

  ImplicitLocOpBuilder &builder;
  /// The result whose gradient `grad` is.
  OpResult result;
  Value grad;
  Gradients &gradients;
};
} // namespace

/// Calls `callback` with `op` under its own type, if it has a rule.
template <typename Callback>
static bool dispatch(Operation *op, Callback callback) {
  return TypeSwitch<Operation *, bool>(op)
      .Case<GemmOp, NormOp, ActivationOp, RopeOp, DropoutOp, AttentionOp, AddOp, ColumnSumOp,
            ConvertOp, CopyOp, SliceOp, ConcatOp, ReshapeOp, TransposeOp, GroupedGemmOp, RouteOp,
            PermuteOp, UnpermuteOp, AllGatherOp, ReduceScatterOp, AllReduceOp, FanOutOp, AllToAllOp,
            RingExchangeOp, WaitOp, ChunkOp, SelectRowsOp, ClearPaddingOp>([&](auto known) {
        callback(known);
        return true;
      })
      .Default([](Operation *) { return false; });
}

LogicalResult te::checkDifferentiable(Operation *op) {
  if (isa<DenseOp, GroupedDenseOp>(op))
    return op->emitOpError() << "must be lowered before it is differentiated; run te-lower-dense";
  if (!dispatch(op, [](auto) {}))
    return op->emitOpError() << "has no gradient; compile with --inference, or mark the arguments "
                                "that it depends on te.frozen";
  if (auto gemm = dyn_cast<GemmOpInterface>(op)) {
    if (gemm.getRole() != GemmRole::Fprop || gemm.getLhsDirection() != Direction::Rowwise)
      return op->emitOpError() << "has a gradient only with the role fprop and a rowwise lhs";
    if (gemm.getAlpha())
      return op->emitOpError() << "has no gradient with an alpha; compile with --inference";
  }
  if (auto reduce = dyn_cast<AllReduceOp>(op); reduce && reduce.getKind() != Reduction::Sum)
    return op->emitOpError() << "has a gradient only as a sum; compile with --inference";
  if (auto chunk = dyn_cast<ChunkOp>(op); chunk && chunk.getShift() != 0)
    return op->emitOpError() << "has no gradient with a shift; compile with --inference";
  if (auto attention = dyn_cast<AttentionOp>(op);
      attention && !attention.getLogSumExp().use_empty())
    return op->emitOpError() << "has no gradient through log_sum_exp; leave that result unused, "
                                "or compile with --inference";
  return success();
}

void te::backpropagate(ImplicitLocOpBuilder &builder, OpResult result, Value gradient,
                       Gradients &gradients) {
  Rules rules(builder, result, gradient, gradients);
  dispatch(result.getOwner(), [&](auto known) { rules.apply(known); });
}
