#include "te/Driver/Diagnostics.h"

#include "te/Support/Text.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::te;

static std::string describe(Location location) {
  if (auto place = location->findInstanceOf<FileLineColLoc>()) {
    StringRef file = place.getFilename();
    if (place.getLine() == 0)
      return file.str();
    return llvm::formatv("{0}:{1}:{2}", file, place.getLine(), place.getColumn());
  }
  auto named = location->findInstanceOf<NameLoc>();
  return named ? named.getName().str() : "";
}

static std::string withLocation(Location location, const Twine &message) {
  std::string place = describe(location);
  return makePrintable((place.empty() ? message : place + ": " + message).str());
}

DiagnosticCollector::DiagnosticCollector(MLIRContext *context)
    : handler(context, [this](Diagnostic &diagnostic) { collect(diagnostic); }) {}

void DiagnosticCollector::collect(Diagnostic &diagnostic) {
  if (diagnostic.getSeverity() != DiagnosticSeverity::Error)
    return addRemark(
        {getRemarkKind(diagnostic), describe(diagnostic.getLocation()), diagnostic.str()});
  if (!error.empty())
    return;
  error = withLocation(diagnostic.getLocation(), diagnostic.str());
  for (Diagnostic &note : diagnostic.getNotes())
    error += "\n" + withLocation(note.getLocation(), "note: " + note.str());
}

void DiagnosticCollector::addRemark(RemarkReport remark) {
  if (known.emplace(remark.location, remark.message).second)
    remarks.push_back(std::move(remark));
}

llvm::Error DiagnosticCollector::getError() const {
  return llvm::createStringError(error.empty() ? "the compiler failed without saying why" : error);
}
