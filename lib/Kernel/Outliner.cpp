// Each rectangle of each output first gets a section of its own. Sections that load the same data
// are then merged, and what they have in common is computed once.

#include "Outliner.h"

#include "Evaluator.h"
#include "Schedule.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

namespace {

struct Rectangle {
  Corner corner;
  int64_t columns;
  bool hasLastRow, hasLastColumn;
};

class Outliner {
public:
  Outliner(const Fusion &fusion, const Group &group, const ProgramDims &dims, GetHistory getHistory,
           CallBuilder &call)
      : fusion(fusion), group(group), dims(dims), getHistory(getHistory), call(call) {}

  void outline(Operation *op) {
    if (auto quantize = dyn_cast<QuantizeOp>(op))
      return outlineQuantize(quantize);
    if (auto record = dyn_cast<RecordAmaxOp>(op))
      return outlineRecord(record);
    if (auto grad = dyn_cast<NormGradOp>(op); grad && fusion.isStored(grad.getGammaGrad()))
      outlineSum(op, grad.getGammaGrad(), [&](Evaluator &evaluator, Corner corner) {
        return evaluator.getNormGradients(grad, corner).gamma;
      });
    if (!fusion.isStored(op->getResult(0)))
      return;
    if (auto amax = dyn_cast<AmaxOp>(op))
      return outlineAmax(amax, call.accumulate(amax), 0, {});
    if (isa<ColumnSumOp>(op))
      return outlineSum(op, op->getResult(0), [&](Evaluator &evaluator, Corner corner) {
        return evaluator.getOperand(op->getOpOperand(0), corner);
      });
    outlineStore(op);
  }

private:
  SectionOp addSection(Location loc, AffineExpr rows, int64_t columns, int64_t segment) {
    OpBuilder builder = OpBuilder::atBlockEnd(call.getBody());
    auto section =
        SectionOp::create(builder, loc, AffineMap::get(0, dims.getDims().size(), rows), columns,
                          segment ? builder.getI64IntegerAttr(segment) : nullptr, ScheduleAttr());
    section.getRegion().emplaceBlock();
    return section;
  }

  void evaluateIn(SectionOp section, function_ref<void(Evaluator &)> build) {
    auto isFused = [&](OpOperand &operand) { return fusion.isFused(group, operand); };
    Evaluator evaluator(section, call, isFused);
    build(evaluator);
  }

  /// Scalars have a section of one element, which runs even when the tensors are empty.
  void withScalars(Location loc, function_ref<void(Evaluator &)> build) {
    if (!scalars)
      scalars = addSection(loc, dims.getElements({}), 1, 0);
    evaluateIn(scalars, build);
  }

  void forEachRectangle(Operation *op, Type type,
                        function_ref<void(Evaluator &, Rectangle)> build) {
    Partition partition =
        *partitioner.of(op, [&](OpOperand &operand) { return fusion.isFused(group, operand); });
    Matrix matrix(type);
    SmallVector<int64_t> starts = {0};
    llvm::append_range(starts, partition.rowCuts);
    for (auto [index, row] : llvm::enumerate(starts)) {
      bool isLast = index + 1 == starts.size();
      AffineExpr end =
          isLast ? dims.getElements(matrix.rows) : dims.getElements({{starts[index + 1]}});
      for (Partition::Span span : partition.spans) {
        Rectangle area{
            {row, span.begin}, span.end - span.begin, isLast, span.end == matrix.columns};
        evaluateIn(addSection(op->getLoc(), end - row, area.columns, span.segment),
                   [&](Evaluator &evaluator) { build(evaluator, area); });
      }
    }
  }

  void outlineStore(Operation *op) {
    Value result = op->getResult(0), buffer = call.write(result);
    if (isa<ReadScaleOp, ComputeScaleOp>(op))
      return withScalars(op->getLoc(), [&](Evaluator &evaluator) {
        Value scale = evaluator.getUnrounded(op, {}).getValue();
        StoreScalarOp::create(evaluator.getBuilder(), op->getLoc(), scale, buffer);
      });
    Placement placement(result);
    forEachRectangle(op, result.getType(), [&](Evaluator &evaluator, Rectangle area) {
      Value value = evaluator.getUnrounded(op, area.corner).getValue();
      StoreOp::create(evaluator.getBuilder(), op->getLoc(), value, buffer,
                      placement.at(area.corner.row, area.corner.column), placement.rowStride);
    });
  }

  void outlineQuantize(QuantizeOp op) {
    SmallVector<Value> copies = llvm::filter_to_vector(
        ValueRange(op.getCopies()), [&](Value copy) { return fusion.isStored(copy); });
    withScalars(op.getLoc(), [&](Evaluator &evaluator) {
      Value inverse = (1.0f / evaluator.getOperand(op.getScaleMutable())).getValue();
      for (Value copy : copies)
        StoreScalarOp::create(evaluator.getBuilder(), op.getLoc(), inverse, call.write(copy, 1));
    });
    forEachRectangle(op, op.getInput().getType(), [&](Evaluator &evaluator, Rectangle area) {
      Tile input = evaluator.getOperand(op.getInputMutable(), area.corner);
      Value scaled = (input * evaluator.getOperand(op.getScaleMutable())).getValue();
      for (Value copy : copies) {
        bool transposed = cast<QuantizedType>(copy.getType()).isColumnwise();
        Placement placement(copy);
        StoreOp::create(evaluator.getBuilder(), op.getLoc(), scaled, call.write(copy),
                        placement.at(area.corner.row, area.corner.column),
                        transposed ? placement.columnStride : placement.rowStride, transposed,
                        /*padded=*/transposed ? area.hasLastRow : area.hasLastColumn);
      }
    });
  }

  void outlineAmax(AmaxOp op, Value buffer, int64_t offset, Value enable) {
    forEachRectangle(op, op.getInput().getType(), [&](Evaluator &evaluator, Rectangle area) {
      Value input = evaluator.getOperand(op.getInputMutable(), area.corner).getValue();
      RaiseMaxOp::create(evaluator.getBuilder(), op.getLoc(), input, buffer, offset, enable);
    });
  }

  void outlineRecord(RecordAmaxOp op) {
    Value history = getHistory(op), enable = call.read(op.getRecord());
    int64_t offset = int64_t(op.getSlot()) * getColumns(op.getType());
    auto amax = op.getAmax().getDefiningOp<AmaxOp>();
    if (amax && fusion.isFused(group, op.getAmaxMutable()))
      return outlineAmax(amax, history, offset, enable);
    withScalars(op.getLoc(), [&](Evaluator &evaluator) {
      Value given = max(evaluator.getOperand(op.getAmaxMutable()), 0.0f).getValue();
      RaiseMaxOp::create(evaluator.getBuilder(), op.getLoc(), given, history, offset, enable);
    });
  }

  void outlineSum(Operation *op, Value sums, function_ref<Tile(Evaluator &, Corner)> getTerms) {
    forEachRectangle(op, op->getOperand(0).getType(), [&](Evaluator &evaluator, Rectangle area) {
      Value terms = getTerms(evaluator, area.corner).getValue();
      SumColumnsOp::create(evaluator.getBuilder(), op->getLoc(), terms, call.write(sums),
                           area.corner.column, std::min(area.columns, getColumns(sums.getType())));
    });
  }

  const Fusion &fusion;
  const Group &group;
  const ProgramDims &dims;
  GetHistory getHistory;
  CallBuilder &call;
  Partitioner partitioner;
  SectionOp scalars;
};

} // namespace

static bool shareALoad(SectionOp a, SectionOp b) {
  for (LoadOp first : a.getOps<LoadOp>())
    for (LoadOp second : b.getOps<LoadOp>())
      if (first.getType().getVariation() == Variation::Full &&
          first.getBuffer() == second.getBuffer() &&
          first.getProperties() == second.getProperties())
        return true;
  return false;
}

static bool canMerge(SectionOp a, SectionOp b, const Target &target) {
  if (a.getRows() != b.getRows() || a.getColumns() != b.getColumns())
    return false;
  int64_t first = int64_t(a.getSegment().value_or(0)), second = int64_t(b.getSegment().value_or(0));
  return (!first || !second || first == second) && shareALoad(a, b) &&
         canStage(std::max(first, second), countTransposes(a) + countTransposes(b), target);
}

static bool mergeTwoSections(Block *body, const Target &target) {
  SmallVector<SectionOp> sections = llvm::to_vector(body->getOps<SectionOp>());
  for (auto [index, later] : llvm::enumerate(sections)) {
    for (SectionOp earlier : ArrayRef(sections).take_front(index)) {
      if (!canMerge(earlier, later, target))
        continue;
      if (later.getSegment())
        earlier.setSegment(later.getSegment());
      earlier.getBody()->getOperations().splice(earlier.getBody()->end(),
                                                later.getBody()->getOperations());
      later.erase();
      return true;
    }
  }
  return false;
}

void kernel::outlineGroup(const Fusion &fusion, const Group &group, const ProgramDims &dims,
                          const Target &target, GetHistory getHistory, CallBuilder &call) {
  Outliner outliner(fusion, group, dims, getHistory, call);
  for (Operation *op : group.members)
    outliner.outline(op);
  while (mergeTwoSections(call.getBody(), target))
    ;
}
