#ifndef TE_LIB_DRIVER_DESCRIBEPLAN_H
#define TE_LIB_DRIVER_DESCRIBEPLAN_H

#include "mlir/IR/BuiltinOps.h"
#include "te/Driver/KernelCompiler.h"
#include "te/Driver/Report.h"
#include "llvm/ADT/StringMap.h"

namespace mlir::te {

/// The launches and totals of a plan whose memory is placed. `binaries` has each kernel by name.
Report describePlan(ModuleOp plan, const llvm::StringMap<KernelBinary> &binaries);

} // namespace mlir::te

#endif // TE_LIB_DRIVER_DESCRIBEPLAN_H
