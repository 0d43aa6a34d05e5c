// The user's text, on its way in and out.

#ifndef TE_SUPPORT_TEXT_H
#define TE_SUPPORT_TEXT_H

#include "mlir/Support/LLVM.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/JSON.h"

namespace mlir::te {

/// Some editors start a file with one.
StringRef dropByteOrderMark(StringRef text);

/// Allows a byte order mark, and holds the text to the limits on size and nesting. An error reads
/// on from the name of the file: "is not JSON: ...".
llvm::Expected<llvm::json::Value> parseJson(StringRef text);

/// Holds the text of IR to those limits, with its aliases written out. An error reads as above.
llvm::Error checkIrText(StringRef text);

/// Whether `text` is UTF-8 without control characters.
bool isPrintable(StringRef text);

/// Escapes what is not, as in `\0A`, so that the text stays on its line.
std::string makePrintable(StringRef text);

/// Bytes that are not UTF-8 become replacement characters.
llvm::json::Value toJsonString(StringRef text);

} // namespace mlir::te

#endif // TE_SUPPORT_TEXT_H
