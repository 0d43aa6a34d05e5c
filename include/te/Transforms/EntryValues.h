// Edits to the signature of an entry point.

#ifndef TE_TRANSFORMS_ENTRYVALUES_H
#define TE_TRANSFORMS_ENTRYVALUES_H

#include "dialects/te/EntryPoints.h"

namespace mlir::te {

/// Appends an entry point that takes and returns nothing.
func::FuncOp createEntry(ModuleOp module, StringRef name, Location loc);

/// Writes out default names, which would otherwise change as entry values come and go.
void pinEntryValueNames(func::FuncOp entry);

bool hasEntryValue(func::FuncOp entry, StringRef name);

BlockArgument addArgument(EntryPoint entry, Type type, const Twine &name, Role role);
void addResult(EntryPoint entry, Value value, const Twine &name, Role role);

/// Adds many entry values, and changes the signature once, when it is destroyed. The context keeps
/// every signature that there has been, so adding them one by one takes quadratic memory.
class NewEntryValues {
public:
  explicit NewEntryValues(EntryPoint entry);
  NewEntryValues(const NewEntryValues &) = delete;
  NewEntryValues &operator=(const NewEntryValues &) = delete;
  ~NewEntryValues();

  BlockArgument addArgument(Type type, DictionaryAttr attrs);
  BlockArgument addArgument(Type type, const Twine &name, Role role);
  void addResult(Value value, DictionaryAttr attrs);
  void addResult(Value value, const Twine &name, Role role, Attribute sharding = {});

private:
  /// With `te.backward` if the entry point is the backward pass of a joined step, and else without.
  DictionaryAttr mark(NamedAttrList attrs) const;

  func::FuncOp function;
  bool isJoinedBackward;
  SmallVector<DictionaryAttr> arguments, results;
};

void eraseArguments(func::FuncOp entry, function_ref<bool(BlockArgument)> shouldErase);
void eraseResults(func::FuncOp entry, function_ref<bool(unsigned)> shouldErase);
void eraseSavedResults(func::FuncOp entry);

/// Erases the arguments of @forward that it does not read and that @quantize_weights takes or
/// gives.
void eraseUnreadWeights(ModuleOp module);

void eraseDeadOps(func::FuncOp entry);

} // namespace mlir::te

#endif // TE_TRANSFORMS_ENTRYVALUES_H
