// Prints scheduled kernels as CUDA C++ that calls the device library.

#ifndef TE_CUDA_EMITTER_H
#define TE_CUDA_EMITTER_H

#include "dialects/kernel/Ops.h"

namespace mlir::te {

/// A translation unit that defines `kernel` as an extern "C" function of the same name. Its
/// parameters are the kernel's arguments, then each of the program's dimensions as an int64_t,
/// then for a te_kernel.mainloop the tensor maps of its two operands.
/// It must be compiled as C++17 or later and without contracting products and sums (--fmad=false).
FailureOr<std::string> emitKernel(kernel::KernelOp kernel, const ProgramDims &dims);

struct DeviceHeader {
  /// As generated code includes it, such as "tile/tile.cuh".
  StringRef name;
  /// Ends in a NUL that its length does not count.
  StringRef text;
};

/// The device library, as it was when the compiler was built.
ArrayRef<DeviceHeader> getDeviceHeaders();

} // namespace mlir::te

#endif // TE_CUDA_EMITTER_H
