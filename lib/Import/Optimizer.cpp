// One step of AdamW for all the parameters of a program, in primitives.

#include "dialects/te/EntryPoints.h"
#include "dialects/te/GlobalNorm.h"
#include "dialects/te/Microbatches.h"
#include "lib/Import/EntryBuilder.h"
#include "lib/Import/Model.h"
#include "lib/Import/StochasticRounding.h"
#include "te/Import/ModelNames.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace mlir::te;

namespace {
struct Parameter {
  StringRef name;
  Type type;
  /// What the backward pass gives.
  std::string gradientName;
  Type gradientType;
};

/// The arguments that belong to one parameter. Under BF16 state there is no master.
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
/// Far from the streams of dropout and of the casts, whose seeds may be the same.
constexpr int64_t kFirstStream = 1 << 30;

static Type widen(Type type) { return withElementType(type, Float32Type::get(type.getContext())); }

static Value addScalar(EntryBuilder &builder, StringRef name, Role role, Type element) {
  return builder.addArgument(name, role, RankedTensorType::get({}, element));
}

static Scalar increment(Scalar count) {
  return apply(ScalarKind::AddI, {count, getIntegerBeside(count, 1)});
}

static Variable addVariable(EntryBuilder &builder, const AdamW &settings,
                            const Parameter &parameter) {
  StringRef name = parameter.name;
  Type state = settings.hasNarrowState ? parameter.type : widen(parameter.type);
  return {name, builder.addArgument(name, Role::Parameter, parameter.type),
          builder.addArgument(parameter.gradientName, Role::Gradient, parameter.gradientType),
          // It is no state, since state starts from a constant.
          settings.hasNarrowState
              ? Value()
              : builder.addArgument(model::kMasterPrefix + name, Role::Parameter, state),
          builder.addArgument(kMeanPrefix + name, Role::State, state),
          builder.addArgument(kSquarePrefix + name, Role::State, state)};
}

/// `microbatches` is null unless the gradients are sums over so many.
static Value buildGradientNorm(EntryBuilder &builder, ArrayRef<Variable> variables,
                               Value microbatches) {
  auto gradients = llvm::map_to_vector(variables, std::mem_fn(&Variable::gradient));
  Value norm = buildGlobalNorm(builder, gradients);
  auto average = [](Scalar length, Scalar count) { return length / count; };
  if (microbatches)
    norm = map(builder, norm.getType(), average, norm, microbatches)[0];
  builder.addResult(kGradientNormName, Role::Output, norm);
  return norm;
}

/// Also counts the update.
static Factors buildFactors(EntryBuilder &builder, const AdamW &settings, Value norm, Value rate,
                            Value updates, Value microbatches) {
  auto compute = [&](Scalar length, Scalar learningRate, Scalar made, Scalar summed) {
    Scalar isFinite = isGreater(std::numeric_limits<float>::infinity(), length);
    // The small number is that of torch.nn.utils.clip_grad_norm_.
    Scalar clip =
        settings.maxGradientNorm > 0
            ? apply(ScalarKind::Minimum, {float(settings.maxGradientNorm) / (length + 1e-6f), 1.0f})
            : getConstantBeside(length, 1);
    Scalar next = increment(made);
    Scalar count = toFloat(next);
    auto getBias = [&](double beta) { return 1.0f - apply(ScalarKind::Pow, {float(beta), count}); };
    return Scalars{isFinite,
                   summed ? clip / summed : clip,
                   learningRate / getBias(settings.beta1),
                   apply(ScalarKind::Rsqrt, {getBias(settings.beta2)}),
                   1.0f - learningRate * float(settings.weightDecay),
                   select(isFinite, next, made)};
  };
  Type scalar = norm.getType(), flag = RankedTensorType::get({}, builder.getI1Type());
  SmallVector<Type> types = {flag, scalar, scalar, scalar, scalar, updates.getType()};
  ValueRange results = map(builder, types, compute, norm, rate, updates, microbatches);
  builder.addResult(model::kUpdates, Role::State, results[5]);
  // Each thread of every update would compute a map again, but it loads the result of a reduction.
  auto store = [&](Value factor) -> Value {
    return ReduceOp::create(builder, scalar, Reduction::Max, factor, ReductionScope::Scalar,
                            /*width=*/nullptr);
  };
  return {results[0], store(results[1]), store(results[2]), store(results[3]), store(results[4])};
}

namespace {
/// Gives each parameter random bits of its own. A stream is part of a kernel's code, so blocks
/// differ by their seeds and share kernels. Within a block the seed stays, since a new one would
/// take a launch, and would part the updates of weights that are cast together.
class RoundingBits {
public:
  explicit RoundingBits(Value seed) : seed(seed) {}

  Value draw(EntryBuilder &builder, const Variable &variable) {
    std::string kind = variable.name.str();
    size_t first = variable.name.find_if(llvm::isDigit);
    StringRef block = variable.name.substr(first).take_while(llvm::isDigit);
    if (!block.empty())
      kind.erase(first, block.size());
    if (block != std::exchange(lastBlock, block))
      seed = SplitSeedOp::create(builder, seed.getType(), seed);
    int64_t stream = streams.try_emplace(kind, kFirstStream + streams.size()).first->second;
    return RandomBitsOp::create(builder, widen(variable.parameter.getType()), seed, stream);
  }

private:
  Value seed;
  StringRef lastBlock;
  /// By a parameter's name without the number of its block.
  llvm::StringMap<int64_t> streams;
};
} // namespace

/// With state in BF16 a kernel has time for only about 90 instructions for each weight, and an
/// exact root and quotient would take a quarter of those.
static Scalar divideByRoot(Scalar mean, Scalar square, Scalar unbias, const AdamW &settings) {
  auto epsilon = float(settings.epsilon);
  if (!settings.hasNarrowState)
    return mean / fma(apply(ScalarKind::Sqrt, {square}), unbias, epsilon);
  Scalar positive = apply(ScalarKind::MaxNum, {square, std::numeric_limits<float>::min()});
  Scalar root = square * apply(ScalarKind::Rsqrt, {positive});
  return approximate(mean / fma(root, unbias, epsilon));
}

/// With `randomBits`, the parameter and its moments are rounded stochastically.
static void buildUpdate(EntryBuilder &builder, const AdamW &settings, const Factors &factors,
                        const Variable &variable, Value randomBits) {
  auto update = [&](Scalar gradient, Scalar weight, Scalar mean, Scalar square, Scalar isFinite,
                    Scalar clip, Scalar stepSize, Scalar unbias, Scalar shrink, Scalar bits) {
    Scalar slope = gradient * clip;
    Scalar newMean = fma(slope - mean, float(1 - settings.beta1), mean);
    Scalar newSquare = fma(slope * slope - square, float(1 - settings.beta2), square);
    Scalar move = stepSize * divideByRoot(newMean, newSquare, unbias, settings);
    // Each of the three roundings is unbiased whatever the others do, so they can share their bits.
    Scalar noise = bits ? getRoundingNoise(bits) : Scalar();
    auto settle = [&](Scalar next, Scalar old) {
      return select(isFinite, noise ? addRoundingNoise(next, noise) : next, old);
    };
    Scalar newWeight = settle((shrink ? weight * shrink : weight) - move, weight);
    Scalars results{newWeight, settle(newMean, mean), settle(newSquare, square)};
    if (variable.master)
      results.push_back(newWeight);
    return results;
  };

  SmallVector<std::tuple<StringRef, Role, Value>> updated = {
      {"", Role::Parameter, variable.parameter},
      {kMeanPrefix, Role::State, variable.mean},
      {kSquarePrefix, Role::State, variable.square}};
  if (variable.master)
    updated.emplace_back(model::kMasterPrefix, Role::Parameter, variable.master);
  SmallVector<Type> types;
  for (auto [prefix, role, value] : updated)
    types.push_back(value.getType());

  // Biases and the weights of norms do not decay.
  bool decays = getShape(variable.parameter.getType()).size() > 1;
  ValueRange results = map(builder, types, update, variable.gradient,
                           variable.master ? variable.master : variable.parameter, variable.mean,
                           variable.square, factors.isFinite, factors.clip, factors.stepSize,
                           factors.unbias, decays ? factors.shrink : Value(), randomBits);
  for (auto [each, result] : llvm::zip_equal(updated, results))
    builder.addResult(std::get<StringRef>(each) + variable.name, std::get<Role>(each), result);
}

/// The last backward pass was told how many came before it. That this entry point takes the same
/// number is also what has te-autodiff accumulate the gradients.
static Value countMicrobatches(EntryBuilder &builder) {
  Value last = addScalar(builder, kMicrobatchName, Role::Input, builder.getI32Type());
  auto count = [](Scalar index) { return apply(ScalarKind::Maximum, {toFloat(index), 0.0f}) + 1; };
  return builder.labelled(kGradientNormName, [&] {
    return map(builder, RankedTensorType::get({}, builder.getF32Type()), count, last)[0];
  });
}

static void addUpdate(ModuleOp module, const AdamW &settings, ArrayRef<Parameter> parameters) {
  EntryBuilder builder(module, model::kOptimizerEntry);
  Value rate = addScalar(builder, model::kLearningRate, Role::Input, builder.getF32Type());
  Value updates = addScalar(builder, model::kUpdates, Role::State, builder.getI32Type());
  Value microbatches, seed;
  if (settings.accumulates)
    microbatches = countMicrobatches(builder);
  if (settings.hasNarrowState)
    seed = builder.addArgument(model::kOptimizerSeed, Role::Input,
                               RankedTensorType::get({2}, builder.getI64Type()));
  SmallVector<Variable> variables;
  for (const Parameter &parameter : parameters)
    variables.push_back(addVariable(builder, settings, parameter));

  Value norm = builder.labelled(kGradientNormName, [&] {
    return settings.takesNormFromBackward
               ? addScalar(builder, kGradientNormName, Role::Gradient, builder.getF32Type())
               : buildGradientNorm(builder, variables, microbatches);
  });
  func::FuncOp entry = builder.labelled("adamw", [&] {
    Factors factors = buildFactors(builder, settings, norm, rate, updates, microbatches);
    RoundingBits bits(seed);
    for (const Variable &variable : variables)
      buildUpdate(builder, settings, factors, variable,
                  seed ? bits.draw(builder, variable) : Value());
    return builder.finish();
  });
  entry->setAttr(kEntryAttr, builder.getUnitAttr());
}

void te::addOptimizerStep(ModuleOp module, const AdamW &settings,
                          ArrayRef<std::string> fp32Gradients) {
  SmallVector<Parameter> parameters;
  for (BlockArgument argument : module.lookupSymbol<func::FuncOp>(kForwardEntry).getArguments()) {
    EntryValue value = getEntryValue(argument);
    bool isWide = settings.accumulates || llvm::is_contained(fp32Gradients, value.name.getValue());
    if (value.role == Role::Parameter)
      parameters.push_back({value.name, value.type, Twine(getGradientName(value)).str(),
                            isWide ? widen(value.type) : value.type});
  }
  addUpdate(module, settings, parameters);
}
