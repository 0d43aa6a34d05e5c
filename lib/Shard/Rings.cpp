#include "Rings.h"

#include "dialects/te/Ranks.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::shard;

/// Whether each chunk of the result of `op` comes from that chunk of its left operand alone.
static bool multipliesRows(Operation *op) {
  auto gemm = dyn_cast_if_present<GemmOpInterface>(op);
  if (!gemm || gemm.getGroups() || gemm.getLhsDirection() != Direction::Rowwise)
    return false;
  Shape rows = getRowShape(gemm.getLhs().getType());
  return !rows.empty() && rows == getRowShape(op->getResult(0).getType());
}

static RingPartner findReader(AllGatherOp gather) {
  Operation *first = nullptr;
  for (Operation *user : gather->getUsers())
    if (multipliesRows(user) && user->getOperand(0) == gather &&
        (!first || user->isBeforeInBlock(first)))
      first = user;
  return {first, first ? "" : "no GEMM multiplies the rows that it gathers"};
}

static RingPartner findWriter(ReduceScatterOp scatter) {
  Operation *gemm = scatter.getInput().getDefiningOp();
  if (!multipliesRows(gemm) || !gemm->hasOneUse())
    return {nullptr, "it does not take the result of a GEMM that nothing else reads"};
  auto codes = dyn_cast<QuantizedType>(gemm->getOperand(0).getType());
  int64_t rows = getMaxRows(scatter.getType());
  if (codes && !codes.isPerTensor() && (rows % codes.getBlockRows() != 0 || codes.getSwizzled()))
    return {nullptr, "a chunk of " + std::to_string(rows) + " rows would cut its GEMM's scales"};
  return {gemm};
}

RingPartner shard::findRingPartner(Operation *collective) {
  if (auto gather = dyn_cast<AllGatherOp>(collective))
    return findReader(gather);
  if (auto scatter = dyn_cast<ReduceScatterOp>(collective))
    return findWriter(scatter);
  return {nullptr, "only an all-gather or a reduce-scatter is cut into a ring"};
}

static Value exchange(OpBuilder &builder, Operation *collective, Value chunk, int64_t shift) {
  return RingExchangeOp::create(builder, collective->getLoc(), chunk.getType(), chunk, shift,
                                getRanks(collective))
      .getResult(0);
}

static Value multiplyChunk(OpBuilder &builder, Operation *gemm, Value chunk, int64_t ranks) {
  Operation *part = builder.clone(*gemm);
  part->setOperand(0, chunk);
  part->getResult(0).setType(getChunkType(gemm->getResult(0).getType(), ranks));
  return part->getResult(0);
}

/// A rank multiplies its own chunk while the next arrives.
static void formGatherRing(AllGatherOp gather, Operation *gemm) {
  RankGroupAttr ranks = gather.getRanks();
  OpBuilder builder(gather);
  SmallVector<Value> chunks = {gather.getInput()}, products;
  for (int64_t shift : llvm::seq<int64_t>(1, ranks.getSize()))
    chunks.push_back(exchange(builder, gather, gather.getInput(), shift));

  OpBuilder atGemm(gemm);
  for (Value chunk : chunks)
    products.push_back(multiplyChunk(atGemm, gemm, chunk, ranks.getSize()));
  gemm->replaceAllUsesWith(
      AssembleOp::create(atGemm, gemm->getLoc(), gemm->getResult(0).getType(), products, ranks));
  gemm->erase();
  if (!gather->use_empty())
    gather->replaceAllUsesWith(
        AssembleOp::create(builder, gather.getLoc(), gather.getType(), chunks, ranks));
  gather.erase();
}

/// A rank multiplies its own chunk last, while its term for the last other rank leaves. Terms go
/// straight to their rank, so that they are rounded once and summed in FP32.
static void formScatterRing(ReduceScatterOp scatter, Operation *gemm) {
  RankGroupAttr ranks = scatter.getRanks();
  int64_t size = ranks.getSize();
  OpBuilder builder(gemm);
  Value lhs = gemm->getOperand(0);
  SmallVector<Value> terms;
  for (int64_t step : llvm::seq_inclusive<int64_t>(1, size)) {
    Value chunk = ChunkOp::create(builder, gemm->getLoc(), getChunkType(lhs.getType(), size), lhs,
                                  ranks, step % size);
    Value term = multiplyChunk(builder, gemm, chunk, size);
    terms.push_back(step == size ? term : exchange(builder, scatter, term, size - step));
  }

  builder.setInsertionPoint(scatter);
  Type wide = withElementType(scatter.getType(), builder.getF32Type());
  Value sum = terms.front();
  for (Value term : llvm::drop_begin(terms))
    sum = AddOp::create(builder, scatter.getLoc(), term == terms.back() ? scatter.getType() : wide,
                        sum, term);
  scatter.replaceAllUsesWith(sum);
  scatter.erase();
  gemm->erase();
}

void shard::formRing(Operation *collective, Operation *gemm) {
  if (auto gather = dyn_cast<AllGatherOp>(collective))
    return formGatherRing(gather, gemm);
  formScatterRing(cast<ReduceScatterOp>(collective), gemm);
}
