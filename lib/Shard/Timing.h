// Rough times, in microseconds, of a Hopper GPU's products and of transfers between ranks. They
// decide only what is worth overlapping.

#ifndef TE_LIB_SHARD_TIMING_H
#define TE_LIB_SHARD_TIMING_H

#include "dialects/te/Ops.h"

namespace mlir::te::shard {

/// Whether `op` is a GEMM of any kind, or attention.
bool isProduct(Operation *op);

bool isWeightGradient(Operation *op);

/// Null for attention.
StringAttr getLayer(Operation *product);

struct Timing {
  /// A product, or one of `chunks` equal runs of its rows.
  double compute(Operation *product, int64_t chunks = 1) const;

  /// By how much a product is slower while it leaves multiprocessors to a transfer.
  double getSlowdown() const;

  double transfer(Operation *collective) const;

  /// A kernel that only reads or writes a value of this type.
  static double stream(Type type);

  double gigabytesPerSecond, latency;
  int64_t spareMultiprocessors;
};

} // namespace mlir::te::shard

#endif // TE_LIB_SHARD_TIMING_H
