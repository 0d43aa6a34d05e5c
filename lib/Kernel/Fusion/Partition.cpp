#include "Partition.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

using MaybePartition = std::optional<Partition>;

static Partition whole(int64_t columns, int64_t segment = 0, bool sumsSegments = false) {
  return {{{0, columns, segment, sumsSegments}}};
}

/// The columns from `begin` to `end`, counted from `begin`.
static MaybePartition cutOut(const Partition &partition, int64_t begin, int64_t end) {
  Partition part = partition;
  part.spans.clear();
  for (Partition::Span span : partition.spans) {
    int64_t first = std::max(span.begin, begin), last = std::min(span.end, end);
    if (first >= last)
      continue;
    if (span.segment && ((first - span.begin) % span.segment || (last - first) % span.segment))
      return std::nullopt;
    part.spans.push_back({first - begin, last - begin, span.segment, span.sumsSegments});
  }
  return part;
}

/// The coarsest partition that refines both.
static MaybePartition overlay(const MaybePartition &a, const MaybePartition &b) {
  if (!a || !b)
    return std::nullopt;
  Partition both{
      {}, a->rowCuts, a->groups ? a->groups : b->groups, a->refusesGroups || b->refusesGroups};
  both.rowCuts.insert(b->rowCuts.begin(), b->rowCuts.end());
  if (both.groups &&
      (both.refusesGroups || !both.rowCuts.empty() || (b->groups && b->groups != both.groups)))
    return std::nullopt;
  for (Partition::Span outer : a->spans) {
    MaybePartition inside = cutOut(*b, outer.begin, outer.end);
    if (!inside)
      return std::nullopt;
    for (Partition::Span span : inside->spans) {
      if (outer.segment &&
          (span.end % outer.segment || (span.segment && span.segment != outer.segment)))
        return std::nullopt;
      both.spans.push_back({outer.begin + span.begin, outer.begin + span.end,
                            std::max(outer.segment, span.segment),
                            outer.sumsSegments || span.sumsSegments});
    }
  }
  return both;
}

static MaybePartition overlayHalves(const Partition &partition) {
  int64_t half = partition.spans.back().end / 2;
  return overlay(cutOut(partition, 0, half), cutOut(partition, half, 2 * half));
}

static Partition joinColumns(ArrayRef<Partition> parts) {
  Partition joined;
  for (const Partition &part : parts) {
    int64_t offset = joined.spans.empty() ? 0 : joined.spans.back().end;
    for (Partition::Span span : part.spans)
      joined.spans.push_back(
          {offset + span.begin, offset + span.end, span.segment, span.sumsSegments});
    joined.rowCuts.insert(part.rowCuts.begin(), part.rowCuts.end());
    joined.groups = part.groups;
    joined.refusesGroups |= part.refusesGroups;
  }
  return joined;
}

static MaybePartition joinRows(ConcatOp concat, ArrayRef<Partition> parts) {
  MaybePartition joined = whole(getColumns(concat.getType()));
  int64_t row = 0;
  for (auto [input, part] : llvm::zip(concat.getInputs(), parts)) {
    Partition shifted{part.spans, {}};
    if (row > 0)
      shifted.rowCuts.insert(row);
    for (int64_t cut : part.rowCuts)
      shifted.rowCuts.insert(row + cut);
    joined = overlay(joined, shifted);
    row += getMaxRows(input.getType());
  }
  return joined;
}

/// Each element of a sum over rows has to come from one tile program.
static MaybePartition requireWholeSums(MaybePartition partition, Value sums) {
  if (!partition || !partition->rowCuts.empty())
    return std::nullopt;
  bool wraps = getColumns(sums.getType()) != partition->spans.back().end;
  return wraps && partition->spans.size() > 1 ? std::nullopt : partition;
}

static MaybePartition requireWholeBlocks(MaybePartition partition, int64_t rows, int64_t columns) {
  bool isWhole = llvm::all_of(partition->rowCuts, [&](int64_t cut) { return cut % rows == 0; }) &&
                 llvm::all_of(partition->spans,
                              [&](Partition::Span span) { return span.begin % columns == 0; });
  return isWhole ? partition : std::nullopt;
}

/// Whether an op that has no groups of its own works on several rows at once.
static bool spansRows(Operation *op) {
  if (auto amax = dyn_cast<AmaxOp>(op))
    return amax.getHadamard();
  return isa<ColumnSumOp, NormGradOp>(op) ||
         llvm::any_of(
             llvm::concat<Type>(op->getOperandTypes(), op->getResultTypes()), [](Type type) {
               auto codes = dyn_cast<QuantizedType>(type);
               return codes &&
                      (codes.isColumnwise() || (!codes.isPerTensor() && codes.getBlockRows() > 1));
             });
}

static MaybePartition addGroups(const MaybePartition &partition, Operation *op) {
  if (!partition)
    return std::nullopt;
  Partition own = whole(partition->spans.back().end);
  own.groups = RowGroups::of(op);
  own.refusesGroups = !own.groups && spansRows(op);
  return overlay(partition, own);
}

MaybePartition Partitioner::of(Operation *op) {
  if (auto found = known.find(op); found != known.end())
    return found->second;
  SmallVector<Partition> inputs;
  for (OpOperand &operand : llvm::make_filter_range(op->getOpOperands(), isMatrixOperand)) {
    MaybePartition input = ofOperand(operand);
    if (!input)
      return std::nullopt;
    inputs.push_back(*input);
  }
  MaybePartition partition = addGroups(derive(op, inputs), op);
  if (partition)
    known[op] = *partition;
  return partition;
}

MaybePartition Partitioner::ofOperand(OpOperand &operand) {
  int64_t columns = Matrix(operand.get().getType()).columns;
  if (!scope.isFused(operand))
    return whole(columns);
  Origin origin(operand.get());
  MaybePartition source = of(origin.source.getDefiningOp());
  return source ? cutOut(*source, origin.column, origin.column + columns) : std::nullopt;
}

MaybePartition Partitioner::derive(Operation *op, ArrayRef<Partition> inputs) {
  if (inputs.empty())
    return whole(Matrix(op->getResultTypes().front()).columns);
  // A part with groups would keep the rows of no group from the other parts too.
  if (isa<ConcatOp>(op) &&
      llvm::any_of(inputs, [](const Partition &part) { return bool(part.groups); }))
    return std::nullopt;
  if (auto concat = dyn_cast<ConcatOp>(op))
    return int64_t(concat.getAxis()) + 1 == concat.getType().getRank() ? joinColumns(inputs)
                                                                       : joinRows(concat, inputs);
  if (auto activation = dyn_cast<ActivationOp>(op); activation && isGated(activation.getKind()))
    return overlayHalves(inputs[0]);
  if (auto grad = dyn_cast<ActivationGradOp>(op); grad && isGated(grad.getKind())) {
    MaybePartition half = overlay(inputs[0], overlayHalves(inputs[1]));
    return half ? MaybePartition(joinColumns({*half, *half})) : std::nullopt;
  }

  MaybePartition partition = overlay(inputs.front(), inputs.back());
  int64_t columns = inputs.front().spans.back().end;
  if (auto rope = dyn_cast<RopeOp>(op))
    return overlay(partition, whole(columns, rope.getHeadDim()));
  if (auto norm = dyn_cast<NormOp>(op); norm && !scope.getStatistics(norm))
    return overlay(partition, whole(columns, getColumns(norm.getGamma().getType()), true));
  if (auto grad = dyn_cast<NormGradOp>(op))
    return requireWholeSums(
        overlay(partition, whole(columns, getColumns(grad.getGamma().getType()), true)),
        grad.getGammaGrad());
  if (isa<ColumnSumOp, GroupedColumnSumOp>(op))
    return requireWholeSums(partition, op->getResult(0));
  if (auto amax = dyn_cast<AmaxOp>(op); amax && amax.getHadamard())
    return requireWholeBlocks(partition, kHadamardRows, 1);
  if (auto quantize = dyn_cast<BlockQuantizeOp>(op)) {
    QuantizedType type = quantize.getCopy().getType();
    return requireWholeBlocks(partition, type.getBlockRows(), type.getBlockColumns());
  }
  return partition;
}
