// Each rectangle of each output first gets a tile program of its own. Tile programs that load the
// same data are then merged, and what they have in common is computed once.

#include "Outliner.h"

#include "TileLowering.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

namespace {

struct Rectangle {
  TileOffset offset;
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

Tile nanForInfinityIf(bool condition, Tile x) {
  return condition ? compute(Function::NanForInfinity, {x}) : x;
}

class Outliner {
public:
  Outliner(const Fusion &fusion, const FusionGroup &group, const ProgramDims &dims, Slots &slots,
           CallBuilder &call)
      : fusion(fusion), dims(dims), slots(slots), call(call), scope(fusion.getScope(group)),
        partitioner(scope) {}

  void outline(Operation *op) {
    TypeSwitch<Operation *>(op)
        .Case<QuantizeOp, BlockQuantizeOp, SwizzleOp, SwizzledScalesOp, AmaxOp, RecordAmaxOp,
              ReduceOp, GroupedColumnSumOp>([&](auto typed) { outlineOutputs(typed); });
    for (OpResult result : op->getResults())
      if ((isStreamed(result) || isRepeatable(op)) && isStored(result))
        outlineStore(result);
  }

private:
  bool isStored(Value value) const { return value && fusion.isStored(value); }

  Block *addTileProgram(Location loc, AffineExpr rows, int64_t columns, int64_t segment,
                        RowGroups groups) {
    OpBuilder builder = OpBuilder::atBlockEnd(call.getBody());
    auto tileProgram = TileProgramOp::create(builder, loc, dims.getMap(rows), columns,
                                             segment ? builder.getI64IntegerAttr(segment) : nullptr,
                                             ScheduleAttr());
    if (groups)
      tileProgram.setGrouping(groups.count, groups.table ? call.read(groups.table) : Value(),
                              /*gaps=*/false);
    return &tileProgram.getRegion().emplaceBlock();
  }

  /// Scalars have a tile program of one element for each group, which runs even when that is empty.
  TileLowering getScalars(Location loc, int64_t groups) {
    Block *&body = scalars[groups];
    if (!body)
      body =
          addTileProgram(loc, dims.getElements(Dim{std::max<int64_t>(groups, 1)}), 1, 0, {groups});
    return {body, call, slots, scope, dims};
  }

  /// Writes a number, or with `groups` one for each of them.
  void storeScalars(Value buffer, int64_t groups, function_ref<Tile(TileLowering &)> compute) {
    TileLowering lowering = getScalars(buffer.getLoc(), groups);
    append<StoreScalarOp>(compute(lowering), buffer, /*group_stride=*/groups ? 1 : 0);
  }

  void forEachRectangle(Operation *op, function_ref<void(TileLowering &, Rectangle)> build) {
    Partition partition = *partitioner.of(op);
    Matrix matrix(cast<DimensionMappingOpInterface>(op).getDomain());
    SmallVector<int64_t> starts = {0};
    llvm::append_range(starts, partition.rowCuts);
    for (auto [index, row] : llvm::enumerate(starts)) {
      bool isLast = index + 1 == starts.size();
      AffineExpr end = dims.getElements(isLast ? matrix.rows : Shape{{starts[index + 1]}});
      for (Partition::Span span : partition.spans) {
        Rectangle area{{row, span.begin, partition.stretch},
                       span.end - span.begin,
                       isLast,
                       span.end == partition.spans.back().end};
        TileLowering lowering(
            addTileProgram(op->getLoc(), end - row, area.columns, span.segment, partition.groups),
            call, slots, scope, dims);
        build(lowering, area);
      }
    }
  }

  void outlineStore(OpResult result) {
    Value buffer = call.write(result);
    if (getMapping(result) == Mapping::Scalar) {
      storeScalars(buffer, countGroups(result),
                   [&](TileLowering &each) { return each.getUnrounded(result, {}); });
      return;
    }
    Placement placement(result);
    forEachRectangle(result.getOwner(), [&](TileLowering &lowering, Rectangle area) {
      Tile value = lowering.getUnrounded(result, area.offset);
      int64_t offset = placement.at(area.offset.row, area.offset.column / area.offset.stretch);
      if (area.offset.stretch == 1)
        append<StoreOp>(value, buffer, offset, placement.rowStride);
      else
        append<StorePerRowOp>(value, buffer, offset, placement.rowStride);
    });
  }

  /// `isTransposed` says that `codes` is in a transposed body.
  void storeCodes(Tile codes, Value copy, Rectangle area, bool isTransposed = false) {
    auto type = cast<QuantizedType>(copy.getType());
    bool byColumns = type.isTransposed();
    Placement placement(copy);
    append<StoreOp>(codes, call.write(copy), placement.at(area.offset.row, area.offset.column),
                    byColumns ? placement.columnStride : placement.rowStride,
                    byColumns && !isTransposed,
                    /*padded=*/byColumns ? area.hasLastRow : area.hasLastColumn, type.isGrouped(),
                    /*filled=*/type.isColumnwise() && !byColumns);
  }

  void storeBlockScales(Tile scales, Value copy, ScaleArrayAttr array) {
    auto type = cast<QuantizedType>(copy.getType());
    bool hasZeroPadding = type.getSwizzled() && !type.isGrouped();
    append<StoreScalesOp>(
        scales, hasZeroPadding ? call.accumulate(copy, kScalesPart) : call.write(copy, kScalesPart),
        array, type.isGrouped(), getScaleLayout(type, dims).perGroup);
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
      storeScalars(call.write(copy, kScalesPart), RowGroups::of(op).count,
                   [&](TileLowering &each) { return 1.0f / each.getScale(op.getScaleMutable()); });
    forEachRectangle(op, [&](TileLowering &lowering, Rectangle area) {
      Tile x = lowering.getOperand(op.getInputMutable(), area.offset);
      if (auto read = op.getScale().getDefiningOp<ReadScaleOp>(); read && isRehearsed(read)) {
        auto [scale, newest] = lowering.loadSlot(read);
        auto amax = read.getAmax().getDefiningOp<AmaxOp>();
        append<RehearseOp>(nanForInfinityIf(amax.getFiniteOnly(), x), slots.getRehearsal(read),
                           scale.getValue(), newest.getValue(),
                           /*group_stride=*/countGroups(read) ? 1 : 0);
      }
      Tile scaled =
          nanForInfinityIf(op.getNanOnInfinity(), x) * lowering.getScale(op.getScaleMutable());
      for (Value copy : copies)
        storeCodes(scaled, copy, area);
      Type format = getElementType(op.getCopies().front().getType());
      if (isStored(op.getCounts()))
        countLosses(op.getCounts(), format, x, scaled, roundTo(format, scaled));
    });
  }

  /// The input of a cast, in a transposed body if the cast needs one.
  template <class Op>
  Tile getCastInput(Op op, TileLowering &lowering, TileOffset offset) {
    Tile x = lowering.getOperand(op.getInputMutable(), offset);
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
      storeScalars(call.write(copy, kAmaxPart), type.getGroups(),
                   [&](TileLowering &each) { return each.getScale(op.getAmaxMutable()[0]); });
    forEachRectangle(op, [&](TileLowering &outer, Rectangle area) {
      Tile x = getCastInput(op, outer, area.offset);
      bool isTransposed = needsTransposedBody(op);
      ScaleArrayAttr array = outer.getScaleArray(type, area.offset);
      int64_t rows = type.getBlockRows(), columns = type.getBlockColumns();
      if (isTransposed) {
        array = array.transpose();
        std::swap(rows, columns);
      }

      TileLowering inner(x.getValue().getParentBlock(), call, slots, scope, dims);
      Tile blockAmax(append<BlockAmaxOp>(x, rows, columns, /*keeps_nan=*/type.isFp4()));
      BlockScaling scaling = scaleBlocks(
          op, blockAmax, op.getAmax() ? inner.getScale(op.getAmaxMutable()[0]) : Tile());
      if (op.getNanOnInfinity())
        scaling.factor = fma(blockAmax, 0.0f, scaling.factor);
      Tile scaled = x * scaling.factor, codes = scaled;
      if (op.getSeed()) {
        Tile bits(RandomOp::create(inner.getBuilder(), op.getLoc(), call.read(op.getSeed()),
                                   op.getStream(), array.getRow(), array.getColumn(), isTransposed,
                                   type.isGrouped()));
        codes = compute(Function::RoundAtRandom, {scaled, bits});
      }
      if (isStored(copy)) {
        storeCodes(codes, copy, area, isTransposed);
        storeBlockScales(scaling.stored, copy, array);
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
        op.getType().isTransposed() ? Shape{codes.shape.front()} : getStoredRowShape(op.getType());
    AffineExpr bytes = dims.getElements(lines) * getPackedBytes(codes.elementType, codes.pitch);
    OpBuilder builder = OpBuilder::atBlockEnd(call.getBody());
    Value source = call.read(op.getInput());
    DeviceCallOp::create(builder, op.getLoc(), "copy_bytes", builder.getI64ArrayAttr({kThreads}),
                         {source, call.write(op)}, dims.getMap(bytes),
                         dims.getMap(bytes.ceilDiv(kThreads * kThreadBytes)), kThreads,
                         2 * codes.bytes, "core/copy_bytes.cuh");
    if (op.getType().isFp4())
      storeScalars(call.write(op, kAmaxPart), op.getType().getGroups(),
                   [&](TileLowering &each) { return each.loadScalar(op.getInput(), kAmaxPart); });
    forEachRectangle(op, [&](TileLowering &lowering, Rectangle area) {
      storeBlockScales(lowering.loadBlockScales(op.getInput(), area.offset), op,
                       lowering.getScaleArray(op.getType(), area.offset));
    });
  }

  void outlineOutputs(SwizzledScalesOp op) {
    QuantizedType type = op.getInput().getType().withSwizzled(true).withGroups(
        RowGroups::of(op).count, /*stacked=*/false);
    forEachRectangle(op, [&](TileLowering &lowering, Rectangle area) {
      append<StoreScalesOp>(lowering.loadBlockScales(op.getInput(), area.offset), call.write(op),
                            lowering.getScaleArray(type, area.offset), /*grouped=*/true);
    });
  }

  /// The amaxes of groups go `stride` apart.
  void outlineAmax(AmaxOp op, Value buffer, int64_t offset, int64_t stride, Value enable) {
    forEachRectangle(op, [&](TileLowering &lowering, Rectangle area) {
      Tile x = nanForInfinityIf(op.getFiniteOnly(), getCastInput(op, lowering, area.offset));
      append<AtomicAmaxOp>(x, buffer, offset, enable, countGroups(op) ? stride : 0);
    });
  }

  void outlineOutputs(AmaxOp op) {
    if (isStored(op))
      outlineAmax(op, call.accumulate(op), 0, 1, {});
  }

  void outlineOutputs(RecordAmaxOp op) {
    Value history = slots.getRaised(op), enable = call.read(op.getRecord());
    int64_t length = getColumns(op.getType()), offset = int64_t(op.getSlot()) * length;
    int64_t groups = countGroups(op.getAmax());
    auto amax = op.getAmax().getDefiningOp<AmaxOp>();
    if (amax && scope(op.getAmaxMutable()))
      outlineAmax(amax, history, offset, length, enable);
    else
      append<AtomicAmaxOp>(max(getScalars(op.getLoc(), groups).getScale(op.getAmaxMutable()), 0.0f),
                           history, offset, enable, groups ? length : 0);
  }

  void outlineColumnReduction(Operation *op, Reduction kind) {
    Value result = op->getResult(0);
    if (!isStored(result))
      return;
    forEachRectangle(op, [&](TileLowering &lowering, Rectangle area) {
      int64_t columns = getColumns(result.getType());
      append<ColumnReduceOp>(lowering.getOperand(op->getOpOperand(0), area.offset), kind,
                             call.write(result), area.offset.column,
                             std::min(area.columns, columns),
                             /*partial=*/false, /*group_stride=*/RowGroups::of(op) ? columns : 0);
    });
  }

  void outlineOutputs(GroupedColumnSumOp op) { outlineColumnReduction(op, Reduction::Sum); }

  void outlineOutputs(ReduceOp op) {
    if (!isStreamed(op))
      outlineColumnReduction(op, op.getKind());
  }

  const Fusion &fusion;
  const ProgramDims &dims;
  Slots &slots;
  CallBuilder &call;
  Scope scope;
  Partitioner partitioner;
  DenseMap<int64_t, Block *> scalars;
};

} // namespace

void kernel::outlineGroup(const Fusion &fusion, const FusionGroup &group, const ProgramDims &dims,
                          const Target &target, Slots &slots, CallBuilder &call) {
  Outliner outliner(fusion, group, dims, slots, call);
  for (Operation *op : group.members)
    outliner.outline(op);
  mergeTilePrograms(call.getBody(), target);
}
