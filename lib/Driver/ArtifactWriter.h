#ifndef TE_LIB_DRIVER_ARTIFACTWRITER_H
#define TE_LIB_DRIVER_ARTIFACTWRITER_H

#include "mlir/IR/BuiltinOps.h"
#include "te/Driver/KernelCompiler.h"
#include "te/Driver/Options.h"
#include "llvm/ADT/StringMap.h"

namespace mlir::te {

/// The bytes of the .tem file for a plan whose memory is placed. `binaries` has each kernel by
/// name. What the runtime would refuse to load is an error here.
FailureOr<std::string> writeArtifact(ModuleOp plan, const llvm::StringMap<KernelBinary> &binaries,
                                     const CompileOptions &options, StringRef ir);

} // namespace mlir::te

#endif // TE_LIB_DRIVER_ARTIFACTWRITER_H
