#include "te/Support/Remarks.h"

using namespace mlir;
using namespace mlir::te;

/// In a diagnostic's metadata, the kind follows this.
constexpr StringLiteral kKindKey = "te.remark_kind";

StringRef te::stringifyRemarkKind(RemarkKind kind) {
  switch (kind) {
  case RemarkKind::DeclinedFusion:
    return "declined_fusion";
  case RemarkKind::LibraryGemm:
    return "library_gemm";
  case RemarkKind::Emulation:
    return "emulation";
  case RemarkKind::Fallback:
    return "fallback";
  case RemarkKind::Widening:
    return "widening";
  case RemarkKind::Sharding:
    return "sharding";
  case RemarkKind::DeclinedOverlap:
    return "declined_overlap";
  case RemarkKind::Tuning:
    return "tuning";
  case RemarkKind::KernelCache:
    return "kernel_cache";
  case RemarkKind::Other:
    return "other";
  }
  llvm_unreachable("unknown kind of remark");
}

InFlightDiagnostic te::emitRemark(Location location, RemarkKind kind) {
  InFlightDiagnostic remark = mlir::emitRemark(location);
  remark.getUnderlyingDiagnostic()->getMetadata().append(
      {DiagnosticArgument(kKindKey), DiagnosticArgument(unsigned(kind))});
  return remark;
}

RemarkKind te::getRemarkKind(Diagnostic &diagnostic) {
  ArrayRef<DiagnosticArgument> metadata = diagnostic.getMetadata();
  bool hasKind = metadata.size() >= 2 &&
                 metadata[0].getKind() == DiagnosticArgument::DiagnosticArgumentKind::String &&
                 metadata[0].getAsString() == kKindKey;
  return hasKind ? RemarkKind(metadata[1].getAsUnsigned()) : RemarkKind::Other;
}
