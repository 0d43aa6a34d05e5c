// How te-run speaks to its user.

#ifndef TE_LIB_RUNNER_ERRORS_H
#define TE_LIB_RUNNER_ERRORS_H

#include "llvm/Support/Error.h"
#include "llvm/Support/FormatVariadic.h"

namespace mlir::te::runner {

template <class... Arguments>
llvm::Error fail(const char *format, Arguments &&...arguments) {
  return llvm::createStringError(
      llvm::formatv(format, std::forward<Arguments>(arguments)...).str());
}

inline void note(const llvm::Twine &message) { llvm::errs() << "note: " << message << '\n'; }

} // namespace mlir::te::runner

#endif // TE_LIB_RUNNER_ERRORS_H
