// Verifies the attributes of arguments and results, and a program as a whole.

#include "dialects/te/Ranks.h"
#include "dialects/te/Signature.h"
#include "dialects/te/Verify.h"
#include "te/Support/Limits.h"
#include "te/Support/Text.h"

using namespace mlir;
using namespace mlir::te;

static bool canHaveRole(bool isArgument, Role role) {
  switch (role) {
  case Role::Input:
  case Role::Parameter:
  case Role::OutputGradient:
  case Role::Record:
    return isArgument;
  case Role::Output:
  case Role::Gradient:
  case Role::Statistic:
    return !isArgument;
  case Role::State:
  case Role::PreparedWeight:
  case Role::Saved:
    return true;
  }
  llvm_unreachable("unknown role");
}

static LogicalResult verifyEntryValueAttribute(EmitError emitError, NamedAttribute attribute,
                                               const EntryValue &entryValue, bool isArgument) {
  StringRef key = attribute.getName();
  Attribute value = attribute.getValue();
  auto require = [&](bool holds, const Twine &rule) -> LogicalResult {
    if (holds)
      return success();
    return emitError() << "has " << key << " = " << value << ", but " << rule;
  };
  bool isState = isArgument && entryValue.role == Role::State;

  if (key == kNameAttr)
    return require(isa<StringAttr>(value) && !entryValue.name.empty(),
                   "a name is a string that is not empty");
  if (key == kRoleAttr) {
    if (!isa<RoleAttr>(value))
      return require(false, "a role is written as in #te.role<parameter>");
    return require(canHaveRole(isArgument, entryValue.role),
                   isArgument ? "only a result has that role" : "only an argument has that role");
  }
  if (key == kFrozenAttr)
    return require(isa<UnitAttr>(value) &&
                       llvm::is_contained({Role::Input, Role::Parameter}, entryValue.role),
                   "it takes no value, and marks only inputs and parameters");
  if (key == kFp8ResultAttr)
    return require(isa<StringAttr>(value) && isa<RankedTensorType>(entryValue.type) &&
                       isa<FloatType>(getElementType(entryValue.type)) &&
                       llvm::is_contained({Role::Input, Role::Output}, entryValue.role),
                   "it names a layer, and marks only floating-point inputs and outputs");
  if (key == kInitialAttr)
    return require(isState && isa<FloatAttr>(value), "it is a float, on a state argument");
  if (key == kShardingAttr)
    return verifySharding(emitError, value, entryValue.type);
  if (key == kSlotsAttr) {
    auto slots = dyn_cast<ArrayAttr>(value);
    auto tensor = dyn_cast<RankedTensorType>(entryValue.type);
    return require(isState && slots && tensor && tensor.getRank() > 0 &&
                       tensor.getDimSize(0) == std::ssize(slots) &&
                       llvm::all_of(slots, llvm::IsaPred<StringAttr>),
                   "it lists a string for each index of a state argument's first dimension");
  }
  return emitError() << "has the unknown attribute " << key
                     << "; use te.name, te.role, te.frozen, te.fp8_result, te.initial, te.slots or "
                        "te.sharding";
}

static LogicalResult verifyEntryValueAttribute(Operation *op, unsigned index, bool isArgument,
                                               NamedAttribute attribute) {
  auto entry = dyn_cast<func::FuncOp>(op);
  // Later levels describe their own entry values.
  if (!entry)
    return success();
  auto emitError = [&] {
    return op->emitError() << (isArgument ? "argument #" : "result #") << index << " ";
  };
  EntryValue entryValue =
      isArgument ? getEntryArgument(entry, index) : getEntryResult(entry, index);
  if (failed(verifyBounded(emitError, entryValue.type)))
    return failure();
  return verifyEntryValueAttribute(emitError, attribute, entryValue, isArgument);
}

LogicalResult TEDialect::verifyOperationAttribute(Operation *op, NamedAttribute attribute) {
  if (attribute.getName() == kSegmentAttr && isa<ModuleOp>(op))
    return success();
  if (attribute.getName() == kLabelAttr && op->getDialect() == this) {
    auto label = dyn_cast<StringAttr>(attribute.getValue());
    if (label && !label.empty() && isPrintable(label))
      return success();
    return op->emitOpError()
           << "has " << kLabelAttr << " = " << attribute.getValue()
           << ", but a label is text that is not empty and has no control characters";
  }
  if (attribute.getName() == kSlotLayersAttr && isa<ModuleOp>(op)) {
    auto names = dyn_cast<ArrayAttr>(attribute.getValue());
    if (names && llvm::all_of(names, llvm::IsaPred<StringAttr>))
      return success();
    return op->emitOpError() << "has " << kSlotLayersAttr << " = " << attribute.getValue()
                             << ", but it is a list of the names of layers";
  }
  return op->emitOpError() << "has the attribute " << attribute.getName()
                           << ", which no op takes; write an op's own without a prefix, and a "
                              "port's on the argument or result";
}

LogicalResult TEDialect::verifyRegionArgAttribute(Operation *op, unsigned /*regionIndex*/,
                                                  unsigned index, NamedAttribute attribute) {
  return verifyEntryValueAttribute(op, index, /*isArgument=*/true, attribute);
}

LogicalResult TEDialect::verifyRegionResultAttribute(Operation *op, unsigned /*regionIndex*/,
                                                     unsigned index, NamedAttribute attribute) {
  return verifyEntryValueAttribute(op, index, /*isArgument=*/false, attribute);
}

/// A name ends up in C strings, in JSON and on one line of a table.
static LogicalResult verifyName(Operation *op, StringRef kind, StringRef name) {
  if (isPrintable(name))
    return success();
  return emitError(op->getLoc()) << "a " << kind << " is named \"" << makePrintable(name)
                                 << "\", but a name must be UTF-8 without control characters";
}

static LogicalResult verifyNames(func::FuncOp entry, const EntryValue &entryValue) {
  if (failed(verifyName(entry, "tensor", entryValue.name)))
    return failure();
  if (!isa<RankedTensorType, QuantizedType>(entryValue.type))
    return success();
  return success(llvm::all_of(getShape(entryValue.type), [&](Dim dim) {
    return dim.isFixed() || succeeded(verifyName(entry, "size", dim.name));
  }));
}

namespace {
class ProgramVerifier {
public:
  explicit ProgramVerifier(bool isSegment) : isSegment(isSegment) {}

  LogicalResult verifySignature(func::FuncOp entry);
  /// To be called after every signature has been seen.
  LogicalResult verifyBody(func::FuncOp entry);

private:
  LogicalResult verifyEntryValueType(EmitError emitError, const EntryValue &entryValue);
  LogicalResult verifyEntryValue(func::FuncOp entry, const EntryValue &entryValue, bool isArgument);

  bool isSegment;
  DenseMap<StringAttr, EntryValue> entryValues;
  /// The entry value of each tensor. A quantized entry value has several.
  llvm::StringMap<StringAttr> owners;
  DenseMap<StringAttr, int64_t> bounds;
  /// Of the present entry point.
  DenseSet<StringAttr> arguments, results;
  /// The names that some entry point returns.
  DenseSet<StringAttr> returned;
};
} // namespace

LogicalResult ProgramVerifier::verifyEntryValueType(EmitError emitError,
                                                    const EntryValue &entryValue) {
  if (entryValue.type.isSignlessInteger(1) != (entryValue.role == Role::Record))
    return emitError() << "has type " << entryValue.type << " and role "
                       << stringifyRole(entryValue.role)
                       << ", but the role record and the type i1 go together";
  if (entryValue.role == Role::Record)
    return success();

  if (isa<GroupsType>(entryValue.type)) {
    if (entryValue.role == Role::Saved || isSegment)
      return success();
    return emitError() << "is a table of groups, which can only be saved; pass the groups' sizes";
  }

  auto tensor = dyn_cast<RankedTensorType>(entryValue.type);
  Type element = tensor ? tensor.getElementType() : Type();
  bool isPlain =
      element && (isa<BFloat16Type, Float16Type, Float32Type, Float8E8M0FNUType>(element) ||
                  element.isSignlessInteger(1) || element.isSignlessInteger(32) ||
                  element.isSignlessInteger(64));
  if (!isPlain && !isa<QuantizedType>(entryValue.type))
    return emitError() << "has type " << entryValue.type
                       << ", but must be quantized or a ranked tensor of bf16, f16, f32, "
                          "f8E8M0FNU, i1, i32 or i64";
  if (failed(verifyBounded(emitError, entryValue.type)))
    return failure();
  for (Dim dim : getShape(entryValue.type)) {
    if (dim.isFixed())
      continue;
    int64_t known = bounds.try_emplace(dim.name, dim.bound).first->second;
    if (known != dim.bound)
      return emitError() << "bounds " << dim.name << " by " << dim.bound << ", but its bound is "
                         << known << " elsewhere; give it one bound, or use two names";
    if (bounds.size() > limits::kRunTimeSizes)
      return emitError() << "has " << dim.name << " as the program's run-time size number "
                         << bounds.size() << ", but the limit is " << limits::kRunTimeSizes
                         << "; give equal sizes one name";
  }
  return success();
}

LogicalResult ProgramVerifier::verifyEntryValue(func::FuncOp entry, const EntryValue &entryValue,
                                                bool isArgument) {
  auto emitError = [&] {
    return entry.emitError() << (isArgument ? "argument " : "result ") << entryValue.name << " of @"
                             << entry.getName() << " ";
  };
  if (failed(verifyEntryValueType(emitError, entryValue)) || failed(verifyNames(entry, entryValue)))
    return failure();
  if (!(isArgument ? arguments : results).insert(entryValue.name).second)
    return emitError() << "appears twice; give each its own te.name";
  const EntryValue &first = entryValues.try_emplace(entryValue.name, entryValue).first->second;
  if (first.role != entryValue.role || first.type != entryValue.type)
    return emitError() << "is " << stringifyRole(entryValue.role) << " " << entryValue.type
                       << ", but " << stringifyRole(first.role) << " " << first.type
                       << " elsewhere; one name is one tensor, so rename one of them";
  bool hasParts = isa<QuantizedType>(entryValue.type);
  for (unsigned part : llvm::seq(hasParts ? getStorage(entryValue.type).size() : 1))
    if (auto owner = owners.try_emplace(getPartName(entryValue, part), entryValue.name).first;
        owner->second != entryValue.name)
      return emitError() << "and " << owner->second << " both have a tensor \"" << owner->first()
                         << "\"; rename one of them";
  if (isArgument)
    return success();
  returned.insert(entryValue.name);
  if (arguments.contains(entryValue.name) != (entryValue.role == Role::State))
    return emitError() << "has role " << stringifyRole(entryValue.role)
                       << ", but state, and only state, is both an argument and a result";
  return success();
}

LogicalResult ProgramVerifier::verifySignature(func::FuncOp entry) {
  if (!llvm::is_contained(
          {kForwardEntry, kBackwardEntry, kUpdateScalesEntry, kQuantizeWeightsEntry},
          entry.getName()))
    return entry.emitError() << "@" << entry.getName()
                             << " is not an entry point; a program has @forward, and may have "
                                "@backward, @update_scales and @quantize_weights";
  if (!entry.getBody().hasOneBlock() || !isa<func::ReturnOp>(entry.front().back()))
    return entry.emitError() << "@" << entry.getName()
                             << " must have a body of one block that ends in a return";
  for (auto [count, limit, noun] :
       {std::tuple(size_t(entry.getNumArguments()) + entry.getNumResults(), limits::kEntryValues,
                   "arguments and results"),
        std::tuple(entry.front().getOperations().size(), limits::kOps, "ops")})
    if (std::cmp_greater(count, limit))
      return emitError(entry.getLoc())
             << "@" << entry.getName() << " has " << count << " " << noun << ", but the limit is "
             << limit << "; compile fewer layers at a time";
  arguments.clear();
  results.clear();
  for (unsigned index : llvm::seq(entry.getNumArguments()))
    if (failed(verifyEntryValue(entry, getEntryArgument(entry, index), /*isArgument=*/true)))
      return failure();
  for (unsigned index : llvm::seq(entry.getNumResults()))
    if (failed(verifyEntryValue(entry, getEntryResult(entry, index), /*isArgument=*/false)))
      return failure();
  return success();
}

LogicalResult ProgramVerifier::verifyBody(func::FuncOp entry) {
  for (unsigned index : llvm::seq(entry.getNumArguments())) {
    EntryValue entryValue = getEntryArgument(entry, index);
    if (entryValue.role == Role::Saved &&
        (entry.getName() != kBackwardEntry || !returned.contains(entryValue.name)))
      return entry.emitError() << "argument " << entryValue.name << " of @" << entry.getName()
                               << " is saved, but saved values go from the results of @forward to "
                                  "the arguments of @backward";
  }
  for (Operation &op : entry.front())
    if (auto layer = op.getAttrOfType<StringAttr>("layer");
        layer && failed(verifyName(&op, "layer", layer)))
      return failure();
  for (Operation &op : entry.front()) {
    for (Type type : op.getResultTypes()) {
      if (auto table = dyn_cast<GroupsType>(type))
        type = table.getRows();
      if (!isa_and_present<TEDialect>(op.getDialect()) || !isa<RankedTensorType>(type))
        continue;
      for (Dim dim : getShape(type))
        if (!dim.isFixed() && bounds.lookup(dim.name) != dim.bound)
          return op.emitOpError() << "has the dimension " << describe(dim)
                                  << ", which no argument or result of the program has";
    }
  }
  return success();
}

LogicalResult te::verifyProgram(ModuleOp module) {
  if (!module.lookupSymbol<func::FuncOp>(kForwardEntry))
    return emitError(module.getLoc()) << "the program has no entry point; add a func.func @forward";
  ProgramVerifier verifier(module->hasAttr(kSegmentAttr));
  for (auto entry : module.getOps<func::FuncOp>())
    if (failed(verifier.verifySignature(entry)))
      return failure();
  for (auto entry : module.getOps<func::FuncOp>())
    if (failed(verifier.verifyBody(entry)))
      return failure();
  for (RankGroupAttr group : getRankGroups(module))
    if (failed(verifyName(module, "group", group.getName())))
      return failure();
  return verifyRankGroups(module);
}
