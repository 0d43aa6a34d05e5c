// Tokens and gradients that reach a grouped layer as rowwise MXFP8, as from an expert dispatch.

#ifndef TE_LIB_TRANSFORMS_QUANTIZE_ROWCODES_H
#define TE_LIB_TRANSFORMS_QUANTIZE_ROWCODES_H

#include "Layers.h"

namespace mlir::te {

/// Gives the arguments of those names the type of their rowwise copy, and decodes that for their
/// users. Then makes each grouped user of such codes decode the rows of its groups only.
LogicalResult acceptRowCodes(ModuleOp module, const Layers &layers, ArrayRef<std::string> names);

/// The rowwise MXFP8 that `operand` of a GEMM is decoded from, if its layer can multiply that.
Value findRowCodes(OpOperand &operand, const Layers &layers);

} // namespace mlir::te

#endif // TE_LIB_TRANSFORMS_QUANTIZE_ROWCODES_H
