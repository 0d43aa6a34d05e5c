// What every reader of the user's IR and JSON does first.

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

} // namespace mlir::te

#endif // TE_SUPPORT_TEXT_H
