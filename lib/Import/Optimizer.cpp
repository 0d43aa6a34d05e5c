// One step of AdamW for all the parameters of a program, in primitives.

#include "dialects/te/EntryPoints.h"
#include "lib/Import/EntryBuilder.h"
#include "lib/Import/Model.h"
#include "te/Import/ModelNames.h"

using namespace mlir;
using namespace mlir::te;

namespace {
/// The arguments that belong to one parameter.
struct Variable {
  StringRef name;
  Value parameter, gradient, master, mean, square;
};

/// The scalars that are the same for every element.
struct Factors {
  /// False if the step is skipped.
  Value isFinite;
  Value clip, stepSize, unbias, shrink;
};
} // namespace

constexpr StringLiteral kMeanPrefix = "exp_avg.", kSquarePrefix = "exp_avg_sq.";

static Variable addVariable(EntryBuilder &builder, const EntryValue &parameter,
                            bool hasWideGradient) {
  StringRef name = parameter.name;
  Type wide = withElementType(parameter.type, builder.getF32Type());
  return {name, builder.addArgument(name, Role::Parameter, parameter.type),
          builder.addArgument(getGradientName(parameter), Role::Gradient,
                              hasWideGradient ? wide : parameter.type),
          // It is no state, since state starts from a constant.
          builder.addArgument(model::kMasterPrefix + name, Role::Parameter, wide),
          builder.addArgument(kMeanPrefix + name, Role::State, wide),
          builder.addArgument(kSquarePrefix + name, Role::State, wide)};
}

static Value buildGradientNorm(EntryBuilder &builder, ArrayRef<Variable> variables) {
  Type scalar = RankedTensorType::get({}, builder.getF32Type());
  SmallVector<Value> sums;
  for (const Variable &variable : variables) {
    auto square = [](Scalar x) { return x * x; };
    Value squares = map(builder, variable.master.getType(), square, variable.gradient)[0];
    sums.push_back(ReduceOp::create(builder, scalar, Reduction::Sum, squares,
                                    ReductionScope::Scalar, /*width=*/nullptr));
  }
  auto root = [](Scalar sum) { return apply(ScalarKind::Sqrt, {sum}); };
  return map(builder, scalar, root, addAll(builder, sums))[0];
}

/// Also counts the update.
static Factors buildFactors(EntryBuilder &builder, const AdamW &settings, Value norm, Value rate,
                            Value updates) {
  auto compute = [&](Scalar length, Scalar learningRate, Scalar made) {
    Scalar isFinite = isGreater(std::numeric_limits<float>::infinity(), length);
    // The small number is that of torch.nn.utils.clip_grad_norm_.
    Scalar clip =
        settings.maxGradientNorm > 0
            ? apply(ScalarKind::Minimum, {float(settings.maxGradientNorm) / (length + 1e-6f), 1.0f})
            : getConstantBeside(length, 1);
    Scalar next = apply(ScalarKind::AddI, {made, getIntegerBeside(made, 1)});
    Scalar count = toFloat(next);
    auto getBias = [&](double beta) { return 1.0f - apply(ScalarKind::Pow, {float(beta), count}); };
    return Scalars{isFinite,
                   clip,
                   learningRate / getBias(settings.beta1),
                   apply(ScalarKind::Rsqrt, {getBias(settings.beta2)}),
                   1.0f - learningRate * float(settings.weightDecay),
                   select(isFinite, next, made)};
  };
  Type scalar = norm.getType(), flag = RankedTensorType::get({}, builder.getI1Type());
  ValueRange results = map(builder, {flag, scalar, scalar, scalar, scalar, updates.getType()},
                           compute, norm, rate, updates);
  builder.addResult(model::kUpdates, Role::State, results[5]);
  return {results[0], results[1], results[2], results[3], results[4]};
}

static void buildUpdate(EntryBuilder &builder, const AdamW &settings, const Factors &factors,
                        const Variable &variable) {
  auto update = [&](Scalar gradient, Scalar weight, Scalar mean, Scalar square, Scalar isFinite,
                    Scalar clip, Scalar stepSize, Scalar unbias, Scalar shrink) {
    Scalar slope = gradient * clip;
    Scalar newMean = fma(slope - mean, float(1 - settings.beta1), mean);
    Scalar newSquare = fma(slope * slope - square, float(1 - settings.beta2), square);
    Scalar spread = fma(apply(ScalarKind::Sqrt, {newSquare}), unbias, float(settings.epsilon));
    Scalar move = stepSize * (newMean / spread);
    Scalar newWeight = select(isFinite, (shrink ? weight * shrink : weight) - move, weight);
    return Scalars{newWeight, newWeight, select(isFinite, newMean, mean),
                   select(isFinite, newSquare, square)};
  };
  Type wide = variable.master.getType();
  // Biases and the weights of norms do not decay.
  bool decays = getShape(wide).size() > 1;
  ValueRange results =
      map(builder, {variable.parameter.getType(), wide, wide, wide}, update, variable.gradient,
          variable.master, variable.mean, variable.square, factors.isFinite, factors.clip,
          factors.stepSize, factors.unbias, decays ? factors.shrink : Value());
  builder.addResult(variable.name, Role::Parameter, results[0]);
  builder.addResult(model::kMasterPrefix + variable.name, Role::Parameter, results[1]);
  builder.addResult(kMeanPrefix + variable.name, Role::State, results[2]);
  builder.addResult(kSquarePrefix + variable.name, Role::State, results[3]);
}

void te::addOptimizerStep(ModuleOp module, const AdamW &settings,
                          ArrayRef<std::string> fp32Gradients) {
  auto forward = module.lookupSymbol<func::FuncOp>(kForwardEntry);
  EntryBuilder builder(module, model::kOptimizerEntry);
  Value rate = builder.addArgument(model::kLearningRate, Role::Input,
                                   RankedTensorType::get({}, builder.getF32Type()));
  Value updates = builder.addArgument(model::kUpdates, Role::State,
                                      RankedTensorType::get({}, builder.getI32Type()));
  SmallVector<Variable> variables;
  for (BlockArgument argument : forward.getArguments())
    if (EntryValue value = getEntryValue(argument); value.role == Role::Parameter)
      variables.push_back(
          addVariable(builder, value, llvm::is_contained(fp32Gradients, value.name.getValue())));

  Value norm = builder.labelled("grad_norm", [&] { return buildGradientNorm(builder, variables); });
  builder.addResult(model::kGradientNorm, Role::Output, norm);
  func::FuncOp entry = builder.labelled("adamw", [&] {
    Factors factors = buildFactors(builder, settings, norm, rate, updates);
    for (const Variable &variable : variables)
      buildUpdate(builder, settings, factors, variable);
    return builder.finish();
  });
  entry->setAttr(kEntryAttr, builder.getUnitAttr());
}
