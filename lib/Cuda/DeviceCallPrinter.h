#ifndef TE_LIB_CUDA_DEVICECALLPRINTER_H
#define TE_LIB_CUDA_DEVICECALLPRINTER_H

#include "TileProgramPrinter.h"

namespace mlir::te::cuda {

/// Appends the statement that runs CTA number `cta` of a device call, and what it needs.
void printDeviceCall(kernel::DeviceCallOp deviceCall, KernelText &text);

/// Whether a kernel consists of several device calls that differ only in their buffers.
bool repeatsOneCall(kernel::KernelOp kernel);

/// Appends the statements of such a kernel. They choose the buffers, so the call compiles once.
void printRepeatedCall(kernel::KernelOp kernel, KernelText &text);

} // namespace mlir::te::cuda

#endif // TE_LIB_CUDA_DEVICECALLPRINTER_H
