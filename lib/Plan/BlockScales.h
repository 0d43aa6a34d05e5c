// Block-scaled values, as cuBLASLt and the kernels can read them.

#ifndef TE_LIB_PLAN_BLOCKSCALES_H
#define TE_LIB_PLAN_BLOCKSCALES_H

#include "dialects/te/Ops.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "runtime/format/Format.h"
#include "te/Target/Target.h"

namespace mlir::te {

::te::format::ScaleMode getScaleMode(QuantizedType type);

/// Why cuBLASLt cannot multiply the codes themselves even with swizzled scales, or nothing.
std::string findEmulationReason(ScaledGemmOp gemm, const Target &target);

/// Whether cuBLASLt can read `length` stored rows of `codes`, from row `offset` on, where they lie.
/// The right operand of a GEMM is read on to a multiple of 16 rows.
bool canReadInPlace(Value codes, int64_t offset, int64_t length, bool isRightOperand);

/// Whether a GEMM would need the scales of `type` in the other layout.
bool needsSwizzle(QuantizedType type);

/// Blackwell has no GEMM for FP32 block scales, but MXFP8 holds the same values if those are powers
/// of two. Gives `gemm` such operands where that lets it run.
void recodeAsMxfp8(ScaledGemmOp gemm, const Target &target);

/// Swizzles the scales that GEMMs read: in the cast that writes them, unless the caller sees them.
void swizzleGemmOperands(func::FuncOp entry);

/// Kernels read block-scaled values whole, so this moves each slice behind the op that reads it.
void sinkBlockSlices(func::FuncOp entry);

} // namespace mlir::te

#endif // TE_LIB_PLAN_BLOCKSCALES_H
