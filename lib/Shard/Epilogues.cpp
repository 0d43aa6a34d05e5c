#include "Epilogues.h"

#include "dialects/te/Ranks.h"
#include "dialects/te/Scalar.h"
#include "llvm/ADT/SmallVectorExtras.h"

using namespace mlir;
using namespace mlir::te;

/// Whether `op` will be part of a tile program.
static bool isFusible(Operation *op) {
  return isa_and_present<DimensionMappingOpInterface, CompositeOpInterface>(op);
}

static Mapping getMapping(OpOperand &operand) {
  if (auto mapped = dyn_cast<DimensionMappingOpInterface>(operand.getOwner()))
    return mapped.getOperandMapping(operand);
  return isa<ActivationGradOp>(operand.getOwner()) ? Mapping::Full : Mapping::Opaque;
}

static bool isElementwise(Operation *op) {
  auto mapped = dyn_cast<DimensionMappingOpInterface>(op);
  return !isa<ConcatOp>(op) && llvm::all_of(op->getResults(), [&](OpResult result) {
    return isFloatTensor(result.getType()) &&
           (!mapped || mapped.getResultMapping(result) == Mapping::Full);
  });
}

/// Whether a cast waits for `amax`. Any other amax shares a kernel with its cast, which chunks
/// cannot take along: they would have to agree on a cold slot's scale, and columnwise codes would
/// need a copy.
static bool precedesItsCast(AmaxOp amax) {
  return !amax.getHadamard() && getShape(amax.getType()).empty() &&
         llvm::none_of(amax->getUsers(), llvm::IsaPred<ReadScaleOp, RecordAmaxOp>);
}

namespace {
class EpilogueCutter {
public:
  explicit EpilogueCutter(AssembleOp joined) : ranks(joined.getRanks()) {
    chunks[joined] = llvm::to_vector(joined.getInputs());
  }

  void visit(Operation *op) {
    auto amax = dyn_cast<AmaxOp>(op);
    if (llvm::none_of(op->getOperands(), [&](Value operand) { return chunks.contains(operand); }) ||
        !(amax ? precedesItsCast(amax) : isElementwise(op)) ||
        !llvm::all_of(op->getOpOperands(), [&](OpOperand &operand) { return canCut(operand); }))
      return;
    ImplicitLocOpBuilder builder(op->getLoc(), op);
    auto parts = llvm::map_to_vector(llvm::seq(ranks.getSize()), [&](int64_t shift) {
      return cloneForChunk(builder, op, shift);
    });
    for (OpResult result : op->getResults()) {
      auto own = llvm::map_to_vector(parts, [&](Operation *part) -> Value {
        return part->getResult(result.getResultNumber());
      });
      Value whole = amax ? findLargest(builder, own) : join(builder, result, own);
      if (whole != result)
        result.replaceAllUsesWith(whole);
      if (!amax)
        chunks[whole] = own;
    }
  }

private:
  /// A chunk of a slice would be a copy, and so would one of what a kernel could compute itself.
  bool canCut(OpOperand &operand) const {
    Value value = operand.get();
    Operation *producer = value.getDefiningOp();
    if (Mapping kind = getMapping(operand); kind != Mapping::Full)
      return (kind == Mapping::PerColumn || kind == Mapping::Scalar) && !chunks.contains(value);
    return chunks.contains(value) || (isFloatTensor(value.getType()) && !isFusible(producer) &&
                                      !isa_and_present<SliceOp>(producer));
  }

  Operation *cloneForChunk(ImplicitLocOpBuilder &builder, Operation *op, int64_t shift) const {
    auto operands = llvm::map_to_vector(op->getOpOperands(), [&](OpOperand &operand) -> Value {
      Value whole = operand.get();
      if (getMapping(operand) != Mapping::Full)
        return whole;
      if (chunks.contains(whole))
        return chunks.at(whole)[shift];
      return ChunkOp::create(builder, getChunkType(whole.getType(), ranks.getSize()), whole, ranks,
                             shift);
    });
    Operation *part = builder.clone(*op);
    part->setOperands(operands);
    if (!isa<AmaxOp>(op))
      for (Value result : part->getResults())
        result.setType(getChunkType(result.getType(), ranks.getSize()));
    return part;
  }

  /// A value that only fused ops read need never be stored, so they keep the op that computes it.
  Value join(ImplicitLocOpBuilder &builder, Value whole, ArrayRef<Value> own) const {
    return llvm::all_of(whole.getUsers(), isFusible)
               ? whole
               : AssembleOp::create(builder, whole.getType(), own, ranks);
  }

  static Value findLargest(ImplicitLocOpBuilder &builder, ArrayRef<Value> amaxes) {
    return createMap(builder, amaxes.front().getType(), amaxes, [](ArrayRef<Scalar> each) {
      auto larger = [](Scalar a, Scalar b) { return apply(ScalarKind::Maximum, {a, b}); };
      return Scalars{llvm::accumulate(each.drop_front(), each.front(), larger)};
    })[0];
  }

  RankGroupAttr ranks;
  DenseMap<Value, SmallVector<Value>> chunks;
};
} // namespace

void shard::cutEpilogues(AssembleOp joined) {
  EpilogueCutter cutter(joined);
  for (Operation *op = joined->getNextNode(); !op->hasTrait<OpTrait::IsTerminator>();
       op = op->getNextNode())
    cutter.visit(op);
}
