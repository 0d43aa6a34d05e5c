// One launch for the copies that rearrange chunks before or after a transfer.

#ifndef TE_LIB_PLAN_COPYKERNEL_H
#define TE_LIB_PLAN_COPYKERNEL_H

#include "dialects/plan/Ops.h"

namespace mlir::te {

/// `chunks` by `lines` runs of `length` bytes.
struct LineCopy {
  /// A buffer or piece, with the bytes from one chunk and from one line to the next.
  struct Side {
    Value memory;
    int64_t step = 0, pitch = 0;
  };

  Side from, to;
  int64_t chunks = 1, lines = 1, length;
};

/// Adds a kernel to the module, and its launch where `builder` stands.
plan::LaunchOp createCopyLaunch(OpBuilder &builder, SymbolTable &symbols, Location location,
                                StringAttr label, ArrayRef<LineCopy> copies,
                                const ProgramDims &dims);

} // namespace mlir::te

#endif // TE_LIB_PLAN_COPYKERNEL_H
