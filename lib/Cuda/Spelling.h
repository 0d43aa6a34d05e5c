// How types, numbers and sizes are written in generated code.

#ifndef TE_LIB_CUDA_SPELLING_H
#define TE_LIB_CUDA_SPELLING_H

#include "dialects/kernel/Ops.h"

namespace mlir::te::cuda {

/// Empty for a type that the device library lacks.
StringRef spellType(Type elementType);

/// An expression with exactly this value.
std::string spellFloat(float value);

/// An expression of type te::i64 over the kernel's dimension parameters.
std::string spellSize(AffineExpr size);

/// A te::TableGroups, or without a table a te::EqualGroups, over `rows` rows in all.
std::string spellGroups(int64_t groups, Value table, AffineExpr rows);

/// A template argument for a parameter of te_kernel.device_call.
std::string spellParameter(Attribute parameter);

/// The name of a kernel's argument.
std::string spellArgument(Value argument);

/// By one level.
std::string indent(StringRef lines);

} // namespace mlir::te::cuda

#endif // TE_LIB_CUDA_SPELLING_H
