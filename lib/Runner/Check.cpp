#include "Check.h"

#include "Errors.h"
#include "dialects/te/Scalar.h"
#include "llvm/Support/Format.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using namespace mlir::te::runner;

/// How far two correct computations of a tensor may lie apart once their last bits differ. That
/// moves a share of the roundings downstream by a whole step, and over the few casts of a block
/// the distance approaches that of independent roundings.
static double getFormatTolerance(Type type) {
  switch (getDataType(getElementType(type))) {
  case DataType::F4E2M1:
    return 4e-1;
  case DataType::F8E5M2:
    return 2e-1;
  case DataType::F8E4M3:
    return 1e-1;
  case DataType::BF16:
    return 2e-2;
  case DataType::F16:
    return 5e-3;
  default:
    return 1e-4;
  }
}

/// Whether equal operands give equal bits on every device: there is no sum and no library function.
static bool isExact(Operation *op) {
  auto asked = dyn_cast<BitExactOpInterface>(op);
  return asked && asked.isBitExact();
}

static bool hasQuickTanh(Operation *op) {
  auto map = dyn_cast<MapOp>(op);
  return map && llvm::any_of(*map.getBody(), [](Operation &scalar) {
           return getScalarKind(&scalar) == ScalarKind::Tanh && mayApproximate(&scalar);
         });
}

/// Follows the coarsest rounding upstream of each result of `entry`. Zero stands for exact.
static void propagateTolerances(func::FuncOp entry, DenseMap<StringAttr, double> &entryValues) {
  // Tensor cores round FP32 operands to TF32, and add FP8 products in fewer bits than FP32 has.
  constexpr double kTensorCoreTolerance = 5e-3;
  // It has as many good bits as FP16.
  constexpr double kQuickTanhTolerance = 5e-3;
  DenseMap<Value, double> values;
  for (BlockArgument argument : entry.getArguments())
    values[argument] = entryValues.lookup(getEntryArgument(entry, argument.getArgNumber()).name);
  for (Operation &op : entry.front().without_terminator()) {
    double tolerance = 0;
    if (isa<AttentionOp, AttentionGradOp, DenseOp, GemmOp, ScaledGemmOp, GroupedDenseOp,
            GroupedGemmOp, ScaledGroupedGemmOp, LinearCrossEntropyOp>(op))
      tolerance = kTensorCoreTolerance;
    if (hasQuickTanh(&op))
      tolerance = kQuickTanhTolerance;
    for (Value operand : op.getOperands())
      tolerance = std::max(tolerance, values.lookup(operand));
    // Another scale only rounds differently, which the format of the cast accounts for.
    if (isa<ReadScaleOp>(op))
      tolerance = std::min(tolerance, kTensorCoreTolerance);
    if (tolerance > 0 || !isExact(&op))
      for (Value result : op.getResults())
        values[result] = std::max(tolerance, getFormatTolerance(result.getType()));
  }
  for (OpOperand &result : entry.front().getTerminator()->getOpOperands())
    entryValues[getEntryResult(entry, result.getOperandNumber()).name] =
        values.lookup(result.get());
}

Tensor runner::unpack(const ProgramTensor &tensor, const Tensor &value) {
  bool isPacked = isa<Float4E2M1FNType>(tensor.storage.elementType);
  return isPacked ? unpackNibbles(value, 2 * value.getColumns()) : value;
}

/// FP32 would take neighbouring integers for equal.
static std::vector<double> toDoubles(const Tensor &tensor) {
  auto widen = [](const auto &values) { return std::vector<double>(values.begin(), values.end()); };
  return isInteger(tensor.getType()) ? widen(tensor.toIntegers()) : widen(tensor.toFloats());
}

double runner::getRelativeError(const Tensor &actual, const Tensor &expected) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (actual.getBytes() == expected.getBytes())
    return 0;
  double distance = 0;
  double size = 0;
  for (auto [ours, theirs] : llvm::zip_equal(toDoubles(actual), toDoubles(expected))) {
    if (std::isfinite(ours) && std::isfinite(theirs)) {
      double difference = ours - theirs;
      distance += difference * difference;
      size += theirs * theirs;
    } else if (ours != theirs && !(std::isnan(ours) && std::isnan(theirs))) {
      return kInfinity;
    }
  }
  // A rounding flips the comparisons that were that close, however few of them are true.
  if (actual.getType() == DataType::Bool)
    return distance / double(actual.getElements());
  if (size == 0)
    return distance == 0 ? 0 : kInfinity;
  return std::sqrt(distance / size);
}

/// Rounding scatters elements to both sides, but a lost factor moves them all one way. Under FP4
/// the tolerance alone would let that through. No slope passes both as it is and times 1.25.
static std::optional<std::string> findBias(ArrayRef<float> actual, ArrayRef<float> expected) {
  constexpr double kSlopeTolerance = 0.1;
  double product = 0;
  double size = 0;
  for (auto [ours, theirs] : llvm::zip_equal(actual, expected))
    if (std::isfinite(theirs)) {
      product += double(ours) * theirs;
      size += double(theirs) * theirs;
    }
  if (std::abs(product - size) <= kSlopeTolerance * size)
    return std::nullopt;
  return llvm::formatv("FAILED, on the whole {0:f3} times the interpreter's", product / size);
}

/// A few outliers can make up nearly all of a tensor's norm, and hide that the rest is wrong.
static std::optional<std::string> findWrongMajority(ArrayRef<float> actual,
                                                    ArrayRef<float> expected, double tolerance) {
  // Elements below this share of the root mean square may be sums that cancel.
  constexpr double kNegligible = 1.0 / 32;
  double size = 0;
  for (float theirs : expected)
    size += std::isfinite(theirs) ? double(theirs) * theirs : 0;
  double least = kNegligible * std::sqrt(size / double(expected.size()));
  double limit = std::max(2 * tolerance, 1.0 / 16);
  int64_t counted = 0;
  int64_t wrong = 0;
  for (auto [ours, theirs] : llvm::zip_equal(actual, expected))
    if (std::isfinite(theirs) && std::abs(theirs) > least) {
      ++counted;
      wrong += std::abs(double(ours) - theirs) > limit * std::abs(theirs);
    }
  if (2 * wrong <= counted)
    return std::nullopt;
  return llvm::formatv("FAILED, the median element is off by more than {0:e1}", limit);
}

static std::optional<std::string> findSystematicError(const Tensor &actual, const Tensor &expected,
                                                      double tolerance) {
  Floats ours = actual.toFloats();
  Floats theirs = expected.toFloats();
  if (std::optional<std::string> bias = findBias(ours, theirs))
    return bias;
  return findWrongMajority(ours, theirs, tolerance);
}

/// Whether kernels leave a part of `value` unwritten: what lies between and after groups.
static bool hasPadding(Value value) {
  if (auto type = dyn_cast<QuantizedType>(value.getType()))
    return type.isGrouped();
  Operation *op = value.getDefiningOp();
  if (auto convert = dyn_cast_if_present<ConvertOp>(op))
    return hasPadding(convert.getInput());
  return isa_and_present<DequantizeOp, RequantizeOp, SwizzledScalesOp>(op) &&
         llvm::any_of(op->getOperandTypes(), llvm::IsaPred<GroupsType>);
}

static DenseSet<StringAttr> findPaddedResults(const Schedule &schedule) {
  DenseSet<StringAttr> names;
  for (func::FuncOp entry : llvm::concat<const func::FuncOp>(schedule.setup, schedule.step))
    for (OpOperand &result : entry.front().getTerminator()->getOpOperands())
      if (hasPadding(result.get()))
        names.insert(getEntryResult(entry, result.getOperandNumber()).name);
  return names;
}

/// Padding is zero in `expected`, and unspecified on a device.
static Tensor clearPadding(const Tensor &actual, const Tensor &expected) {
  Bytes bytes = actual.getBytes().vec();
  int64_t width = getByteWidth(actual.getType());
  for (size_t first = 0; first < bytes.size(); first += width)
    if (llvm::count(expected.getBytes().slice(first, width), std::byte{0}) == width)
      std::fill_n(&bytes[first], width, std::byte{0});
  return {actual.getType(), actual.getShape(), std::move(bytes)};
}

/// The element that is furthest off, as a lead for whoever looks for the fault.
static std::string describeMismatch(const Tensor &actual, const Tensor &expected) {
  std::vector<double> ours = toDoubles(actual);
  std::vector<double> theirs = toDoubles(expected);
  size_t worst = 0;
  double largest = 0;
  for (size_t index = 0; index < ours.size(); ++index) {
    if (ours[index] == theirs[index] || (std::isnan(ours[index]) && std::isnan(theirs[index])))
      continue;
    double difference = std::abs(ours[index] - theirs[index]);
    if (std::isnan(difference))
      difference = std::numeric_limits<double>::infinity();
    if (difference > largest)
      std::tie(worst, largest) = std::pair(index, difference);
  }
  return llvm::formatv("FAILED, most in row {0}, column {1}: {2:e4} for {3:e4}",
                       worst / actual.getColumns(), worst % actual.getColumns(), ours[worst],
                       theirs[worst]);
}

static bool hasAttentionDropout(func::FuncOp entry) {
  return llvm::any_of(entry.getOps<AttentionOp>(),
                      [](AttentionOp op) { return op.getConfig().getDropoutRate() > 0; });
}

llvm::Error runner::compareOutputs(const Schedule &schedule, const RunOptions &options,
                                   const TensorMap &actual, const TensorMap &expected) {
  DenseMap<StringAttr, double> tolerances;
  for (func::FuncOp entry : schedule.setup)
    propagateTolerances(entry, tolerances);
  for (int64_t step = 0; step < options.steps; ++step)
    for (func::FuncOp entry : schedule.step)
      propagateTolerances(entry, tolerances);

  DenseSet<StringAttr> padded = findPaddedResults(schedule);
  size_t width = 0;
  for (const ProgramTensor *tensor : schedule.outputs)
    width = std::max(width, tensor->name.size());
  int failures = 0;
  for (const ProgramTensor *tensor : schedule.outputs) {
    double tolerance = options.tolerance.value_or(tolerances.lookup(tensor->entryValue.name));
    Tensor ours = unpack(*tensor, actual.at(tensor->name));
    Tensor theirs = unpack(*tensor, expected.at(tensor->name));
    if (padded.contains(tensor->entryValue.name))
      ours = clearPadding(ours, theirs);
    // A sum that cancels is zero in one order and tiny in another, which moves a count without
    // limit.
    if (tensor->entryValue.role == Role::Statistic && isInteger(ours.getType()) && tolerance > 0) {
      llvm::outs() << llvm::left_justify(tensor->name, width)
                   << "  not compared: it counts values that are not exact\n";
      continue;
    }
    double error = getRelativeError(ours, theirs);
    std::optional<std::string> fault;
    if (error > tolerance)
      fault = describeMismatch(ours, theirs);
    else if (error > 0 && !options.tolerance && ours.getType() != DataType::Bool)
      fault = findSystematicError(ours, theirs, tolerance);
    failures += fault.has_value();
    llvm::outs() << llvm::left_justify(tensor->name, width)
                 << llvm::format("  error %8.2e  tolerance %.1e  ", error, tolerance)
                 << fault.value_or("ok") << '\n';
  }
  if (failures == 0)
    return llvm::Error::success();
  bool ownMask = options.device.name == getCudaDevice().name &&
                 llvm::any_of(schedule.step, hasAttentionDropout);
  return fail("{0} of {1} tensors differ from the interpreter's{2}", failures,
              schedule.outputs.size(),
              ownMask ? "; cuDNN draws its own dropout mask, so compile with --dropout 0" : "");
}
