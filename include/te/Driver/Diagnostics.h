#ifndef TE_DRIVER_DIAGNOSTICS_H
#define TE_DRIVER_DIAGNOSTICS_H

#include "mlir/IR/Diagnostics.h"
#include "te/Driver/Report.h"
#include "llvm/Support/Error.h"

#include <set>

namespace mlir::te {

/// While it lives, it keeps a context's first error and all its remarks instead of printing them.
class DiagnosticCollector {
public:
  explicit DiagnosticCollector(MLIRContext *context);

  /// To be called after a failure.
  llvm::Error getError() const;

  /// A remark that is there already is dropped.
  void addRemark(RemarkReport remark);
  const std::vector<RemarkReport> &getRemarks() const { return remarks; }

private:
  void collect(Diagnostic &diagnostic);

  std::string error;
  std::vector<RemarkReport> remarks;
  std::set<std::pair<std::string, std::string>> known;
  ScopedDiagnosticHandler handler;
};

} // namespace mlir::te

#endif // TE_DRIVER_DIAGNOSTICS_H
