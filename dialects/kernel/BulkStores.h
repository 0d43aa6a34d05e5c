// The stores of a GEMM's epilogue that take whole rows of the product out of shared memory, with
// neither registers nor steps.

#ifndef TE_DIALECTS_KERNEL_BULKSTORES_H
#define TE_DIALECTS_KERNEL_BULKSTORES_H

#include "dialects/kernel/Ops.h"

namespace mlir::te::kernel {

/// The product that `store` writes as it is, if in rows that can be copied whole.
AccumulatorOp findCopiedAccumulator(StoreOp store);

/// A tile program that only stores `adds ? buffer + product : product` over that buffer, for a
/// uniform `adds`. The memory system can add whole rows, so the buffer need not be loaded.
struct BulkAddition {
  static std::optional<BulkAddition> find(TileProgramOp tileProgram);

  AccumulatorOp product;
  Value adds;
};

} // namespace mlir::te::kernel

#endif // TE_DIALECTS_KERNEL_BULKSTORES_H
