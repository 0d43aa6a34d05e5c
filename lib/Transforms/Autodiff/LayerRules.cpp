// The gradients of layers, data movement and collectives. No rule knows a recipe or an FP8 format.

#include "Differentiable.h"
#include "ScalarBodies.h"
#include "dialects/te/Attention.h"
#include "dialects/te/Decompose/CrossEntropy.h"
#include "dialects/te/Decompose/RingAttention.h"

using namespace mlir;
using namespace mlir::te;

namespace {
struct Rules : Pullback {
  static LogicalResult verify(GemmOpInterface op, const Activity &) {
    if (op.getRole() != GemmRole::Fprop || op.getLhsDirection() != Direction::Rowwise)
      return op->emitOpError() << "has a gradient only with the role fprop and a rowwise lhs";
    if (op.getAlpha())
      return op->emitOpError() << "has no gradient with an alpha; compile with --inference";
    return success();
  }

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

  /// It replaces its op, since the forward pass makes these gradients.
  void apply(LinearCrossEntropyOp op) {
    ChunkedCrossEntropy::Gradients wanted{activity.isActive(op.getInput()),
                                          activity.isActive(op.getWeight())};
    ChunkedCrossEntropy chunked(op, builder, wanted);
    op.replaceAllUsesWith(chunked.getLoss());
    if (wanted.ofInput)
      gradients.add(op.getInput(), chunked.finishInputGradient(builder, grad));
    if (wanted.ofWeight)
      gradients.add(op.getWeight(), chunked.finishWeightGradient(builder, grad));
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

  static bool passesGradient(AttentionOp op, OpResult, OpOperand &operand) {
    int64_t capture = int64_t(operand.getOperandNumber()) -
                      int64_t(op->getNumOperands() - op.getCaptures().size());
    return capture < 0 || changesScores(op, capture);
  }

  static bool changesScores(AttentionOp op, int64_t capture) {
    Block *body = op.getScoreBody();
    return body && findVaried(*body, body->getArgument(kFirstCaptureArgument + capture))
                       .contains(body->back().getOperand(0));
  }

  void apply(AttentionOp op) {
    SmallVector<int64_t> trained;
    SmallVector<Value> captures;
    for (auto [index, capture] : llvm::enumerate(op.getCaptures()))
      if (activity.isActive(capture) && changesScores(op, int64_t(index))) {
        trained.push_back(int64_t(index));
        captures.push_back(capture);
      }
    auto all = AttentionGradOp::create(
        builder, op.getQuery().getType(), op.getKey().getType(), op.getValue().getType(),
        TypeRange(ValueRange(captures)),
        grad ? grad : createZeros(builder, op.getOutput().getType()), op.getOutput(),
        op.getLogSumExp(), op.getQuery(), op.getKey(), op.getValue(), op.getQueryLengths(),
        op.getKeyLengths(), op.getSeed(), op.getQueryOffsets(), op.getKeyOffsets(), op.getConfig(),
        op.getCaptures(), op.getQuantizedAttr(), /*log_sum_exp_grad=*/grads[1],
        trained.empty() ? nullptr : builder.getDenseI64ArrayAttr(trained), op.getBodies().size());
    if (Block *body = op.getScoreBody()) {
      SmallVector<Value> sources = {body->getArgument(0)};
      for (int64_t index : trained)
        sources.push_back(body->getArgument(kFirstCaptureArgument + index));
      addDerivatives(*body, sources, all.getBodies().front());
    }
    if (Block *body = op.getMaskBody()) {
      IRMapping copies;
      body->getParent()->cloneInto(&all.getBodies().back(), copies);
    }
    for (auto [capture, own] : llvm::zip_equal(captures, all.getCaptureGrads()))
      gradients.add(capture, own);
    gradients.add(op.getQuery(), all.getQueryGrad());
    gradients.add(op.getKey(), all.getKeyGrad());
    gradients.add(op.getValue(), all.getValueGrad());
  }

  /// It replaces its op too, since both passes take the same steps.
  void apply(RingAttentionOp op) {
    RingSteps steps(op, builder);
    op->replaceAllUsesWith(steps.getResults());
    std::array<Value, 3> all = steps.differentiate(
        builder, grad ? grad : createZeros(builder, op.getOutput().getType()), grads[1]);
    for (auto [operand, own] : llvm::zip_equal(op->getOperands().take_front(3), all))
      gradients.add(operand, own);
  }

  void apply(AddOp op) {
    passOn(op.getLhs());
    if (op.getRhs().getType().getRank() == op.getType().getRank())
      passOn(op.getRhs());
    else
      derive<ColumnSumOp>(op.getRhs(), grad);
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

  void apply(FanOutOp op) {
    derive<AllReduceOp>(op.getInput(), Reduction::Sum, grad, op.getRanks());
  }

  void apply(AllToAllOp op) { derive<AllToAllOp>(op.getInput(), grad, op.getRanks()); }

  void apply(AllToAllVOp op) {
    derive<AllToAllVOp>(op.getInput(), grad, op.getReceived(), op.getSent(), op.getRanks());
  }

  void apply(RingExchangeOp op) {
    for (auto [input, shift, gradient] : llvm::zip_equal(op.getInputs(), op.getShifts(), grads)) {
      if (!gradient)
        continue;
      int64_t back = -(shift % op.getRanks().getSize());
      auto exchange =
          RingExchangeOp::create(builder, input.getType(), gradient, back, op.getRanks());
      gradients.add(input, exchange.getResult(0));
    }
  }

  void apply(WaitOp op) { passOn(op.getInput()); }

  static LogicalResult verify(ChunkOp op, const Activity &) {
    if (op.getShift() == 0)
      return success();
    return op.emitOpError() << "has no gradient with a shift; compile with --inference";
  }

  void apply(ChunkOp op) { derive<AllGatherOp>(op.getInput(), grad, op.getRanks()); }

  void apply(SelectRowsOp op) {
    derive<SelectRowsOp>(op.getInput(), grad, op.getPlaces(), op.getSources());
  }

private:
  /// The dgrad and wgrad of a GEMM, which share its `groups` if it has any.
  template <typename Op, typename... Groups>
  void deriveFactors(Op op, Groups... groups) {
    Value input = op.getLhs(), weight = op.getRhs();
    Value narrow = createConversion(builder, grad, getElementType(input.getType()));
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

  void passOn(Value target) {
    gradients.add(target, createConversion(builder, grad, getElementType(target.getType())));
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
};
} // namespace

void te::attachLayerRules(MLIRContext &context) {
  attachRules<Rules, GemmOp, GroupedGemmOp, RouteOp, PermuteOp, UnpermuteOp, NormOp, ActivationOp,
              RopeOp, DropoutOp, ClearPaddingOp, AttentionOp, AddOp, ConvertOp, CopyOp, SliceOp,
              ConcatOp, ReshapeOp, TransposeOp, AllGatherOp, ReduceScatterOp, FanOutOp, AllToAllOp,
              RingExchangeOp, WaitOp, ChunkOp, SelectRowsOp, LinearCrossEntropyOp, AllToAllVOp,
              RingAttentionOp>(context);
}
