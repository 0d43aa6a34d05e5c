// Remarks say their kind, so that no program has to read their words.

#ifndef TE_SUPPORT_REMARKS_H
#define TE_SUPPORT_REMARKS_H

#include "mlir/IR/Diagnostics.h"

namespace mlir::te {

/// docs/compiling.md says what each stands for.
enum class RemarkKind : uint8_t {
  DeclinedFusion,
  LibraryGemm,
  Emulation,
  Fallback,
  Widening,
  Sharding,
  DeclinedOverlap,
  Tuning,
  KernelCache,
  Other,
};

/// As the report spells it.
StringRef stringifyRemarkKind(RemarkKind kind);

InFlightDiagnostic emitRemark(Location location, RemarkKind kind);

/// `Other` for a diagnostic that was given no kind.
RemarkKind getRemarkKind(Diagnostic &diagnostic);

} // namespace mlir::te

#endif // TE_SUPPORT_REMARKS_H
