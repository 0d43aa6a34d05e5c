// The attributes through which a tuning reaches the passes, and its commands are told apart.

#ifndef TE_KERNEL_CHOICEATTRS_H
#define TE_KERNEL_CHOICEATTRS_H

#include "llvm/ADT/StringRef.h"

namespace mlir::te {

/// On a module: settings, as `--gemms` and `--schedule` spell them, for each part; see Parts.h.
constexpr llvm::StringLiteral kChoicesAttr = "te_kernel.choices";
/// On the kernels, library GEMMs and commands of a module that has choices: the parts that each
/// runs.
constexpr llvm::StringLiteral kPartsAttr = "te_kernel.parts";
/// On a GEMM that is left to cuBLASLt: its label, if that has a number.
constexpr llvm::StringLiteral kLabelAttr = "te_kernel.label";
/// On a GEMM that is left to cuBLASLt: the name of its algorithm.
constexpr llvm::StringLiteral kAlgorithmAttr = "te_kernel.algorithm";

} // namespace mlir::te

#endif // TE_KERNEL_CHOICEATTRS_H
