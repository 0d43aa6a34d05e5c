// What the training pipeline does about collectives: above all, casting before them, so that codes
// travel and not floats.

#ifndef TE_LIB_TRANSFORMS_QUANTIZE_TRANSFERS_H
#define TE_LIB_TRANSFORMS_QUANTIZE_TRANSFERS_H

#include "Layers.h"

namespace mlir::te {

/// The operands of quantized GEMMs that a te.all_gather gives. Each is pointed at the rank's own
/// chunk, to be cast like any other operand; its GEMM is not valid until it gets `gather` of that.
/// A gather whose chunks would cut blocks stays as it is, with a remark.
class GatheredOperands {
public:
  GatheredOperands(ModuleOp module, const Layers &layers);

  /// The group that `operand` is gathered over, or null.
  RankGroupAttr getRanks(OpOperand &operand) const { return groups.lookup(&operand); }

  /// These three return their argument for an operand that is not gathered.
  Value reduceAmax(ImplicitLocOpBuilder &builder, OpOperand &operand, Value amax) const;
  Value getOwnSeed(ImplicitLocOpBuilder &builder, OpOperand &operand, Value seed) const;
  Value gather(ImplicitLocOpBuilder &builder, OpOperand &operand, Value copy) const;

private:
  DenseMap<OpOperand *, RankGroupAttr> groups;
};

/// They mean nothing once gradients are derived, or are not wanted.
void eraseFanOuts(ModuleOp module);

/// The columnwise copy with the codes of `rowwise`, which were made with the one `scale`.
Value turnCodes(ImplicitLocOpBuilder &builder, Value rowwise, Value scale, QuantizedType type);

/// Whether `op` is the cast that turnCodes made of gathered codes, which loses nothing.
bool isTurn(Operation *op);

/// Sends as rowwise MXFP8 the rows that an all-to-all takes to grouped layers with that recipe.
void quantizeDispatches(ModuleOp module, const Layers &layers);

} // namespace mlir::te

#endif // TE_LIB_TRANSFORMS_QUANTIZE_TRANSFERS_H
