// The discardable attributes in which passes leave notes for later ones.

#ifndef TE_DIALECTS_KERNEL_ANNOTATIONS_H
#define TE_DIALECTS_KERNEL_ANNOTATIONS_H

#include "llvm/ADT/StringRef.h"

namespace mlir::te {

/// On a module: settings, as `--gemms` and `--schedule` spell them, for each tuning key.
constexpr llvm::StringLiteral kTuningConfigAttr = "te_kernel.tuning_config";
/// On the kernels, library GEMMs and commands of a module that has a tuning config: the keys of
/// what each runs.
constexpr llvm::StringLiteral kTuningKeysAttr = "te_kernel.tuning_keys";
/// On a GEMM that is left to cuBLASLt: its label, if that has a number.
constexpr llvm::StringLiteral kGemmLabelAttr = "te_kernel.label";
/// On a GEMM that is left to cuBLASLt: the name of its algorithm.
constexpr llvm::StringLiteral kAlgorithmAttr = "te_kernel.algorithm";
/// On a grouped GEMM: why te-generate-gemms left it.
constexpr llvm::StringLiteral kNotGeneratedAttr = "te_kernel.not_generated";
/// On a te.assemble: kernels write its inputs where they lie in the whole, with the whole's
/// pitches.
constexpr llvm::StringLiteral kWrittenInPlaceAttr = "te_kernel.written_in_place";
/// On a tile program: it runs only if one of the slots that its kernel rehearses is cold.
constexpr llvm::StringLiteral kIfColdAttr = "te_kernel.if_cold";
/// On an attention op that is to be generated: the settings of its kernels.
constexpr llvm::StringLiteral kGeneratedAttentionAttr = "te_kernel.generated";
/// On any other: why the way that the program uses it rules cuDNN out.
constexpr llvm::StringLiteral kNotCudnnAttr = "te_kernel.not_cudnn";
/// On any other attention op: the kernels that compute it without cuDNN.
constexpr llvm::StringLiteral kGenericKernelsAttr = "te_kernel.generic";

} // namespace mlir::te

#endif // TE_DIALECTS_KERNEL_ANNOTATIONS_H
