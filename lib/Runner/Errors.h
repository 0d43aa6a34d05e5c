// How te-run speaks to its user.

#ifndef TE_LIB_RUNNER_ERRORS_H
#define TE_LIB_RUNNER_ERRORS_H

#include "te/Support/Text.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/FormatVariadic.h"

namespace mlir::te::runner {

/// The message is one line, whatever names it quotes.
template <class... Arguments>
llvm::Error fail(const char *format, Arguments &&...arguments) {
  return llvm::createStringError(
      makePrintable(llvm::formatv(format, std::forward<Arguments>(arguments)...).str()));
}

inline void note(const llvm::Twine &message) {
  llvm::errs() << "note: " << makePrintable(message.str()) << '\n';
}

} // namespace mlir::te::runner

#endif // TE_LIB_RUNNER_ERRORS_H
