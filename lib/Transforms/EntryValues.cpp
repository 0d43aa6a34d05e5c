#include "te/Transforms/EntryValues.h"

#include "dialects/te/Ranks.h"
#include "mlir/IR/Builders.h"

using namespace mlir;
using namespace mlir::te;

/// Signature edits fail only for function types that cannot hold the result; func.func's can.
static void expectSuccess([[maybe_unused]] LogicalResult result) { assert(succeeded(result)); }

func::FuncOp te::createEntry(ModuleOp module, StringRef name, Location loc) {
  auto builder = OpBuilder::atBlockEnd(module.getBody());
  auto entry = func::FuncOp::create(builder, loc, name, builder.getFunctionType({}, {}));
  builder.setInsertionPointToStart(entry.addEntryBlock());
  func::ReturnOp::create(builder, loc);
  return entry;
}

static DictionaryAttr with(NamedAttrList attrs, StringRef name, Attribute value) {
  attrs.set(name, value);
  return attrs.getDictionary(value.getContext());
}

void te::pinEntryValueNames(func::FuncOp entry) {
  SmallVector<DictionaryAttr> arguments, results;
  for (unsigned index : llvm::seq(entry.getNumArguments()))
    arguments.push_back(
        with(entry.getArgAttrDict(index), kNameAttr, getEntryArgument(entry, index).name));
  for (unsigned index : llvm::seq(entry.getNumResults()))
    results.push_back(
        with(entry.getResultAttrDict(index), kNameAttr, getEntryResult(entry, index).name));
  entry.setAllArgAttrs(arguments);
  entry.setAllResultAttrs(results);
}

bool te::hasEntryValue(func::FuncOp entry, StringRef name) {
  return llvm::any_of(
             llvm::seq(entry.getNumArguments()),
             [&](unsigned index) { return getEntryArgument(entry, index).name == name; }) ||
         llvm::any_of(llvm::seq(entry.getNumResults()),
                      [&](unsigned index) { return getEntryResult(entry, index).name == name; });
}

BlockArgument te::addArgument(EntryPoint entry, Type type, const Twine &name, Role role) {
  return NewEntryValues(entry).addArgument(type, name, role);
}

void te::addResult(EntryPoint entry, Value value, const Twine &name, Role role) {
  NewEntryValues(entry).addResult(value, name, role);
}

NewEntryValues::NewEntryValues(EntryPoint entry)
    : function(entry.getFunction()), isJoinedBackward(entry.isJoinedBackward()) {
  function.getAllArgAttrs(arguments);
  function.getAllResultAttrs(results);
}

NewEntryValues::~NewEntryValues() {
  updateSignature(function);
  function.setAllArgAttrs(arguments);
  function.setAllResultAttrs(results);
}

DictionaryAttr NewEntryValues::mark(NamedAttrList attrs) const {
  MLIRContext *context = function->getContext();
  if (isJoinedBackward)
    attrs.set(kBackwardAttr, UnitAttr::get(context));
  else
    attrs.erase(kBackwardAttr);
  return attrs.getDictionary(context);
}

BlockArgument NewEntryValues::addArgument(Type type, DictionaryAttr attrs) {
  arguments.push_back(mark(attrs));
  return function.front().addArgument(type, function.getLoc());
}

BlockArgument NewEntryValues::addArgument(Type type, const Twine &name, Role role) {
  return addArgument(type, getEntryValueAttrs(StringAttr::get(type.getContext(), name), role));
}

void NewEntryValues::addResult(Value value, DictionaryAttr attrs) {
  function.front().getTerminator()->insertOperands(results.size(), value);
  results.push_back(mark(attrs));
}

void NewEntryValues::addResult(Value value, const Twine &name, Role role, Attribute sharding) {
  DictionaryAttr attrs = getEntryValueAttrs(StringAttr::get(value.getContext(), name), role);
  addResult(value, sharding ? with(attrs, kShardingAttr, sharding) : attrs);
}

void te::eraseArguments(func::FuncOp entry, function_ref<bool(BlockArgument)> shouldErase) {
  BitVector erased;
  for (BlockArgument argument : entry.getArguments())
    erased.push_back(shouldErase(argument));
  expectSuccess(entry.eraseArguments(erased));
}

void te::eraseResults(func::FuncOp entry, function_ref<bool(unsigned)> shouldErase) {
  BitVector erased;
  for (unsigned index : llvm::seq(entry.getNumResults()))
    erased.push_back(shouldErase(index));
  entry.front().getTerminator()->eraseOperands(erased);
  expectSuccess(entry.eraseResults(erased));
}

void te::eraseSavedResults(func::FuncOp entry) {
  eraseResults(entry,
               [&](unsigned index) { return getEntryResult(entry, index).role == Role::Saved; });
}

void te::eraseUnreadWeights(ModuleOp module) {
  auto preparation = module.lookupSymbol<func::FuncOp>(kQuantizeWeightsEntry);
  if (!preparation)
    return;
  auto forward = module.lookupSymbol<func::FuncOp>(kForwardEntry);
  DenseSet<StringAttr> weights;
  for (BlockArgument argument : preparation.getArguments())
    weights.insert(getEntryValue(argument).name);
  for (unsigned index : llvm::seq(preparation.getNumResults()))
    weights.insert(getEntryResult(preparation, index).name);
  // What is updated in place stays an argument.
  for (unsigned index : llvm::seq(forward.getNumResults()))
    weights.erase(getEntryResult(forward, index).name);
  eraseArguments(forward, [&](BlockArgument argument) {
    EntryValue entryValue = getEntryValue(argument);
    return argument.use_empty() && weights.contains(entryValue.name) &&
           (entryValue.role == Role::Parameter || entryValue.role == Role::PreparedWeight);
  });
}

void te::eraseDeadOps(func::FuncOp entry) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(entry.front())))
    if (isOpTriviallyDead(&op))
      op.erase();
}
