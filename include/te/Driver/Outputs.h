// The files that te-compile makes of a compilation.

#ifndef TE_DRIVER_OUTPUTS_H
#define TE_DRIVER_OUTPUTS_H

#include "te/Driver/Compiler.h"

namespace mlir::te {

struct Outputs {
  std::string artifact;
  std::optional<std::string> report, trace;
  /// This one is read, for the timeline.
  std::optional<std::string> kernelTimes;

  /// Finds what is wrong with them before any is written. None may be among `inputs`.
  llvm::Error check(ArrayRef<StringRef> inputs) const;

  /// Also gives the report its kernel times.
  llvm::Error write(Compilation &compilation) const;
};

} // namespace mlir::te

#endif // TE_DRIVER_OUTPUTS_H
