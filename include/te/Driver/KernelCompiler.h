// Turns the CUDA C++ of generated kernels into the binaries that an artifact holds.

#ifndef TE_DRIVER_KERNELCOMPILER_H
#define TE_DRIVER_KERNELCOMPILER_H

#include "mlir/Support/LLVM.h"
#include "llvm/ADT/ArrayRef.h"
#include "llvm/Support/Error.h"

#include <memory>
#include <string>
#include <vector>

namespace mlir::te {

struct KernelSource {
  /// The extern "C" function that `text` defines.
  std::string name;
  /// It includes headers of getDeviceHeaders().
  std::string text;
};

struct KernelBinary {
  /// Becomes the kernel's `cubin`. It is not empty.
  std::string image;
  int64_t registers = 0;
  /// Bytes of spill stores in each thread.
  int64_t spillBytes = 0;
  /// Whether ptxas waits for each wgmma before it starts the next.
  bool isSerialized = false;
  /// For the report, if not empty.
  std::string remark;
};

class KernelCompiler {
public:
  virtual ~KernelCompiler() = default;

  /// Gives one binary for each source. It is called once, with all the kernels of a program.
  virtual llvm::Expected<std::vector<KernelBinary>> compile(ArrayRef<KernelSource> sources,
                                                            StringRef target) = 0;
};

/// Compiles in parallel through the disk cache. NVRTC is opened when first needed.
std::unique_ptr<KernelCompiler> createNvrtcCompiler();

} // namespace mlir::te

#endif // TE_DRIVER_KERNELCOMPILER_H
