// Edits to the signature of an entry point.

#ifndef TE_LIB_TRANSFORMS_PORTS_H
#define TE_LIB_TRANSFORMS_PORTS_H

#include "dialects/te/Signature.h"

namespace mlir::te {

/// Appends an entry point that takes and returns nothing.
func::FuncOp createEntry(ModuleOp module, StringRef name, Location loc);

/// Writes out default names, which would otherwise change as ports come and go.
void pinPortNames(func::FuncOp entry);

bool hasPort(func::FuncOp entry, StringRef name);

BlockArgument addArgument(func::FuncOp entry, Type type, DictionaryAttr attrs);
BlockArgument addArgument(func::FuncOp entry, Type type, const Twine &name, Role role);
void addResult(func::FuncOp entry, Value value, const Twine &name, Role role);

void eraseArguments(func::FuncOp entry, function_ref<bool(BlockArgument)> shouldErase);
void eraseSavedResults(func::FuncOp entry);

void eraseDeadOps(func::FuncOp entry);

} // namespace mlir::te

#endif // TE_LIB_TRANSFORMS_PORTS_H
