// How a tensor lies in device memory.

#ifndef TE_RUNNER_DEVICELAYOUT_H
#define TE_RUNNER_DEVICELAYOUT_H

#include "te/Runner/Backend.h"

namespace mlir::te::runner {

/// A NaN in every floating-point format. Memory that nothing has written yet is filled with it.
constexpr std::byte kPoison{0xFF};

/// The bytes of a tensor that a program may touch at these sizes, padding included.
int64_t getStoredBytes(const ProgramTensor &tensor, const LiveSizes &sizes);

/// From a tensor to its getStoredBytes bytes, laid out as getStorage describes, and back.
interpreter::Bytes store(const ProgramTensor &tensor, const LiveSizes &sizes, const Tensor &value);
Tensor load(const ProgramTensor &tensor, const LiveSizes &sizes, ArrayRef<std::byte> stored);

} // namespace mlir::te::runner

#endif // TE_RUNNER_DEVICELAYOUT_H
