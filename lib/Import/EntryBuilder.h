// Builds an entry point whose arguments are added as the ops come to need them.

#ifndef TE_LIB_IMPORT_ENTRYBUILDER_H
#define TE_LIB_IMPORT_ENTRYBUILDER_H

#include "dialects/te/Scalar.h"
#include "dialects/te/Signature.h"

namespace mlir::te {

class EntryBuilder : public ImplicitLocOpBuilder {
public:
  /// Appends a function to `module`.
  EntryBuilder(ModuleOp module, StringRef name);

  /// The place of a tensor or of a module of the checkpoint.
  Location locate(const Twine &name) { return NameLoc::get(getStringAttr(name), entry.getLoc()); }

  Value addArgument(const Twine &name, Role role, Type type);
  /// In BF16.
  Value addParameter(const Twine &name, ArrayRef<int64_t> shape);
  void addResult(const Twine &name, Role role, Value value);

  /// Calls `build`, and puts the primitives that it makes under `label` in reports and errors.
  template <class Build>
  auto labelled(StringRef label, Build build) {
    Operation *before = entry.front().empty() ? nullptr : &entry.front().back();
    setLoc(locate(label));
    auto built = build();
    setLabels(before, label);
    return built;
  }

  /// Returns the results, and gives the function its signature.
  func::FuncOp finish();

private:
  void setLabels(Operation *before, StringRef label);

  func::FuncOp entry;
  SmallVector<Value> results;
  SmallVector<DictionaryAttr> argumentAttrs, resultAttrs;
};

/// The rows of `value`, with other columns.
Type withColumns(Value value, int64_t columns, Type element);

/// `value` with a last dimension of 1, which makes it an operand for each row of a te.map.
Value asPerRow(EntryBuilder &builder, Value value);

/// The sum of one or more FP32 tensors of one type.
Value addAll(EntryBuilder &builder, ArrayRef<Value> terms);

} // namespace mlir::te

#endif // TE_LIB_IMPORT_ENTRYBUILDER_H
