// Verifiers of the te_kernel dialect.

#include "dialects/kernel/Ops.h"
#include "dialects/te/Scalar.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

static bool isIdentifier(StringRef name) {
  return !name.empty() && !llvm::isDigit(name.front()) &&
         llvm::all_of(name, [](char c) { return llvm::isAlnum(c) || c == '_'; });
}

static std::optional<uint64_t> getSegment(Operation *primitive) {
  return primitive->getParentOfType<TileProgramOp>().getSegment();
}

LogicalResult ScheduleAttr::verify(function_ref<InFlightDiagnostic()> emitError, int64_t tileRows,
                                   int64_t segmentColumns, int64_t segmentsPerCta,
                                   int64_t threadsPerRow, int64_t rowTeams, int64_t rowsPerThread,
                                   int64_t prefetch, int64_t occupancy, bool, int64_t chunks) {
  if (tileRows < 0 || prefetch < 0 ||
      std::min({segmentColumns, segmentsPerCta, threadsPerRow, rowTeams, rowsPerThread, occupancy,
                chunks}) < 1 ||
      std::max({tileRows, segmentColumns / chunks, segmentsPerCta, threadsPerRow, rowTeams,
                rowsPerThread, prefetch}) > (1 << 20))
    return emitError() << "a schedule's sizes are from 1 to 2^20; tile_rows and prefetch may be 0";
  if (threadsPerRow < 32 ? !llvm::isPowerOf2_64(threadsPerRow) : threadsPerRow % 32 != 0)
    return emitError() << threadsPerRow
                       << " threads per row are neither a power of two nor whole warps";
  if (int64_t threads = threadsPerRow * segmentsPerCta * rowTeams;
      threads % 32 != 0 || threads > 1024)
    return emitError() << "a CTA is whole warps of at most 1024 threads, not " << threads;
  if (tileRows % (rowTeams * rowsPerThread) != 0)
    return emitError() << "a tile of " << tileRows << " rows is not whole steps of "
                       << rowTeams * rowsPerThread;
  if (chunks > 1 && (tileRows != rowTeams * rowsPerThread || segmentsPerCta > 1 || prefetch > 0))
    return emitError() << "a schedule with chunks has one step of one segment, and no prefetch";
  return success();
}

LogicalResult ColumnMapAttr::verify(function_ref<InFlightDiagnostic()> emitError, int64_t first,
                                    int64_t repeat, int64_t period) {
  if (first < 0 || repeat < 1 || period < 0)
    return emitError() << "a column map has a positive repeat, and nothing negative";
  return success();
}

LogicalResult ScaleArrayAttr::verify(function_ref<InFlightDiagnostic()> emitError, Order,
                                     int64_t rows, int64_t columns, AffineMapAttr strides,
                                     int64_t row, int64_t column, int64_t offset) {
  if (std::min(rows, columns) < 1 || std::min({row, column, offset}) < 0)
    return emitError() << "blocks have positive sizes, and no negative position";
  if (strides.getValue().getNumResults() != 2 || strides.getValue().getNumDims() != 0)
    return emitError() << "blocks need two expressions of symbols for their strides";
  return success();
}

LogicalResult GatherAttr::verify(function_ref<InFlightDiagnostic()> emitError, AffineMapAttr rows,
                                 int64_t copies, int64_t row) {
  if (rows.getValue().getNumResults() != 1 || rows.getValue().getNumDims() != 0 || copies < 1 ||
      row < 0)
    return emitError() << "a gather needs one expression of symbols for its rows, at least one "
                          "copy, and no negative position";
  return success();
}

ScaleArrayAttr ScaleArrayAttr::transpose() const {
  Order order = getOrder();
  AffineMap strides = getStrides().getValue();
  if (order == Order::Compact)
    strides = strides.getSubMap({1, 0});
  else
    order = order == Order::Swizzled ? Order::SwizzledTransposed : Order::Swizzled;
  return get(getContext(), order, getColumns(), getRows(), AffineMapAttr::get(strides), getColumn(),
             getRow(), getOffset());
}

LogicalResult KernelOp::verifyRegions() {
  if (!isIdentifier(getSymName())) // C1
    return emitOpError("needs a name that is a C identifier");
  for (Type type : getBody()->getArgumentTypes())
    if (!isa<BufferType>(type) && !type.isInteger(1))
      return emitOpError("takes buffers and i1 flags, not ") << type;
  if (getBody()->empty()) // C2
    return emitOpError("has no tile program");
  if (MainloopOp gemm = getMainloop())
    return gemm.verifyTilePrograms();
  int64_t shared = 0;
  for (Operation &part : *getBody()) {
    int64_t threads = shared;
    if (auto deviceCall = dyn_cast<DeviceCallOp>(part))
      threads = deviceCall.getThreads();
    else if (!isa<TileProgramOp>(part))
      return part.emitOpError("must be inside a tile program");
    else if (ScheduleAttr schedule = cast<TileProgramOp>(part).getScheduleAttr())
      threads = schedule.getThreads();
    if (shared && threads != shared)
      return part.emitOpError() << "has " << threads << " threads in a kernel of " << shared;
    shared = threads;
  }
  return success();
}

static bool needsSegments(Operation *op) {
  return isa<RowReduceOp, TileRotateHalfOp, StorePerRowOp>(op);
}

static bool holdsWholeBlocks(TileProgramOp tileProgram, BlockAmaxOp max) {
  ScheduleAttr schedule = getSchedule(max);
  if (max.getRows() > 1 &&
      (schedule.getStepRows() % max.getRows() != 0 || schedule.getSegmentsPerCta() > 1))
    return false;
  bool isTransposed = max->getParentOp() != tileProgram;
  if (isTransposed && schedule.getSegmentColumns() % max.getColumns() != 0)
    return false;
  uint64_t segmentColumns = tileProgram.getScheduleAttr().getSegmentColumns();
  return segmentColumns % (isTransposed ? max.getRows() : max.getColumns()) == 0 ||
         segmentColumns >= tileProgram.getColumns();
}

static LogicalResult verifyScheduled(TileProgramOp tileProgram, Operation *op) {
  ScheduleAttr schedule = tileProgram.getScheduleAttr();
  auto store = dyn_cast<StoreOp>(op); // C3
  if (store && store.getTransposed() &&
      (!schedule.getTileRows() || schedule.getTileRows() % 16 != 0))
    return op->emitOpError("is transposed, which needs tile_rows to be a multiple of 16");
  auto sum = dyn_cast<ColumnReduceOp>(op);
  if (sum && !sum.getPartial() &&
      (schedule.getTileRows() || sum.getPeriod() != tileProgram.getColumns()))
    return op->emitOpError("spans several CTAs, so it must be partial");
  if (isa<TransposedOp>(op) && // C4
      (!schedule.getTileRows() || schedule.getTileRows() % 128 != 0 ||
       !tileProgram.hasAlignedVectors()))
    return op->emitOpError(
        "needs tile_rows to be a multiple of 128, and segments of whole vectors");
  if (auto max = dyn_cast<BlockAmaxOp>(op); max && !holdsWholeBlocks(tileProgram, max))
    return op->emitOpError("has blocks that the schedule cuts");
  if (schedule.getChunks() > 1 && (tileProgram.getGroups() || !canRunInChunks(op))) // C7
    return op->emitOpError("cannot run in chunks");
  return success();
}

LogicalResult TileProgramOp::verifyRegions() {
  if (getRows().getNumResults() != 1 || getRows().getNumDims() != 0) // C1
    return emitOpError("needs one expression of symbols for its rows");
  if (getSegment() && getColumns() % *getSegment() != 0)
    return emitOpError() << "cannot cut " << getColumns() << " columns into segments of "
                         << *getSegment();
  for (Operation &op : *getBody()) {
    if (op.getDialect() != (*this)->getDialect())
      return op.emitOpError("is no tile primitive");
    if (!getSegment() && needsSegments(&op)) // C2
      return op.emitOpError("needs a tile program with segments");
  }
  if (failed(verifyGroups(*this)))
    return failure();
  ScheduleAttr schedule = getScheduleAttr();
  if (!schedule)
    return success();
  if (auto segment = int64_t(getSegment().value_or(schedule.getSegmentColumns()));
      segment != schedule.getSegmentColumns())
    if (schedule.getSegmentColumns() % segment != 0 || segment % 8 != 0 ||
        llvm::any_of(*getBody(), llvm::IsaPred<RowReduceOp, StorePerRowOp>)) // C2
      return emitOpError() << "has segments of " << segment
                           << " but segment_columns = " << schedule.getSegmentColumns();
  WalkResult result = getBody()->walk<WalkOrder::PreOrder>(
      [&](Operation *op) { return WalkResult(verifyScheduled(*this, op)); });
  return failure(result.wasInterrupted());
}

LogicalResult TransposedOp::verifyRegions() {
  Type full = TileType::get(getContext(), Variation::Full);
  if (!llvm::equal(getBody()->getArgumentTypes(), ArrayRef(full))) // C1
    return emitOpError("needs a body whose argument is one full tile");
  for (Operation &op : *getBody()) {
    for (Value operand : op.getOperands()) {
      auto tile = dyn_cast<TileType>(operand.getType());
      if (tile && tile.getVariation() != Variation::Uniform &&
          operand.getParentBlock() != getBody())
        return op.emitOpError("uses a tile from outside the transposed body that is not uniform");
    }
    auto load = dyn_cast<LoadOp>(op); // C2
    auto store = dyn_cast<StoreOp>(op);
    if (op.getDialect() != (*this)->getDialect() || needsSegments(&op) ||
        isa<ColumnReduceOp, StoreScalarOp, TableOp, ColumnIndexOp, RowIndexOp>(op) ||
        (store && store.getTransposed()) ||
        (load && load.getType().getVariation() != Variation::Uniform))
      return op.emitOpError("cannot be in a transposed body");
  }
  return success();
}

static bool isParameter(Attribute parameter) {
  if (auto members = dyn_cast<DictionaryAttr>(parameter))
    return llvm::all_of(members, [](NamedAttribute member) {
      return isIdentifier(member.getName()) &&
             isa<IntegerAttr, FloatAttr, TypeAttr>(member.getValue());
    });
  return isa<IntegerAttr, FloatAttr, TypeAttr, DenseI64ArrayAttr, DenseF32ArrayAttr>(parameter);
}

LogicalResult DeviceCallOp::verify() {
  auto [folder, file] = getHeader().split('/');
  if (!isIdentifier(getCallee()) || !isIdentifier(folder) || !file.consume_back(".cuh") || // C1
      !isIdentifier(file))
    return emitOpError("needs a callee that is a C identifier, and a header FOLDER/NAME.cuh");
  if (getCtas().getNumResults() != 1)
    return emitOpError("needs one expression for its CTAs");
  for (Attribute parameter : getParameters()) // C2
    if (!isParameter(parameter))
      return emitOpError("cannot pass ") << parameter << " as a template parameter";
  SmallVector<TensorMapAttr> maps = listTensorMaps();
  if (maps.size() > getBuffers().size() || llvm::any_of(maps, [](TensorMapAttr map) { // C3
        return map.getRows().getValue().getNumResults() != 1;
      }))
    return emitOpError("needs a buffer and one expression of rows for each tensor map");
  if ((getPersistent() || !maps.empty()) && !llvm::hasSingleElement(*(*this)->getBlock())) // C4
    return emitOpError("is persistent or has tensor maps, so it must be alone in its kernel");
  if (maps.size() + getTrailing() > getBuffers().size()) // C5
    return emitOpError("has more tensor maps and trailing buffers than buffers");
  if (getFunction().empty())
    return success();
  Block &body = getFunction().front();
  if (getParameters().empty() || !isa<DictionaryAttr>(getParameters()[0]) || body.empty() ||
      !isa<YieldOp>(body.back()))
    return emitOpError("needs a dictionary for its function, and a te.yield at the end of that");
  return verifyScalarOps(body);
  return success();
}

SmallVector<Type, 2> kernel::getArgumentTypes(Type valueType) {
  if (!isa<RankedTensorType, QuantizedType, GroupsType>(valueType))
    return {valueType};
  return llvm::map_to_vector<2>(getStorage(valueType), [](const Storage &storage) -> Type {
    return BufferType::get(storage.elementType);
  });
}

LogicalResult CallOp::verify() {
  if (getTied().size() != getNumResults()) // C1
    return emitOpError() << "has " << getNumResults() << " results but " << getTied().size()
                         << " entries in `tied`";
  for (auto [result, input] : llvm::enumerate(getTied()))
    if (input != -1 && (uint64_t(input) >= getNumOperands() ||
                        getOperand(input).getType() != getResult(result).getType()))
      return emitOpError() << "ties result " << result << " to no input of its type";
  for (int64_t result : getZeroed()) // C2
    if (uint64_t(result) >= getNumResults() || getTied()[result] != -1)
      return emitOpError() << "zeroes " << result << ", which is no untied result";
  return success();
}

LogicalResult CallOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto callee = symbols.lookupNearestSymbolFrom<KernelOp>(*this, getCalleeAttr());
  if (!callee)
    return emitOpError() << "names no kernel: " << getCalleeAttr();
  SmallVector<Type> expected; // C3
  for (Type type : getOperandTypes())
    expected.append(getArgumentTypes(type));
  for (auto [type, input] : llvm::zip(getResultTypes(), getTied()))
    if (input == -1)
      expected.append(getArgumentTypes(type));
  if (!llvm::equal(expected, callee.getBody()->getArgumentTypes()))
    return emitOpError() << "passes " << expected << ", which " << getCalleeAttr()
                         << " does not take";
  return success();
}

LogicalResult TableOp::verify() {
  if (getValues().empty() || getColumnMap().getPeriod() != std::ssize(getValues())) // C1
    return emitOpError() << "has " << getValues().size() << " values for a period of "
                         << getColumnMap().getPeriod();
  return success();
}

LogicalResult RowIndexOp::verify() {
  if (getSizes().getNumResults() != 2 || getSizes().getNumDims() != 0) // C1
    return emitOpError("needs two expressions of symbols for its sizes");
  return success();
}

LogicalResult ColumnReduceOp::verify() {
  if (getGroupStride() != 0 && getKind() != Reduction::Sum) // C1
    return emitOpError("takes only sums of groups");
  return success();
}

LogicalResult LoadOp::verify() {
  if (bool(getSources()) != bool(getGather()) || // C1
      (getSources() && (getRowStride() == 0 || getColumnMap() || getGrouped())))
    return emitOpError("gathers only with both sources and a row stride, and no other addressing");
  if (getGroupStride() != 0 && getRowStride() != 0) // C2
    return emitOpError("cannot have both a row stride and a group stride");
  if (getColumnMap() && getColumnStride() != 1) // C3
    return emitOpError("maps columns only with a column stride of 1");
  return success();
}

static size_t getArity(Function function) {
  switch (function) {
  case Function::IfGreater:
  case Function::DelayedScale:
    return 4;
  case Function::Fma:
  case Function::Select:
    return 3;
  case Function::Add:
  case Function::Sub:
  case Function::Mul:
  case Function::Div:
  case Function::Min:
  case Function::Max:
  case Function::PowerOfTwoQuotient:
  case Function::RoundAtRandom:
  case Function::Minimum:
  case Function::Maximum:
  case Function::Pow:
  case Function::QuickDiv:
  case Function::AddI:
  case Function::SubI:
  case Function::MulI:
  case Function::MinI:
  case Function::MaxI:
  case Function::And:
  case Function::Or:
  case Function::Xor:
    return 2;
  default:
    return 1;
  }
}

LogicalResult ComputeOp::verify() {
  if (getInputs().size() != getArity(getFunction())) // C1
    return emitOpError() << stringifyFunction(getFunction()) << " takes " << getArity(getFunction())
                         << " inputs, not " << getInputs().size();
  return success();
}

LogicalResult TileRotateHalfOp::verify() {
  if (getSpan() % (2 * getDistance()) != 0 || getSpan() > getSegment(*this).value_or(getSpan()))
    return emitOpError("needs a span of whole pairs that fits in the segment"); // C1
  return success();
}

LogicalResult RehearseOp::verify() {
  for (Value state : {Value(getScale()), Value(getNewest())}) // C1
    if (state && (!state.getDefiningOp<LoadOp>() ||
                  cast<TileType>(state.getType()).getVariation() != Variation::Uniform))
      return emitOpError("needs uniform loads for the state of its slot");
  return success();
}

LogicalResult RandomOp::verify() {
  if (getTransposed() != isa<TransposedOp>((*this)->getParentOp())) // C1
    return emitOpError("must be marked `transposed` in a transposed body, and only there");
  return success();
}

LogicalResult BlockAmaxOp::verify() {
  bool isColumn = getColumns() == 1 && getRows() > 1; // C1
  if (!llvm::isPowerOf2_64(getRows()) || !llvm::isPowerOf2_64(getColumns()) ||
      (getColumns() < 8 && !isColumn) || getColumns() > 256)
    return emitOpError("needs blocks whose sizes are powers of two, with 8 to 256 columns or "
                       "down a single one");
  if (isColumn && isa<TransposedOp>((*this)->getParentOp()))
    return emitOpError("cannot lie down a column of a transposed body");
  return success();
}

LogicalResult StoreOp::verify() {
  Type element = getBuffer().getType().getElementType();
  unsigned bits = element.isIntOrFloat() ? element.getIntOrFloatBitWidth() : 64;
  if ((getTransposed() && bits != 8) || (getPadded() && bits > 8) ||
      ((getTransposed() || getPadded()) && getPitch() % 16 != 0)) // C1
    return emitOpError("transposes only FP8, and pads only codes, with a pitch that 16 divides");
  if (getFilled() && (!getGrouped() || getTransposed() || bits != 8)) // C2
    return emitOpError("fills only grouped FP8 that is not transposed");
  return success();
}

LogicalResult StoreScalarOp::verify() {
  if (getValue().getType().getVariation() != Variation::Uniform) // C1
    return emitOpError("needs a uniform value");
  return success();
}
