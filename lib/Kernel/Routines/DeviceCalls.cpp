// Each function here follows the parameter list of its routine in lib/Cuda/device.

#include "DeviceCalls.h"

#include "lib/Kernel/Fusion/TileOps.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

namespace {

constexpr int64_t kWarp = 32, kWarps = 8, kThreads = kWarps * kWarp;

/// The fields of a te_kernel.device_call.
struct DeviceCall {
  StringRef callee, header;
  SmallVector<Attribute> parameters;
  SmallVector<Value> buffers;
  SmallVector<AffineExpr> sizes;
  AffineExpr ctas;
  int64_t threads = kThreads, sharedBytes = 0;
  /// The types of what it reads and writes, unless that is all operands and results of its op.
  SmallVector<Type> moved;
};

class DeviceCallBuilder {
public:
  DeviceCallBuilder(const ProgramDims &dims, CallBuilder &call)
      : dims(dims), call(call), builder(OpBuilder::atBlockEnd(call.getBody())) {}

  DeviceCall describe(TransposeOp op) {
    Placement input(op.getInput());
    Shape shape = getShape(op.getInput().getType());
    bool keepsColumns = op.getPermutation().back() == std::ssize(shape) - 1;
    int64_t width = keepsColumns ? getAccessWidth(op.getInput()) : 1;
    return {.callee = "permute",
            .header = "core/permute.cuh",
            .parameters = {number(kThreads), number(width), number(input.offset),
                           number(input.rowStride), op.getPermutationAttr()},
            .buffers = {read(op.getInput()), call.write(op)},
            .sizes = llvm::map_to_vector(shape, [&](Dim dim) { return dims.getElements(dim); }),
            .ctas = dims.getElements(shape).ceilDiv(kThreads * width)};
  }

  DeviceCall describeCopy(Value source, Value target, Type type) {
    AffineExpr elements = dims.getElements(getShape(type));
    return {.callee = "permute",
            .header = "core/permute.cuh",
            .parameters = {number(kWarp), number(1), number(0), number(0),
                           builder.getDenseI64ArrayAttr({0})},
            .buffers = {source, target},
            .sizes = {elements},
            .ctas = elements.ceilDiv(kWarp),
            .threads = kWarp};
  }

  DeviceCall describe(UpdateScaleOp op) {
    return {.callee = "update_scale",
            .header = "core/update_scale.cuh",
            .parameters = {builder.getBoolAttr(op.getAlgorithm() == AmaxAlgorithm::MostRecent),
                           builder.getBoolAttr(op.getFiniteOnly()), columnsOf(op.getHistory()),
                           op.getLimitsAttr()},
            .buffers = {call.update(op.getScales(), op.getNewScales()),
                        call.update(op.getHistory(), op.getNewHistory())},
            .ctas = rowsOf(op.getHistory()),
            .threads = kWarp};
  }

  DeviceCall describe(RouteOp op) {
    DeviceCall deviceCall = describeScores("route", op);
    deviceCall.parameters.push_back(viewOf(op.getLogits()));
    deviceCall.buffers = {read(op.getLogits()), call.write(op.getWeights()),
                          call.write(op.getExperts())};
    return deviceCall;
  }

  DeviceCall describe(RouteGradOp op) {
    DeviceCall deviceCall = describeScores("route_grad", op);
    deviceCall.parameters.append({viewOf(op.getGrad()), viewOf(op.getLogits())});
    deviceCall.buffers = {read(op.getGrad()), read(op.getLogits()), read(op.getExperts()),
                          call.write(op)};
    return deviceCall;
  }

  DeviceCall describe(SortByExpertOp op) {
    return {.callee = "sort_by_expert",
            .header = "moe/routing.cuh",
            .parameters = {columnsOf(op.getGroupSizes())},
            .buffers = {read(op.getExperts()), call.write(op.getRows()),
                        call.write(op.getGroupSizes())},
            .sizes = {elementsOf(op.getExperts())},
            .ctas = elementsOf(op.getGroupSizes()),
            .threads = kWarp * kWarp,
            .sharedBytes = 2 * kWarp * sizeof(int32_t)};
  }

  DeviceCall describe(UnpermuteOp op) {
    int64_t width = getAccessWidth(op.getInput());
    Value weights = op.getWeights() ? op.getWeights() : op.getInput();
    return {.callee = "unpermute",
            .header = "moe/routing.cuh",
            .parameters = {number(width), columnsOf(op), columnsOf(op.getRows()),
                           builder.getBoolAttr(bool(op.getWeights())), viewOf(op.getInput()),
                           viewOf(weights)},
            .buffers = {read(op.getInput()), read(op.getRows()), read(weights), call.write(op)},
            .sizes = {rowsOf(op)},
            .ctas = elementsOf(op).ceilDiv(kThreads * width)};
  }

  DeviceCall describe(PermutedDotOp op) {
    int64_t width = std::min(getAccessWidth(op.getTokens()), getAccessWidth(op.getPermuted()));
    return {.callee = "permuted_dot",
            .header = "moe/routing.cuh",
            .parameters = {number(width), columnsOf(op.getTokens()), columnsOf(op),
                           viewOf(op.getTokens()), viewOf(op.getPermuted())},
            .buffers = {read(op.getTokens()), read(op.getPermuted()), read(op.getRows()),
                        call.write(op)},
            .sizes = {elementsOf(op)},
            .ctas = elementsOf(op).ceilDiv(kWarps)};
  }

  DeviceCall describe(GroupTableOp op) {
    GroupsType type = op.getGroups().getType();
    Value sizes = op.getGroupSizes(), offsets = op.getGroupOffsets() ? op.getGroupOffsets() : sizes;
    Value table = call.write(op.getGroups());
    return {.callee = "group_table",
            .header = "moe/group_table.cuh",
            .parameters = {number(type.getCount()), number(type.getMaxTiles()),
                           builder.getBoolAttr(bool(op.getGroupOffsets())),
                           number(op.getErrors() ? kBadGroups : 0)},
            .buffers = {read(sizes), read(offsets),
                        op.getErrors() ? call.update(op.getErrors(), op.getNewErrors()) : table,
                        table},
            .sizes = {dims.getElements(getShape(type.getRows()))},
            .ctas = builder.getAffineConstantExpr(type.getCount() + 1),
            .threads = kWarp};
  }

  DeviceCall describe(CheckIndicesOp op) {
    Value indices = op.getIndices();
    DeviceCall deviceCall = describeIndices(op.getAscending() ? "check_ascending"
                                            : op.getLimit()   ? "check_indices"
                                                              : "check_permutation",
                                            indices);
    deviceCall.parameters.push_back(number(kBadIndices));
    deviceCall.buffers.push_back(call.update(op.getErrors(), op));
    if (op.getAscending())
      return deviceCall;
    if (op.getLimit()) {
      deviceCall.sizes.push_back(builder.getAffineConstantExpr(op.getLimitAttr().getInt()));
      return deviceCall;
    }
    constexpr int64_t kSpan = 8192;
    deviceCall.parameters.push_back(number(kSpan));
    deviceCall.ctas = elementsOf(indices).ceilDiv(kSpan);
    deviceCall.sharedBytes = kSpan;
    return deviceCall;
  }

  DeviceCall describeInversion(Value rows) {
    DeviceCall deviceCall = describeIndices("invert_rows", rows);
    deviceCall.buffers.push_back(call.write(rows));
    return deviceCall;
  }

  DeviceCall describe(const GroupSums &sums) {
    int64_t groups = cast<GroupsType>(sums.table.getType()).getCount();
    return {.callee = "fold_groups",
            .header = "moe/fold_groups.cuh",
            .parameters = {number(kThreads), number(groups), number(sums.rowTilesPerGroupTile),
                           number(sums.columns), number(sums.offset), number(sums.groupStride)},
            .buffers = {read(sums.partials), read(sums.table), call.write(sums.result)},
            .ctas = builder.getAffineConstantExpr(groups * sums.columns).ceilDiv(kThreads)};
  }

  DeviceCall describe(PlanSendingOp op) {
    Shape buffer = getShape(op.getSources().getType());
    int64_t rows = getMaxElements(getShape(op.getPlaces().getType()));
    return describePlan(
        "plan_sending", op,
        {number(buffer[0].bound), columnsOf(op.getKept()), number(buffer[1].bound), number(rows)});
  }

  DeviceCall describe(PlanReceivingOp op) {
    Shape buffer = getShape(op.getSources().getType());
    DeviceCall deviceCall = describePlan(
        "plan_receiving", op,
        {number(buffer[0].bound), columnsOf(op.getGroupSizes()), number(buffer[1].bound)});
    deviceCall.sharedBytes = getStorage(op.getCounts().getType()).front().bytes;
    return deviceCall;
  }

  DeviceCall describe(PlanRingStepOp op) {
    Shape rows = getShape(op.getSees().getType());
    int64_t sequences = getColumns(op.getQueryEnds().getType()) / 2;
    DeviceCall deviceCall{
        .callee = "plan_ring_step",
        .header = "attention/ring_steps.cuh",
        .parameters = {number(kThreads), op.getSizeAttr(), op.getStepAttr(), number(rows[0].bound),
                       number(rows[1].bound), op.getKeyRowsAttr(), number(sequences)},
        .ctas = builder.getAffineConstantExpr(std::max(sequences, getMaxElements(rows)))
                    .ceilDiv(kThreads)};
    for (bool flag : {bool(op.getQueryOffsets()), bool(op.getQueryLengths()), op.getCausal(),
                      op.getGathers(), op.getCutsBatch()})
      deviceCall.parameters.push_back(builder.getBoolAttr(flag));
    // The rank also stands in for absent operands, which the routine does not read.
    for (Value list : {op.getRank(), op.getQueryLengths(), op.getKeyLengths(), op.getQueryOffsets(),
                       op.getKeyOffsets()})
      deviceCall.buffers.push_back(read(list ? list : op.getRank()));
    for (Value result : op.getResults())
      deviceCall.buffers.push_back(call.write(result));
    return deviceCall;
  }

  DeviceCall describe(OrderRunsOp op) {
    Value offsets = op.getOffsets(), sources = call.write(op.getSources());
    Attribute batch = number(getMaxRows(op.getSources().getType()));
    return {.callee = "order_runs",
            .header = "attention/ring_steps.cuh",
            .parameters = {number(kThreads), number(op.getSize()), batch, columnsOf(op.getPlaces()),
                           offsets ? columnsOf(offsets) : batch,
                           builder.getBoolAttr(bool(offsets))},
            .buffers = {offsets ? read(offsets) : sources, sources, call.write(op.getPlaces())},
            .ctas = elementsOf(op.getSources()).ceilDiv(kThreads)};
  }

  DeviceCall describe(SplitSeedOp op) {
    return describePlan("split_seed", op, {number(getColumns(op.getType()) / 2)});
  }

  DeviceCall describe(ScatterAddRowsOp op) {
    // Every CTA reads all the indices, so each takes many rows.
    constexpr int64_t kRows = 64;
    int64_t width = getAccessWidth(op.getUpdates());
    int64_t across = llvm::divideCeilSigned(getColumns(op.getType()), kThreads * width);
    return {.callee = "scatter_add_rows",
            .header = "core/scatter_add.cuh",
            .parameters = {number(kThreads), number(kRows), number(width), op.getRowsAttr(),
                           columnsOf(op), viewOf(op.getUpdates())},
            .buffers = {read(op.getUpdates()), read(op.getIndices()), call.write(op)},
            .sizes = {elementsOf(op.getIndices())},
            .ctas = rowsOf(op).ceilDiv(kRows) * across,
            .sharedBytes = 2 * kRows * sizeof(uint32_t)};
  }

  DeviceCall describe(SelectRowsOp op) {
    int64_t width = getAccessWidth(op.getInput());
    return {.callee = "select_rows",
            .header = "moe/dispatch.cuh",
            .parameters = {number(width), columnsOf(op), viewOf(op.getInput())},
            .buffers = {read(op.getInput()), read(op.getSources()), call.write(op)},
            .sizes = {rowsOf(op.getInput()), rowsOf(op)},
            .ctas = elementsOf(op).ceilDiv(kThreads * width)};
  }

  DeviceCall describe(ClearPaddingOp op) {
    int64_t width = getAccessWidth(op.getInput());
    return {.callee = "clear_padding",
            .header = "attention/clear_padding.cuh",
            .parameters = {number(kThreads), number(width), columnsOf(op), viewOf(op.getInput())},
            .buffers = {read(op.getInput()), read(op.getLengths()), call.write(op)},
            .sizes = {rowsOf(op), dims.getElements(getShape(op.getType())[1])},
            .ctas = elementsOf(op).ceilDiv(kThreads * width)};
  }

  DeviceCall describe(TokenPositionsOp op) {
    Shape shape = getShape(op.getType());
    return {.callee = "token_positions",
            .header = "attention/cache.cuh",
            .parameters = {number(kThreads)},
            .buffers = {read(op.getStarts()), read(op.getCounts()), call.write(op)},
            .sizes = {dims.getElements(shape[0]), dims.getElements(shape[1])},
            .ctas = elementsOf(op).ceilDiv(kThreads)};
  }

  DeviceCall describe(AppendRowsOp op) {
    int64_t width = getAccessWidth(op.getRows());
    Value cache = call.update(op.getCache(), op.getNewCache());
    Shape rows = getShape(op.getRows().getType());
    return {.callee = "append_rows",
            .header = "attention/cache.cuh",
            .parameters = {number(kThreads), number(width), columnsOf(op.getRows()),
                           viewOf(op.getRows()), number(op.getErrors() ? kBadIndices : 0)},
            .buffers = {cache, read(op.getRows()), read(op.getStarts()), read(op.getCounts()),
                        op.getErrors() ? call.update(op.getErrors(), op.getNewErrors()) : cache},
            .sizes = {dims.getElements(rows[0]), dims.getElements(rows[1]),
                      dims.getElements(getShape(op.getCache().getType())[1])},
            .ctas = elementsOf(op.getRows()).ceilDiv(kThreads * width),
            .moved = {op.getRows().getType(), op.getRows().getType()}};
  }

  void create(Operation *op, const DeviceCall &deviceCall) {
    auto all = llvm::to_vector(llvm::concat<Type>(op->getOperandTypes(), op->getResultTypes()));
    create(op->getLoc(), deviceCall.moved.empty() ? ArrayRef(all) : deviceCall.moved, deviceCall);
  }

  /// `moved` are the types of what it reads and writes.
  void create(Location loc, ArrayRef<Type> moved, const DeviceCall &deviceCall) {
    int64_t bytes = 0;
    for (Type type : moved)
      bytes += getStorage(type).front().bytes;

    DeviceCallOp::create(builder, loc, deviceCall.callee,
                         builder.getArrayAttr(deviceCall.parameters), deviceCall.buffers,
                         dims.getMap(deviceCall.sizes), dims.getMap(deviceCall.ctas),
                         deviceCall.threads, bytes, deviceCall.header, deviceCall.sharedBytes);
  }

private:
  template <class Op>
  DeviceCall describeScores(StringRef callee, Op op) {
    return {.callee = callee,
            .header = "moe/routing.cuh",
            .parameters = {builder.getBoolAttr(op.getScore() == Score::Sigmoid),
                           builder.getBoolAttr(op.getRenormalize()), columnsOf(op.getLogits()),
                           columnsOf(op.getExperts())},
            .sizes = {rowsOf(op.getLogits())},
            .ctas = rowsOf(op.getLogits()).ceilDiv(kWarps)};
  }

  DeviceCall describeIndices(StringRef callee, Value indices) {
    return {.callee = callee,
            .header = "moe/indices.cuh",
            .parameters = {number(kThreads)},
            .buffers = {read(indices)},
            .sizes = {elementsOf(indices)},
            .ctas = elementsOf(indices).ceilDiv(kThreads)};
  }

  /// An op of one operand and fixed sizes, with a thread for each element of its longest result.
  DeviceCall describePlan(StringRef callee, Operation *op, ArrayRef<Attribute> parameters) {
    DeviceCall deviceCall{.callee = callee,
                          .header = "moe/dispatch.cuh",
                          .parameters = llvm::to_vector(parameters),
                          .buffers = {read(op->getOperand(0))}};
    int64_t threads = 0;
    for (Value result : op->getResults()) {
      deviceCall.buffers.push_back(call.write(result));
      threads = std::max(threads, getMaxElements(getShape(result.getType())));
    }
    deviceCall.ctas = builder.getAffineConstantExpr(llvm::divideCeilSigned(threads, kThreads));
    return deviceCall;
  }

  /// A whole vector where each row of a matrix is made of aligned ones, or else one element.
  static int64_t getAccessWidth(Value matrix) {
    constexpr int64_t kVector = ScheduleAttr::kVectorColumns;
    View view = resolveView(matrix);
    return (view.offset | view.pitch | getColumns(matrix.getType())) % kVector == 0 ? kVector : 1;
  }

  Value read(Value value) { return call.read(resolveView(value).source); }
  Attribute number(int64_t value) { return builder.getI64IntegerAttr(value); }
  Attribute columnsOf(Value value) { return number(getColumns(value.getType())); }
  AffineExpr rowsOf(Value value) { return dims.getElements(getRowShape(value.getType())); }
  AffineExpr elementsOf(Value value) { return dims.getElements(getShape(value.getType())); }

  Attribute viewOf(Value value) {
    View view = resolveView(value);
    return builder.getDenseI64ArrayAttr({view.offset, view.pitch});
  }

  const ProgramDims &dims;
  CallBuilder &call;
  OpBuilder builder;
};

} // namespace

void kernel::addInversion(Value rows, const ProgramDims &dims, CallBuilder &call) {
  DeviceCallBuilder builder(dims, call);
  builder.create(rows.getLoc(), {rows.getType(), rows.getType()}, builder.describeInversion(rows));
}

void kernel::addCopyOfSeed(Value source, Value target, Type type, const ProgramDims &dims,
                           CallBuilder &call) {
  DeviceCallBuilder builder(dims, call);
  builder.create(source.getLoc(), {type, type}, builder.describeCopy(source, target, type));
}

void kernel::addGroupFold(const GroupSums &sums, const ProgramDims &dims, CallBuilder &call) {
  DeviceCallBuilder builder(dims, call);
  builder.create(sums.result.getLoc(), sums.partials.getType(), builder.describe(sums));
}

bool kernel::addDeviceCall(Operation *op, const ProgramDims &dims, CallBuilder &call) {
  return llvm::TypeSwitch<Operation *, bool>(op)
      .Case<PlanSendingOp, PlanReceivingOp, SplitSeedOp, SelectRowsOp, TransposeOp, UpdateScaleOp,
            RouteOp, RouteGradOp, SortByExpertOp, UnpermuteOp, PermutedDotOp, GroupTableOp,
            CheckIndicesOp, ClearPaddingOp, AppendRowsOp, TokenPositionsOp, ScatterAddRowsOp,
            PlanRingStepOp, OrderRunsOp>([&](auto known) {
        DeviceCallBuilder builder(dims, call);
        builder.create(op, builder.describe(known));
        return true;
      })
      .Default(false);
}
