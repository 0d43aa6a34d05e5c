// Each rectangle of each output first gets a section of its own. Sections that load the same data
// are then merged, and what they have in common is computed once.

#include "Outliner.h"

#include "Evaluator.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

namespace {

struct Rectangle {
  Corner corner;
  int64_t columns;
  bool hasLastRow, hasLastColumn;
};

/// Appends an op that takes `value` to the body that holds `value`.
template <class Op, class... Arguments>
Op append(Tile value, Arguments &&...arguments) {
  OpBuilder builder = value.getBuilder();
  return Op::create(builder, value.getLoc(), value.getValue(),
                    std::forward<Arguments>(arguments)...);
}

class Outliner {
public:
  Outliner(const Fusion &fusion, const Group &group, const ProgramDims &dims, GetHistory getHistory,
           CallBuilder &call)
      : fusion(fusion), dims(dims), getHistory(getHistory), call(call),
        scope(fusion.getScope(group)), partitioner(scope) {}

  void outline(Operation *op) {
    TypeSwitch<Operation *>(op)
        .Case<QuantizeOp, BlockQuantizeOp, SwizzleOp, AmaxOp, RecordAmaxOp, ColumnSumOp, NormOp,
              NormGradOp>([&](auto typed) { outlineOutputs(typed); });
    if (isStreamed(op->getResult(0)) && isStored(op->getResult(0)))
      outlineStore(op);
  }

private:
  bool isStored(Value value) const { return value && fusion.isStored(value); }

  AffineMap getMap(ArrayRef<AffineExpr> sizes) const {
    return AffineMap::get(0, dims.getDims().size(), sizes, sizes.front().getContext());
  }

  Block *addSection(Location loc, AffineExpr rows, int64_t columns, int64_t segment) {
    OpBuilder builder = OpBuilder::atBlockEnd(call.getBody());
    auto section =
        SectionOp::create(builder, loc, getMap(rows), columns,
                          segment ? builder.getI64IntegerAttr(segment) : nullptr, ScheduleAttr());
    return &section.getRegion().emplaceBlock();
  }

  /// Scalars have a section of one element, which runs even when the tensors are empty.
  Evaluator getScalars(Location loc) {
    if (!scalars)
      scalars = addSection(loc, dims.getElements({}), 1, 0);
    return {scalars, call, scope, dims};
  }

  /// Goes over the op's result, or the input that it reduces or quantizes.
  void forEachRectangle(Operation *op, function_ref<void(Evaluator &, Rectangle)> build) {
    Partition partition = *partitioner.of(op);
    Matrix matrix(isStreamed(op->getResult(0)) ? op->getResultTypes().front()
                                               : op->getOperand(0).getType());
    SmallVector<int64_t> starts = {0};
    llvm::append_range(starts, partition.rowCuts);
    for (auto [index, row] : llvm::enumerate(starts)) {
      bool isLast = index + 1 == starts.size();
      AffineExpr end = dims.getElements(isLast ? matrix.rows : Shape{{starts[index + 1]}});
      for (Partition::Span span : partition.spans) {
        Rectangle area{
            {row, span.begin}, span.end - span.begin, isLast, span.end == matrix.columns};
        Evaluator evaluator(addSection(op->getLoc(), end - row, area.columns, span.segment), call,
                            scope, dims);
        build(evaluator, area);
      }
    }
  }

  void outlineStore(Operation *op) {
    Value result = op->getResult(0), buffer = call.write(result);
    if (isRepeatable(op) && getShape(result.getType()).empty()) {
      append<StoreScalarOp>(getScalars(op->getLoc()).getUnrounded(op, {}), buffer);
      return;
    }
    Placement placement(result);
    forEachRectangle(op, [&](Evaluator &evaluator, Rectangle area) {
      append<StoreOp>(evaluator.getUnrounded(op, area.corner), buffer,
                      placement.at(area.corner.row, area.corner.column), placement.rowStride);
    });
  }

  /// `isTransposed` says that `codes` is in a transposed body.
  void storeCodes(Tile codes, Value copy, Rectangle area, bool isTransposed = false) {
    bool isColumnwise = cast<QuantizedType>(copy.getType()).isColumnwise();
    Placement placement(copy);
    append<StoreOp>(codes, call.write(copy), placement.at(area.corner.row, area.corner.column),
                    isColumnwise ? placement.columnStride : placement.rowStride,
                    isColumnwise && !isTransposed,
                    /*padded=*/isColumnwise ? area.hasLastRow : area.hasLastColumn);
  }

  void storeBlockScales(Tile scales, Value copy, WindowsAttr windows) {
    bool hasZeroPadding = cast<QuantizedType>(copy.getType()).getSwizzled();
    append<StoreWindowsOp>(
        scales, hasZeroPadding ? call.accumulate(copy, kScalesPart) : call.write(copy, kScalesPart),
        windows);
  }

  void countLosses(Value counts, Type format, Tile x, Tile scaled, Tile rounded) {
    for (Count count : {Count::Clipped, Count::Flushed, Count::NonFinite})
      append<CountOp>(markLosses(count, format, x, scaled, rounded), call.accumulate(counts),
                      int64_t(count));
  }

  void outlineOutputs(QuantizeOp op) {
    auto copies = llvm::filter_to_vector(ValueRange(op.getCopies()),
                                         [&](Value copy) { return isStored(copy); });
    for (Value copy : copies)
      append<StoreScalarOp>(1.0f / getScalars(op.getLoc()).getOperand(op.getScaleMutable()),
                            call.write(copy, kScalesPart));
    forEachRectangle(op, [&](Evaluator &evaluator, Rectangle area) {
      Tile x = evaluator.getOperand(op.getInputMutable(), area.corner);
      Tile scaled = x * evaluator.getOperand(op.getScaleMutable());
      for (Value copy : copies)
        storeCodes(scaled, copy, area);
      Type format = getElementType(op.getCopies().front().getType());
      if (isStored(op.getCounts()))
        countLosses(op.getCounts(), format, x, scaled, roundTo(format, scaled));
    });
  }

  /// The input of a cast, in a transposed body if the cast needs one.
  template <class Op>
  Tile getCastInput(Op op, Evaluator &evaluator, Corner corner) {
    Tile x = evaluator.getOperand(op.getInputMutable(), corner);
    if (!needsTransposedBody(op))
      return x;
    Type format = getElementType(op.getInput().getType());
    // Gathering the rows rounds them anyway.
    if (auto round = x.getValue().getDefiningOp<RoundOp>(); round && round.getFormat() == format)
      x = Tile(round.getInput());
    Block &body = append<TransposedOp>(x, format).getRegion().emplaceBlock();
    x = Tile(body.addArgument(TileType::get(op.getContext(), Variation::Full), op.getLoc()));
    return op.getHadamard() ? roundTo(format, Tile(append<HadamardOp>(x))) : x;
  }

  void outlineOutputs(BlockQuantizeOp op) {
    Value copy = op.getCopy();
    QuantizedType type = op.getCopy().getType();
    if (op.getAmax() && isStored(copy))
      append<StoreScalarOp>(getScalars(op.getLoc()).getOperand(op.getAmaxMutable()[0]),
                            call.write(copy, kAmaxPart));
    forEachRectangle(op, [&](Evaluator &outer, Rectangle area) {
      Tile x = getCastInput(op, outer, area.corner);
      bool isTransposed = needsTransposedBody(op);
      WindowsAttr windows = outer.getWindows(type, area.corner);
      int64_t rows = type.getBlockRows(), columns = type.getBlockColumns();
      if (isTransposed) {
        windows = windows.transpose();
        std::swap(rows, columns);
      }

      Evaluator inner(x.getValue().getParentBlock(), call, scope, dims);
      Tile blockAmax(append<WindowMaxOp>(x, rows, columns, /*keeps_nan=*/type.isFp4()));
      BlockScaling scaling = scaleBlocks(
          op, blockAmax, op.getAmax() ? inner.getOperand(op.getAmaxMutable()[0]) : Tile());
      Tile scaled = x * scaling.factor, codes = scaled;
      if (op.getSeed()) {
        Tile bits(RandomOp::create(inner.getBuilder(), op.getLoc(), call.read(op.getSeed()),
                                   op.getStream(), windows.getRow(), windows.getColumn(),
                                   isTransposed));
        codes = compute(Function::RoundAtRandom, {scaled, bits});
      }
      if (isStored(copy)) {
        storeCodes(codes, copy, area, isTransposed);
        storeBlockScales(scaling.stored, copy, windows);
      }
      if (isStored(op.getCounts()))
        countLosses(op.getCounts(), getElementType(type), x, scaled,
                    roundTo(getElementType(type), codes));
    });
  }

  void outlineOutputs(SwizzleOp op) {
    constexpr int64_t kThreads = 256, kThreadBytes = 16;
    Storage codes = getStorage(op.getType()).front();
    Shape lines =
        op.getType().isColumnwise() ? Shape{codes.shape.front()} : getRowShape(op.getType());
    AffineExpr bytes = dims.getElements(lines) * getPackedBytes(codes.elementType, codes.pitch);
    OpBuilder builder = OpBuilder::atBlockEnd(call.getBody());
    Value source = call.read(op.getInput());
    RoutineOp::create(builder, op.getLoc(), "copy_bytes", builder.getI64ArrayAttr({kThreads}),
                      {source, call.write(op)}, getMap(bytes),
                      getMap(bytes.ceilDiv(kThreads * kThreadBytes)), kThreads, 2 * codes.bytes,
                      nullptr);
    if (op.getType().isFp4())
      append<StoreScalarOp>(getScalars(op.getLoc()).loadScalar(op.getInput(), kAmaxPart),
                            call.write(op, kAmaxPart));
    forEachRectangle(op, [&](Evaluator &evaluator, Rectangle area) {
      storeBlockScales(evaluator.loadBlockScales(op.getInput(), area.corner), op,
                       evaluator.getWindows(op.getType(), area.corner));
    });
  }

  void outlineAmax(AmaxOp op, Value buffer, int64_t offset, Value enable) {
    forEachRectangle(op, [&](Evaluator &evaluator, Rectangle area) {
      append<RaiseMaxOp>(getCastInput(op, evaluator, area.corner), buffer, offset, enable);
    });
  }

  void outlineOutputs(AmaxOp op) {
    if (isStored(op))
      outlineAmax(op, call.accumulate(op), 0, {});
  }

  void outlineOutputs(RecordAmaxOp op) {
    Value history = getHistory(op), enable = call.read(op.getRecord());
    int64_t offset = int64_t(op.getSlot()) * getColumns(op.getType());
    auto amax = op.getAmax().getDefiningOp<AmaxOp>();
    if (amax && scope.isFused(op.getAmaxMutable()))
      outlineAmax(amax, history, offset, enable);
    else
      append<RaiseMaxOp>(max(getScalars(op.getLoc()).getOperand(op.getAmaxMutable()), 0.0f),
                         history, offset, enable);
  }

  void outlineSum(Operation *op, Value sums, function_ref<Tile(Evaluator &, Corner)> getTerms) {
    if (!isStored(sums))
      return;
    forEachRectangle(op, [&](Evaluator &evaluator, Rectangle area) {
      append<SumColumnsOp>(getTerms(evaluator, area.corner), call.write(sums), area.corner.column,
                           std::min(area.columns, getColumns(sums.getType())));
    });
  }

  void outlineOutputs(ColumnSumOp op) {
    outlineSum(op, op, [&](Evaluator &evaluator, Corner corner) {
      return evaluator.getOperand(op.getInputMutable(), corner);
    });
  }

  void outlineOutputs(NormGradOp op) {
    outlineSum(op, op.getGammaGrad(), [&](Evaluator &evaluator, Corner corner) {
      return evaluator.getNormGradients(op, corner).gamma;
    });
  }

  void outlineOutputs(NormOp op) {
    Value stored = fusion.getStatistics(op);
    if (!stored)
      return;
    forEachRectangle(op, [&](Evaluator &evaluator, Rectangle area) {
      RowStatistics statistics = evaluator.getStatistics(op, area.corner);
      int64_t count = getColumns(stored.getType());
      AffineExpr stride = getAffineConstantExpr(count, op.getContext());
      for (int64_t index : llvm::seq(count))
        append<StoreWindowsOp>(index == 0 ? statistics.inverseDeviation : statistics.mean,
                               call.write(stored),
                               WindowsAttr::get(op.getContext(), Order::Compact, 1, area.columns,
                                                AffineMapAttr::get(getMap({stride, stride})),
                                                area.corner.row, 0, index));
    });
  }

  const Fusion &fusion;
  const ProgramDims &dims;
  GetHistory getHistory;
  CallBuilder &call;
  Scope scope;
  Partitioner partitioner;
  Block *scalars = nullptr;
};

} // namespace

void kernel::outlineGroup(const Fusion &fusion, const Group &group, const ProgramDims &dims,
                          const Target &target, GetHistory getHistory, CallBuilder &call) {
  Outliner outliner(fusion, group, dims, getHistory, call);
  for (Operation *op : group.members)
    outliner.outline(op);
  mergeSections(call.getBody(), target);
}
