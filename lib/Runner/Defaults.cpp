#include "Defaults.h"

#include "dialects/te/Ops.h"
#include "te/Interpreter/Parallel.h"
#include "te/Interpreter/Random.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/xxhash.h"

#include <numbers>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using namespace mlir::te::runner;

static bool isStackedWeights(Value value, Operation *user) {
  return TypeSwitch<Operation *, bool>(user)
      .Case([&](GroupedDenseOp op) { return value == op.getKernel(); })
      .Case(
          [&](GroupedGemmOp op) { return op.getRole() != GemmRole::Wgrad && value == op.getRhs(); })
      .Case<QuantizeOp, BlockQuantizeOp>([&](auto op) {
        return value == op.getInput() && cast<QuantizedType>(op->getResultTypes()[0]).isStacked();
      })
      .Default(false);
}

/// Takes `next` into account, and returns whether a further use could not change `usage`. Indices
/// have to suit every table, and a map takes any number.
static bool combine(Usage &usage, Usage next) {
  if (usage.kind == Usage::Indices && next.kind == Usage::Indices)
    usage.longest = std::min(usage.longest, next.longest);
  else if (next.kind != Usage::Data && (next.kind != Usage::Numbers || usage.kind == Usage::Data))
    usage = next;
  return !llvm::is_contained({Usage::Data, Usage::Numbers, Usage::Indices}, usage.kind);
}

static Usage findValueUsage(Value value, const LiveSizes &sizes) {
  // Counts start from 1, and few sets of labels are smaller.
  constexpr int64_t kLargestNumber = 7;
  auto tensor = dyn_cast<RankedTensorType>(value.getType());
  bool isI32 = tensor && tensor.getElementType().isInteger(32);
  Usage found;
  for (Operation *user : value.getUsers()) {
    auto when = [&](Value operand, Usage::Kind kind) {
      return Usage{operand == value ? kind : Usage::Data};
    };
    auto inGroups = [&](auto op, ArrayRef<Dim> rows) {
      if (value != op.getGroupSizes() && value != op.getGroupOffsets())
        return Usage();
      return Usage{value == op.getGroupSizes() ? Usage::GroupSizes : Usage::GroupOffsets,
                   getElementCount(getLiveShape(rows, sizes)) / getColumns(value.getType())};
    };
    auto asExperts = [&](Value experts, Value perExpert) {
      return experts == value ? Usage{Usage::Experts, getColumns(perExpert.getType())} : Usage();
    };
    auto asIndices = [&](Value indices, Value table) {
      return indices == value ? Usage{Usage::Indices, getShape(table.getType()).front().bound}
                              : Usage();
    };
    if (isStackedWeights(value, user))
      return {Usage::StackedWeights};
    Usage usage =
        TypeSwitch<Operation *, Usage>(user)
            .Case<ConvertOp, SplitSeedOp, ChunkOp, AllGatherOp>(
                [&](auto op) { return findValueUsage(op.getResult(), sizes); })
            .Case([&](ReshapeOp op) { return isI32 ? findValueUsage(op, sizes) : Usage(); })
            .Case([&](MapOp) { return isI32 ? Usage{Usage::Numbers, kLargestNumber} : Usage(); })
            .Case([&](GatherRowsOp op) { return asIndices(op.getIndices(), op.getTable()); })
            .Case([&](ScatterAddRowsOp op) { return asIndices(op.getIndices(), op); })
            .Case([&](RopeOp op) { return when(op.getPositions(), Usage::Positions); })
            .Case<DropoutOp, RandomBitsOp>([&](auto op) { return when(op.getSeed(), Usage::Seed); })
            .Case([&](BlockQuantizeOp op) {
              return op.getAmax() == value ? Usage{Usage::Scale}
                                           : when(op.getSeed(), Usage::RoundingSeed);
            })
            .Case([&](QuantizeOp op) { return when(op.getScale(), Usage::Scale); })
            .Case([&](ReadScaleOp op) { return when(op.getScales(), Usage::Scale); })
            .Case<NormOp, NormGradOp>([&](auto op) {
              return op.getZeroCentered() ? Usage() : when(op.getGamma(), Usage::Gamma);
            })
            .Case<AttentionOp, AttentionGradOp>([&](auto op) {
              if (value == op.getQueryOffsets() || value == op.getKeyOffsets()) {
                Value tokens = value == op.getQueryOffsets() ? op.getQuery() : op.getKey();
                return Usage{Usage::Offsets,
                             getElementCount(getLiveShape(getRowShape(tokens.getType()), sizes))};
              }
              if (value != op.getQueryLengths() && value != op.getKeyLengths())
                return when(op.getSeed(), Usage::Seed);
              Value tokens = value == op.getQueryLengths() ? op.getQuery() : op.getKey();
              return Usage{Usage::Lengths, getLiveShape(getShape(tokens.getType()), sizes)[1]};
            })
            .Case([&](AppendRowsOp op) {
              int64_t longest = getLiveShape(getShape(op.getRows().getType()), sizes)[1];
              return value == op.getCounts() ? Usage{Usage::Lengths, longest} : Usage();
            })
            .Case([&](ClearPaddingOp op) {
              int64_t longest = getLiveShape(getShape(op.getType()), sizes)[1];
              return value == op.getLengths() ? Usage{Usage::Lengths, longest} : Usage();
            })
            .Case([&](GroupedDenseOp op) { return inGroups(op, getRowShape(op.getType())); })
            .Case([&](GroupTableOp op) {
              return inGroups(op, getShape(op.getGroups().getType().getRows()));
            })
            .Case([&](SortByExpertOp op) { return asExperts(op.getExperts(), op.getGroupSizes()); })
            .Case([&](RouteGradOp op) { return asExperts(op.getExperts(), op.getLogits()); })
            .Case<PermuteOp, UnpermuteOp, PermutedDotOp>(
                [&](auto op) { return when(op.getRows(), Usage::Rows); })
            .Default([](Operation *) { return Usage(); });
    if (combine(found, usage))
      break;
  }
  return found;
}

Usage runner::findUsage(ModuleOp module, const ProgramTensor &tensor, const LiveSizes &sizes) {
  if (tensor.part != 0)
    return {Usage::Scale};
  Usage usage;
  for (auto entry : module.getOps<func::FuncOp>())
    for (BlockArgument argument : entry.getArguments())
      if (getEntryArgument(entry, argument.getArgNumber()).name == tensor.entryValue.name)
        if (combine(usage, findValueUsage(argument, sizes)))
          return usage;
  return usage;
}

std::optional<Tensor> runner::getDefaultValue(const ProgramTensor &tensor, Usage usage,
                                              const LiveSizes &sizes, uint64_t seed) {
  auto [type, shape] = getSpec(tensor, sizes);
  if (tensor.entryValue.role == Role::State && !isInteger(type))
    return Tensor::fromFloats(type, shape, Floats(getElementCount(shape), tensor.initialValue));
  if (usage.kind == Usage::Seed || usage.kind == Usage::RoundingSeed)
    return Tensor::fromIntegers(type, shape, {int64_t(seed), 0});
  if (tensor.entryValue.role == Role::State && usage.kind != Usage::Positions)
    return Tensor::fromIntegers(
        type, shape, std::vector<int64_t>(getElementCount(shape), int64_t(tensor.initialValue)));
  if (usage.kind != Usage::Positions)
    return std::nullopt;
  std::vector<int64_t> positions(getElementCount(shape));
  for (auto [index, position] : llvm::enumerate(positions))
    position = shape.empty() ? 0 : int64_t(index) % shape.back();
  return Tensor::fromIntegers(type, shape, positions);
}

static PhiloxWords drawWords(uint64_t stream, uint64_t seed, uint64_t index) {
  return philox({uint32_t(index), uint32_t(index >> 32), uint32_t(stream), uint32_t(stream >> 32)},
                seed);
}

Floats runner::drawNormal(StringRef name, uint64_t seed, int64_t count, float mean,
                          float deviation) {
  constexpr int64_t kWords = std::tuple_size_v<PhiloxWords>;
  uint64_t stream = llvm::xxh3_64bits(name);
  Floats values(llvm::alignTo(count, kWords));
  forEachIndex(int64_t(values.size()) / kWords, 8 * kWords, [&](int64_t index) {
    PhiloxWords words = drawWords(stream, seed, index);
    // The Box-Muller transform, from uniform values in (0, 1].
    auto uniform = [&](int word) { return float((words[word] >> 8) + 1) * 0x1p-24F; };
    for (int word = 0; word < kWords; word += 2) {
      float radius = deviation * std::sqrt(-2 * std::log(uniform(word)));
      float angle = 2 * std::numbers::pi_v<float> * uniform(word + 1);
      values[index * kWords + word] = mean + radius * std::cos(angle);
      values[index * kWords + word + 1] = mean + radius * std::sin(angle);
    }
  });
  values.resize(count);
  return values;
}

/// Weights get Glorot's deviation, which is the same for either layout of a matrix.
static float getDeviation(const ProgramTensor &tensor, Usage usage, ArrayRef<int64_t> shape) {
  if (tensor.entryValue.role != Role::Parameter && tensor.entryValue.role != Role::PreparedWeight)
    return 1;
  if (shape.size() < 2)
    return 0.1F;
  if (usage.kind == Usage::StackedWeights)
    shape = shape.drop_front();
  return std::sqrt(2 / float(shape.front() + getElementCount(shape.drop_front())));
}

static std::vector<int64_t> drawIntegers(StringRef name, Usage usage, uint64_t seed,
                                         int64_t count) {
  std::vector<int64_t> values(count);
  uint64_t stream = llvm::xxh3_64bits(name);
  for (int64_t index : llvm::seq(count)) {
    auto below = [&](int64_t limit) { return drawWords(stream, seed, index).front() % limit; };
    if (usage.kind == Usage::Rows) {
      values[index] = index;
      std::swap(values[index], values[below(index + 1)]);
    } else if (usage.kind == Usage::GroupOffsets) {
      values[index] = index * usage.longest;
    } else if (usage.longest > 0) {
      bool startsAtZero = usage.kind == Usage::Experts || usage.kind == Usage::Indices;
      values[index] = below(usage.longest) + (startsAtZero ? 0 : 1);
    }
  }
  if (usage.kind == Usage::Offsets && count > 0) {
    values.back() = usage.longest;
    llvm::sort(values);
  }
  return values;
}

Tensor runner::drawValue(const ProgramTensor &tensor, Usage usage, const LiveSizes &sizes,
                         uint64_t seed) {
  auto [type, shape] = getSpec(tensor, sizes);
  int64_t count = getElementCount(shape);
  if (isInteger(type))
    return Tensor::fromIntegers(type, shape, drawIntegers(tensor.name, usage, seed, count));
  if (type == DataType::Bool) {
    Floats values = drawNormal(tensor.name, seed, count);
    for (float &value : values)
      value = value > 0 ? 1 : 0;
    return Tensor::fromFloats(type, shape, values);
  }
  if (isa<Float4E2M1FNType>(tensor.storage.elementType)) {
    shape.back() *= 2;
    return packNibbles(
        Tensor::fromFloats(DataType::F4E2M1, shape, drawNormal(tensor.name, seed, 2 * count)));
  }
  bool isFactor = usage.kind == Usage::Gamma || usage.kind == Usage::Scale;
  return Tensor::fromFloats(type, shape,
                            drawNormal(tensor.name, seed, count, isFactor ? 1 : 0,
                                       isFactor ? 0.1F : getDeviation(tensor, usage, shape)));
}
