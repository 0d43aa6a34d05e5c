#include "Partition.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

using MaybePartition = std::optional<Partition>;

static Partition whole(int64_t columns, int64_t segment = 0, bool reducesRows = false) {
  return {{{0, columns, segment, reducesRows}}};
}

/// Adds what `other` says of all its rectangles alike.
static void absorb(Partition &partition, const Partition &other) {
  partition.refusesGroups |= other.refusesGroups;
  partition.isPointwise &= other.isPointwise;
  partition.canRunInChunks &= other.canRunInChunks;
  partition.held.add(other.held);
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
    part.spans.push_back({first - begin, last - begin, span.segment, span.reducesRows});
  }
  return part;
}

/// The coarsest partition that refines both, at the stretch of the first.
static MaybePartition overlay(const MaybePartition &a, const MaybePartition &b) {
  if (!a || !b)
    return std::nullopt;
  Partition both = *a;
  both.spans.clear();
  both.groups = a->groups ? a->groups : b->groups;
  absorb(both, *b);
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
                            outer.reducesRows || span.reducesRows});
    }
  }
  return both;
}

static Partition joinColumns(ArrayRef<Partition> parts) {
  Partition joined;
  for (const Partition &part : parts) {
    int64_t offset = joined.spans.empty() ? 0 : joined.spans.back().end;
    for (Partition::Span span : part.spans)
      joined.spans.push_back(
          {offset + span.begin, offset + span.end, span.segment, span.reducesRows});
    joined.rowCuts.insert(part.rowCuts.begin(), part.rowCuts.end());
    joined.groups = part.groups;
    absorb(joined, part);
  }
  return joined;
}

static MaybePartition joinRows(ConcatOp concat, ArrayRef<Partition> parts) {
  MaybePartition joined = whole(getColumns(concat.getType()));
  int64_t row = 0;
  for (auto [input, part] : llvm::zip(concat.getInputs(), parts)) {
    Partition shifted{part.spans, {}};
    absorb(shifted, part);
    if (row > 0)
      shifted.rowCuts.insert(row);
    for (int64_t cut : part.rowCuts)
      shifted.rowCuts.insert(row + cut);
    joined = overlay(joined, shifted);
    row += getMaxRows(input.getType());
  }
  return joined;
}

/// Each element of a reduction over rows has to come from one tile program.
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
  if (auto reduce = dyn_cast<ReduceOp>(op))
    return reduce.getScope() != ReductionScope::PerRow;
  return llvm::any_of(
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
  MaybePartition partition = addGroups(isa<MapOp>(op) ? ofMap(cast<MapOp>(op)) : derive(op), op);
  if (!partition)
    return std::nullopt;
  partition->isPointwise &= isa<MapOp>(op) || isGenerator(op);
  partition->canRunInChunks &=
      isStreamed(op->getResult(0)) && !partition->groups && !isa<DequantizeOp, RotateHalfOp>(op);
  return known[op] = *partition;
}

MaybePartition Partitioner::ofOperand(OpOperand &operand) {
  Value value = operand.get();
  int64_t columns = Matrix(value.getType()).columns;
  Origin origin(value);
  if (!isFused(operand)) {
    Partition loaded = whole(columns);
    if (getMapping(operand) == Mapping::Full && columns > 1)
      loaded.held.matrices[{origin.source, origin.column}] =
          getPackedBytes(getElementType(value.getType()), 1);
    return loaded;
  }
  MaybePartition source = of(origin.source.getDefiningOp());
  if (!source)
    return std::nullopt;
  return cutOut(*source, origin.column * source->stretch,
                (origin.column + columns) * source->stretch);
}

MaybePartition Partitioner::ofMap(MapOp op) {
  int64_t columns = Matrix(op.getDomain()).columns;
  Partition pointwise = whole(columns);
  MaybePartition partition;
  for (OpOperand &operand : op->getOpOperands()) {
    if (getMapping(operand) == Mapping::PerColumn && !isFused(operand))
      pointwise.held.vectors.insert({operand.get(), 0});
    if (!isMatrixOperand(operand))
      continue;
    MaybePartition input = ofOperand(operand);
    if (!input)
      return std::nullopt;
    if (input->isPointwise) {
      absorb(pointwise, *input);
      continue;
    }
    // A broadcast must fill the segment that was reduced, since only a value for a whole segment or
    // for one column can be stored. What stretch is left must be the same for all operands.
    int64_t repeats = columns / Matrix(operand.get().getType()).columns;
    if (repeats != 1 && repeats != input->stretch)
      return std::nullopt;
    input->stretch /= repeats;
    if (partition && partition->stretch != input->stretch)
      return std::nullopt;
    if (partition = partition ? overlay(partition, input) : input; !partition)
      return std::nullopt;
  }
  if (!partition)
    return pointwise;
  absorb(*partition, pointwise);
  return partition;
}

/// For every tile op but te.map.
MaybePartition Partitioner::derive(Operation *op) {
  auto mapped = cast<DimensionMappingOpInterface>(op);
  int64_t columns = Matrix(mapped.getDomain()).columns;
  if (isRepetition(op))
    return whole(columns);
  SmallVector<Partition, 2> inputs;
  for (OpOperand &operand : llvm::make_filter_range(op->getOpOperands(), isMatrixOperand)) {
    MaybePartition input = ofOperand(operand);
    if (!input || input->stretch != 1)
      return std::nullopt;
    inputs.push_back(*input);
  }
  if (inputs.empty())
    return whole(columns);

  if (auto concat = dyn_cast<ConcatOp>(op)) {
    // A part with groups would keep the rows of no group from the other parts too.
    if (llvm::any_of(inputs, [](const Partition &part) { return bool(part.groups); }))
      return std::nullopt;
    return int64_t(concat.getAxis()) + 1 == concat.getType().getRank() ? joinColumns(inputs)
                                                                       : joinRows(concat, inputs);
  }

  MaybePartition partition = inputs.front();
  Mapping result = getMapping(op->getResult(0));
  if (int64_t segment = mapped.getSegmentColumns()) {
    partition = overlay(partition, whole(columns, segment, result == Mapping::PerRow));
    if (partition && result == Mapping::PerRow)
      partition->stretch = segment;
    return partition;
  }
  if (result == Mapping::PerColumn)
    partition->held.vectors.insert({op->getResult(0), 0});
  if (isa<ReduceOp, GroupedColumnSumOp>(op))
    return requireWholeSums(partition, op->getResult(0));
  if (auto amax = dyn_cast<AmaxOp>(op); amax && amax.getHadamard())
    return requireWholeBlocks(partition, kHadamardRows, 1);
  if (auto quantize = dyn_cast<BlockQuantizeOp>(op)) {
    QuantizedType type = quantize.getCopy().getType();
    return requireWholeBlocks(partition, type.getBlockRows(), type.getBlockColumns());
  }
  return partition;
}
