// Verifies the attributes of arguments and results, and a program as a whole.

#include "dialects/te/EntryPoints.h"
#include "dialects/te/Ranks.h"
#include "dialects/te/Verify.h"
#include "te/Support/Limits.h"
#include "te/Support/Text.h"

using namespace mlir;
using namespace mlir::te;

static bool canHaveRole(bool isArgument, Role role) {
  switch (role) {
  case Role::Input:
  case Role::OutputGradient:
  case Role::Record:
    return isArgument;
  case Role::Output:
  case Role::Statistic:
    return !isArgument;
  case Role::Parameter:
  case Role::Gradient:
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
    return require(isa<UnitAttr>(value) && isArgument &&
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
  // verifyProgram checks that the function is a joined step.
  if (attribute.getName() == kBackwardAttr && isa<UnitAttr>(attribute.getValue()))
    return success();
  EntryValue entryValue =
      isArgument ? getEntryArgument(entry, index) : getEntryResult(entry, index);
  if (failed(verifyBounded(emitError, entryValue.type)))
    return failure();
  return verifyEntryValueAttribute(emitError, attribute, entryValue, isArgument);
}

LogicalResult TEDialect::verifyOperationAttribute(Operation *op, NamedAttribute attribute) {
  if (attribute.getName() == kSegmentAttr && isa<ModuleOp>(op))
    return success();
  if (attribute.getName() == kEntryAttr && isa<func::FuncOp>(op)) {
    if (isa<UnitAttr>(attribute.getValue()))
      return success();
    return op->emitOpError() << "has " << kEntryAttr << " = " << attribute.getValue()
                             << ", but it takes no value; the function's name is the entry point's";
  }
  if (attribute.getName() == kRepeatedAttr && op->getDialect() == this)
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
                           << ", which no op takes; write an op's own without a prefix, and "
                              "that of an argument or result on it";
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

  LogicalResult verifySignature(EntryPoint entry);
  /// To be called after every signature has been seen.
  LogicalResult verifyBody(EntryPoint entry);

private:
  LogicalResult verifyEntryValueType(EmitError emitError, const EntryValue &entryValue);
  LogicalResult verifyRole(EmitError emitError, EntryPoint entry, const EntryValue &entryValue,
                           bool isArgument);
  LogicalResult verifyEntryValue(EntryPoint entry, const EntryValue &entryValue, bool isArgument);
  LogicalResult verifyDefaultName(func::FuncOp function, const EntryValue &entryValue);

  bool isSegment;
  DenseMap<StringAttr, EntryValue> entryValues;
  /// The entry value of each tensor. A quantized entry value has several.
  llvm::StringMap<StringAttr> owners;
  DenseMap<StringAttr, int64_t> bounds;
  /// The first function that has each name by default.
  DenseMap<StringAttr, func::FuncOp> unnamed;
  /// Of the present entry point.
  DenseSet<StringAttr> arguments, results;
  DenseSet<StringAttr> resultsOfForward;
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

LogicalResult ProgramVerifier::verifyRole(EmitError emitError, EntryPoint entry,
                                          const EntryValue &entryValue, bool isArgument) {
  Role role = entryValue.role;
  bool isDeclared = isDeclaredEntryPoint(entry.getFunction());
  if (isArgument) {
    if (role == Role::Gradient && !isDeclared && entry.getName() != kBackwardEntry)
      return emitError() << "is a gradient, which only @backward or an entry point with "
                         << kEntryAttr << " can take; give it another role";
    return success();
  }
  if (role == Role::Saved && isDeclared)
    return emitError() << "is saved, but only @forward saves values; make it an output";
  if (role == Role::Parameter && entry.getName() == kBackwardEntry)
    return emitError() << "updates a parameter, whose old value the backward pass of another "
                          "microbatch may need; update it in a function with "
                       << kEntryAttr;
  bool isUpdate = arguments.contains(entryValue.name);
  bool mustUpdate = role == Role::State || role == Role::Parameter;
  if (mustUpdate && !isUpdate)
    return emitError() << "has role " << stringifyRole(role)
                       << ", so it updates an argument in place; add an argument of that name";
  if (isUpdate && !mustUpdate && role != Role::Gradient)
    return emitError() << "has the name of an argument, but only state, parameters and gradients "
                          "are updated in place; rename it";
  return success();
}

LogicalResult ProgramVerifier::verifyEntryValue(EntryPoint entry, const EntryValue &entryValue,
                                                bool isArgument) {
  auto emitError = [&] {
    return mlir::emitError(entry.getFunction().getLoc())
           << (isArgument ? "argument " : "result ") << entryValue.name << " of @"
           << entry.getName() << " ";
  };
  if (failed(verifyEntryValueType(emitError, entryValue)) ||
      failed(verifyNames(entry.getFunction(), entryValue)))
    return failure();
  if (!(isArgument ? arguments : results).insert(entryValue.name).second)
    return emitError() << "appears twice; give each its own te.name";
  const EntryValue &first = entryValues.try_emplace(entryValue.name, entryValue).first->second;
  if (first.role != entryValue.role || first.type != entryValue.type)
    return emitError() << "is " << stringifyRole(entryValue.role) << " " << entryValue.type
                       << ", but " << stringifyRole(first.role) << " " << first.type
                       << " elsewhere; one name is one tensor, so give both one role and type, or "
                          "rename one";
  bool hasParts = isa<QuantizedType>(entryValue.type);
  for (unsigned part : llvm::seq(hasParts ? getStorage(entryValue.type).size() : 1))
    if (auto owner = owners.try_emplace(getPartName(entryValue, part), entryValue.name).first;
        owner->second != entryValue.name)
      return emitError() << "and " << owner->second << " both have a tensor \"" << owner->first()
                         << "\"; rename one of them";
  if (!isArgument && entry.getName() == kForwardEntry)
    resultsOfForward.insert(entryValue.name);
  return verifyRole(emitError, entry, entryValue, isArgument);
}

/// A declared entry point shares a tensor only by a name that the program gives it.
LogicalResult ProgramVerifier::verifyDefaultName(func::FuncOp function,
                                                 const EntryValue &entryValue) {
  func::FuncOp first = unnamed.try_emplace(entryValue.name, function).first->second;
  if (first == function || (!isDeclaredEntryPoint(first) && !isDeclaredEntryPoint(function)))
    return success();
  return emitError(function.getLoc())
         << entryValue.name << " of @" << function.getName()
         << " would be one tensor with that of @" << first.getName() << "; give it a " << kNameAttr;
}

static LogicalResult verifyFunction(func::FuncOp function) {
  if (failed(verifyName(function, "function", function.getName())))
    return failure();
  auto emitError = [&] { return mlir::emitError(function.getLoc()) << "@" << function.getName(); };
  if (!isEntryPoint(function) && function.isPrivate())
    return emitError() << " was left behind; run te-inline-calls";
  if (!isEntryPoint(function))
    return emitError() << " is not an entry point; give it the attribute " << kEntryAttr
                       << ", or make it private if it is only called";
  if (!function.getBody().hasOneBlock() || !isa<func::ReturnOp>(function.front().back()))
    return emitError() << " must have a body of one block that ends in a return";
  auto isMarked = [](ArrayAttr list) {
    return list && llvm::any_of(list.getAsRange<DictionaryAttr>(),
                                [](DictionaryAttr attrs) { return attrs.contains(kBackwardAttr); });
  };
  if ((isMarked(function.getAllArgAttrs()) || isMarked(function.getAllResultAttrs())) &&
      function.getOps<BeginBackwardOp>().empty())
    return emitError() << " has " << kBackwardAttr << ", which is the compiler's own; remove it";
  return success();
}

LogicalResult ProgramVerifier::verifySignature(EntryPoint entry) {
  func::FuncOp function = entry.getFunction();
  SmallVector<BlockArgument> ownArguments = entry.getArguments();
  SmallVector<unsigned> ownResults = entry.getResultIndices();
  for (auto [count, limit, noun] :
       {std::tuple(ownArguments.size() + ownResults.size(), limits::kEntryValues,
                   "arguments and results"),
        std::tuple(llvm::range_size(entry.getOps()) + 1, limits::kOps, "ops")})
    if (std::cmp_greater(count, limit))
      return emitError(function.getLoc())
             << "@" << entry.getName() << " has " << count << " " << noun << ", but the limit is "
             << limit << "; compile fewer layers at a time";
  arguments.clear();
  results.clear();
  auto verify = [&](const EntryValue &entryValue, Attribute name, bool isArgument) {
    return (name || succeeded(verifyDefaultName(function, entryValue))) &&
           succeeded(verifyEntryValue(entry, entryValue, isArgument));
  };
  for (BlockArgument argument : ownArguments)
    if (!verify(getEntryValue(argument), function.getArgAttr(argument.getArgNumber(), kNameAttr),
                /*isArgument=*/true))
      return failure();
  for (unsigned index : ownResults)
    if (!verify(getEntryResult(function, index), function.getResultAttr(index, kNameAttr),
                /*isArgument=*/false))
      return failure();
  return success();
}

LogicalResult ProgramVerifier::verifyBody(EntryPoint entry) {
  for (BlockArgument argument : entry.getArguments()) {
    EntryValue entryValue = getEntryValue(argument);
    auto emitError = [&] {
      return mlir::emitError(entry.getFunction().getLoc())
             << "argument " << entryValue.name << " of @" << entry.getName() << " ";
    };
    bool isFromForward =
        entry.getName() == kBackwardEntry && resultsOfForward.contains(entryValue.name);
    if (entryValue.role == Role::Saved && (!isFromForward || entry.isJoinedBackward()))
      return emitError() << "is saved, but saved values go from the results of @forward to the "
                            "arguments of @backward";
    if (entryValue.role == Role::Parameter && isFromForward)
      return emitError() << "needs the value that @forward read, but @forward updates it in "
                            "place; update it in a function with "
                         << kEntryAttr;
  }
  for (Operation &op : entry.getOps())
    if (auto layer = op.getAttrOfType<StringAttr>("layer");
        layer && failed(verifyName(&op, "layer", layer)))
      return failure();
  for (Operation &op : entry.getOps()) {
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

LogicalResult te::verifyJoinedProgram(ModuleOp module) {
  auto functions = module.getOps<func::FuncOp>();
  for (func::FuncOp function : functions)
    if (failed(verifyFunction(function)))
      return failure();
  if (functions.empty())
    return emitError(module.getLoc())
           << "the program has no entry point; add a func.func @forward, or one with "
           << kEntryAttr;
  if (auto backward = module.lookupSymbol<func::FuncOp>(kBackwardEntry);
      backward && (!module.lookupSymbol<func::FuncOp>(kForwardEntry) || findBoundary(module)))
    return emitError(backward.getLoc())
           << "@backward needs a @forward that holds only the forward pass; add one";

  ProgramVerifier verifier(module->hasAttr(kSegmentAttr));
  SmallVector<EntryPoint> entries = getEntryPoints(module);
  for (EntryPoint entry : entries)
    if (failed(verifier.verifySignature(entry)))
      return failure();
  for (EntryPoint entry : entries)
    if (failed(verifier.verifyBody(entry)))
      return failure();
  for (RankGroupAttr group : getRankGroups(module))
    if (failed(verifyName(module, "group", group.getName())))
      return failure();
  return verifyRankGroups(module);
}

LogicalResult te::verifyProgram(ModuleOp module) {
  if (BeginBackwardOp boundary = findBoundary(module))
    return emitError(boundary.getLoc())
           << "@forward still holds the backward pass; run te-split-step";
  return verifyJoinedProgram(module);
}
