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

BlockArgument te::addArgument(func::FuncOp entry, Type type, DictionaryAttr attrs) {
  expectSuccess(entry.insertArgument(entry.getNumArguments(), type, attrs, entry.getLoc()));
  return entry.getArguments().back();
}

BlockArgument te::addArgument(func::FuncOp entry, Type type, const Twine &name, Role role) {
  return NewEntryValues(entry).addArgument(type, name, role);
}

void te::addResult(func::FuncOp entry, Value value, const Twine &name, Role role) {
  NewEntryValues(entry).addResult(value, name, role);
}

NewEntryValues::NewEntryValues(func::FuncOp entry) : entry(entry) {
  entry.getAllArgAttrs(arguments);
  entry.getAllResultAttrs(results);
}

NewEntryValues::~NewEntryValues() {
  updateSignature(entry);
  entry.setAllArgAttrs(arguments);
  entry.setAllResultAttrs(results);
}

BlockArgument NewEntryValues::addArgument(Type type, const Twine &name, Role role) {
  arguments.push_back(getEntryValueAttrs(StringAttr::get(entry.getContext(), name), role));
  return entry.front().addArgument(type, entry.getLoc());
}

void NewEntryValues::addResult(Value value, const Twine &name, Role role, Attribute sharding) {
  DictionaryAttr attrs = getEntryValueAttrs(StringAttr::get(entry.getContext(), name), role);
  entry.front().getTerminator()->insertOperands(results.size(), value);
  results.push_back(sharding ? with(attrs, kShardingAttr, sharding) : attrs);
}

void te::eraseArguments(func::FuncOp entry, function_ref<bool(BlockArgument)> shouldErase) {
  BitVector erased;
  for (BlockArgument argument : entry.getArguments())
    erased.push_back(shouldErase(argument));
  expectSuccess(entry.eraseArguments(erased));
}

void te::eraseSavedResults(func::FuncOp entry) {
  BitVector erased;
  for (unsigned index : llvm::seq(entry.getNumResults()))
    erased.push_back(getEntryResult(entry, index).role == Role::Saved);
  entry.front().getTerminator()->eraseOperands(erased);
  expectSuccess(entry.eraseResults(erased));
}

void te::eraseDeadOps(func::FuncOp entry) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(entry.front())))
    if (isOpTriviallyDead(&op))
      op.erase();
}
