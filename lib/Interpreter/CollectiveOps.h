// The ops whose meaning depends on the rank.

#ifndef TE_LIB_INTERPRETER_COLLECTIVEOPS_H
#define TE_LIB_INTERPRETER_COLLECTIVEOPS_H

#include "Frame.h"
#include "te/Interpreter/Ranks.h"

namespace mlir::te::interpreter {

/// A value as one rank holds it.
struct Held {
  Tensor tensor;
  Scales scales;
};

/// What an op knows of its group.
struct Peers {
  int64_t rank = 0;
  /// For each operand of a collective, what each rank holds.
  std::vector<std::vector<Held>> operands;
};

/// `frames` are those of all ranks of `grid`.
Peers findLocalPeers(Operation &op, ArrayRef<Frame> frames, const RankGrid &grid,
                     int64_t worldRank);
llvm::Expected<Peers> findRemotePeers(Operation &op, const Frame &frame,
                                      Communicator &communicator);

llvm::Error evaluate(AllGatherOp op, Frame &frame, const Peers &peers);
llvm::Error evaluate(AllReduceOp op, Frame &frame, const Peers &peers);
llvm::Error evaluate(AllToAllOp op, Frame &frame, const Peers &peers);
llvm::Error evaluate(AllToAllVOp op, Frame &frame, const Peers &peers);
llvm::Error evaluate(AssembleOp op, Frame &frame, const Peers &peers);
llvm::Error evaluate(ChunkOp op, Frame &frame, const Peers &peers);
llvm::Error evaluate(ReduceScatterOp op, Frame &frame, const Peers &peers);
llvm::Error evaluate(RingExchangeOp op, Frame &frame, const Peers &peers);

} // namespace mlir::te::interpreter

#endif // TE_LIB_INTERPRETER_COLLECTIVEOPS_H
