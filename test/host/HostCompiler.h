// Compiles generated kernels for the simulator, under AddressSanitizer.

#ifndef TE_TEST_HOST_HOSTCOMPILER_H
#define TE_TEST_HOST_HOSTCOMPILER_H

#include "te/Driver/KernelCompiler.h"

namespace te::host {

/// Builds all the kernels of a program into one shared library, which is kept in the build tree for
/// the next run. Each kernel's image is that library's path, and its symbol there is a Kernel named
/// describe_NAME.
class HostCompiler final : public mlir::te::KernelCompiler {
public:
  llvm::Expected<std::vector<mlir::te::KernelBinary>>
  compile(llvm::ArrayRef<mlir::te::KernelSource> sources, llvm::StringRef target) override;
};

} // namespace te::host

#endif // TE_TEST_HOST_HOSTCOMPILER_H
