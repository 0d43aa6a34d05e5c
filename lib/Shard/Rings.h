// A collective and the GEMM next to it, as a GEMM and an exchange for each chunk.

#ifndef TE_LIB_SHARD_RINGS_H
#define TE_LIB_SHARD_RINGS_H

#include "dialects/te/Ops.h"

namespace mlir::te::shard {

/// The GEMM that could form a ring with `collective`, or else why there is none.
struct RingPartner {
  Operation *gemm = nullptr;
  std::string obstacle;
};

RingPartner findRingPartner(Operation *collective);

/// Replaces both ops. The exchanges are plain, and stand as early as they can.
void formRing(Operation *collective, Operation *gemm);

} // namespace mlir::te::shard

#endif // TE_LIB_SHARD_RINGS_H
