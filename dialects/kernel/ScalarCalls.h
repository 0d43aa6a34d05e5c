// The functions of the device library that compute the ops of a scalar body.

#ifndef TE_DIALECTS_KERNEL_SCALARCALLS_H
#define TE_DIALECTS_KERNEL_SCALARCALLS_H

#include "dialects/kernel/Ops.h"

namespace mlir::te::kernel {

/// A function, and the values of the body that it takes.
struct ScalarCall {
  Function function;
  SmallVector<Value, 4> operands;
};

/// Nothing for a constant, a comparison and the widening of a boolean.
std::optional<ScalarCall> selectCall(Operation *op);

} // namespace mlir::te::kernel

#endif // TE_DIALECTS_KERNEL_SCALARCALLS_H
