#ifndef TE_LIB_CUDA_DEVICECALLPRINTER_H
#define TE_LIB_CUDA_DEVICECALLPRINTER_H

#include "TileProgramPrinter.h"

namespace mlir::te::cuda {

/// Appends the statement that runs CTA number `cta` of a device call, and what it needs.
void printDeviceCall(kernel::DeviceCallOp deviceCall, KernelText &text);

} // namespace mlir::te::cuda

#endif // TE_LIB_CUDA_DEVICECALLPRINTER_H
