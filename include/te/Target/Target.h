// The GPU architectures that the compiler knows.

#ifndef TE_TARGET_TARGET_H
#define TE_TARGET_TARGET_H

#include "mlir/Support/LLVM.h"
#include "llvm/Support/Error.h"

namespace mlir::te {

struct Target {
  StringLiteral name;
  /// The compute capability times ten.
  int architecture;
  /// The most shared memory that one CTA can have.
  int64_t sharedBytes;
};

/// The error for an unknown name lists the known ones.
llvm::Expected<Target> findTarget(StringRef name);

/// As findTarget, for a pass: the error is a diagnostic on `op`.
FailureOr<Target> findTarget(StringRef name, Operation *op);

} // namespace mlir::te

#endif // TE_TARGET_TARGET_H
