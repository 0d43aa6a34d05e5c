#include "OpMapping.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::shard;

static ValueMapping describe(Mapping kind, ArrayRef<Dim> shape, ArrayRef<Dim> domain) {
  if (shape.empty() || domain.empty())
    return {kind};
  int64_t columns = shape.back().bound, whole = domain.back().bound;
  if (kind == Mapping::Full || (kind == Mapping::PerColumn && columns == whole))
    return {kind, columns};
  if (kind == Mapping::PerColumn)
    return {kind, 0, columns};
  if (kind == Mapping::PerRow && shape.size() == domain.size() && columns > 1)
    return {kind, columns, whole / columns};
  return {kind};
}

std::optional<OpMapping> OpMapping::of(Operation *op) {
  auto mapped = dyn_cast<DimensionMappingOpInterface>(op);
  if (!mapped || isa<ConcatOp>(op) ||
      !llvm::all_of(llvm::concat<Type>(op->getOperandTypes(), op->getResultTypes()),
                    llvm::IsaPred<RankedTensorType>))
    return std::nullopt;

  OpMapping mapping{getShape(mapped.getDomain())};
  auto add = [&](SmallVector<ValueMapping> &values, Mapping kind, Value value) {
    values.push_back(describe(kind, getShape(value.getType()), mapping.domain));
    // Values for each row may be held whole, and only floats can be put in another order.
    mapping.needsOrder |=
        kind == Mapping::PerRow || (kind == Mapping::Full && !isFloatTensor(value.getType()));
  };
  for (OpOperand &operand : op->getOpOperands()) {
    Mapping kind = mapped.getOperandMapping(operand);
    if (kind == Mapping::Opaque && !getElementType(operand.get().getType()).isInteger(64))
      return std::nullopt;
    add(mapping.operands, kind, operand.get());
  }
  // A reduction can span ranks, so it needs no columns together but those that its result does.
  bool isReduction = isa<ReduceOp>(op);
  for (OpResult result : op->getResults()) {
    Mapping kind = mapped.getResultMapping(result);
    if (!isReduction && kind != Mapping::Full && !mapping.domain.empty())
      return std::nullopt;
    add(mapping.results, kind, result);
  }
  if (!isReduction)
    mapping.segment = std::max<int64_t>(mapped.getSegmentColumns(), 1);
  return mapping;
}
