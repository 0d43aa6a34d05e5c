// Verifiers and result types of the te_kernel dialect.

#include "dialects/kernel/Ops.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

static bool isIdentifier(StringRef name) {
  return !name.empty() && !llvm::isDigit(name.front()) &&
         llvm::all_of(name, [](char c) { return llvm::isAlnum(c) || c == '_'; });
}

static std::optional<uint64_t> getSegment(Operation *primitive) {
  return cast<SectionOp>(primitive->getParentOp()).getSegment();
}

LogicalResult ScheduleAttr::verify(function_ref<InFlightDiagnostic()> emitError, int64_t band,
                                   int64_t run, int64_t runs, int64_t lanes, int64_t groups,
                                   int64_t rows, int64_t prefetch, int64_t occupancy, bool) {
  if (band < 0 || prefetch < 0 || std::min({run, runs, lanes, groups, rows, occupancy}) < 1 ||
      std::max({band, run, runs, lanes, groups, rows}) > (1 << 20))
    return emitError() << "a schedule's sizes are from 1 to 2^20; band and prefetch may be 0";
  if (lanes < 32 ? !llvm::isPowerOf2_64(lanes) : lanes % 32 != 0)
    return emitError() << lanes << " lanes are neither a power of two nor whole warps";
  if (int64_t threads = lanes * runs * groups; threads % 32 != 0 || threads > 1024)
    return emitError() << "a block is whole warps of at most 1024 threads, not " << threads;
  if (band % (groups * rows) != 0)
    return emitError() << "a band of " << band << " rows is not whole steps of " << groups * rows;
  return success();
}

LogicalResult KernelOp::verifyRegions() {
  if (!isIdentifier(getSymName())) // C1
    return emitOpError("needs a name that is a C identifier");
  for (Type type : getBody()->getArgumentTypes())
    if (!isa<BufferType>(type) && !type.isInteger(1))
      return emitOpError("takes buffers and i1 flags, not ") << type;
  if (getBody()->empty()) // C2
    return emitOpError("has no section");
  int64_t shared = 0;
  for (Operation &part : *getBody()) {
    int64_t threads = shared;
    if (auto routine = dyn_cast<RoutineOp>(part))
      threads = routine.getThreads();
    else if (!isa<SectionOp>(part))
      return part.emitOpError("must be inside a section");
    else if (ScheduleAttr schedule = cast<SectionOp>(part).getScheduleAttr())
      threads = schedule.getThreads();
    if (shared && threads != shared)
      return part.emitOpError() << "has " << threads << " threads in a kernel of " << shared;
    shared = threads;
  }
  return success();
}

LogicalResult SectionOp::verifyRegions() {
  if (getRows().getNumResults() != 1 || getRows().getNumDims() != 0) // C1
    return emitOpError("needs one expression of symbols for its rows");
  if (getSegment() && getColumns() % *getSegment() != 0)
    return emitOpError() << "cannot cut " << getColumns() << " columns into segments of "
                         << *getSegment();
  ScheduleAttr schedule = getScheduleAttr();
  if (schedule && getSegment() && schedule.getRun() != int64_t(*getSegment())) // C2
    return emitOpError() << "has segments of " << *getSegment() << " but runs of "
                         << schedule.getRun();
  for (Operation &op : *getBody()) {
    if (op.getDialect() != (*this)->getDialect())
      return op.emitOpError("is no tile primitive");
    auto load = dyn_cast<LoadOp>(op);
    if (!getSegment() && (isa<RowSumOp, PairOp, TableOp>(op) || (load && load.getPeriodic())))
      return op.emitOpError("needs a section with segments"); // C2
    if (!schedule)
      continue;
    auto store = dyn_cast<StoreOp>(op); // C3
    if (store && store.getTransposed() && (!schedule.getBand() || schedule.getBand() % 16 != 0))
      return op.emitOpError("is transposed, which needs a band that is a multiple of 16");
    auto sum = dyn_cast<SumColumnsOp>(op);
    if (sum && !sum.getPartial() && (schedule.getBand() || sum.getPeriod() != getColumns()))
      return op.emitOpError("spans several blocks, so it must be partial");
  }
  return success();
}

LogicalResult RoutineOp::verify() {
  if (!isIdentifier(getCallee()) || !isIdentifier(getHeader().value_or(getCallee()))) // C1
    return emitOpError("needs a callee and a header that are C identifiers");
  if (getBlocks().getNumResults() != 1)
    return emitOpError("needs one expression for its blocks");
  for (Attribute parameter : getParameters()) // C2
    if (!isa<IntegerAttr, FloatAttr, TypeAttr, DenseI64ArrayAttr, DenseF32ArrayAttr>(parameter))
      return emitOpError("cannot pass ") << parameter << " as a template parameter";
  return success();
}

SmallVector<Type, 2> kernel::getArgumentTypes(Type valueType) {
  if (!isa<RankedTensorType, QuantizedType>(valueType))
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
  if (getSegment(*this) && getValues().size() != *getSegment(*this)) // C1
    return emitOpError() << "has " << getValues().size() << " values for a segment of "
                         << *getSegment(*this);
  return success();
}

static size_t getArity(Function function) {
  switch (function) {
  case Function::IfGreater:
    return 4;
  case Function::Fma:
    return 3;
  case Function::Add:
  case Function::Sub:
  case Function::Mul:
  case Function::Div:
  case Function::Min:
  case Function::Max:
    return 2;
  default:
    return 1;
  }
}

LogicalResult ComputeOp::verify() {
  if (getInputs().size() != getArity(getFunction())) // C1
    return emitOpError() << stringifyFunction(getFunction()) << " takes "
                         << getArity(getFunction()) << " inputs, not " << getInputs().size();
  return success();
}

LogicalResult PairOp::verify() {
  if (getSpan() % (2 * getDistance()) != 0 || getSpan() > getSegment(*this).value_or(getSpan()))
    return emitOpError("needs a span of whole pairs that fits in the segment"); // C1
  return success();
}

LogicalResult StoreOp::verify() {
  bool bytes = getElementBytes(getBuffer().getType().getElementType()) == 1;
  if ((getTransposed() || getPadded()) && (!bytes || getPitch() % 16 != 0)) // C1
    return emitOpError("transposes or pads only one-byte elements with a pitch that 16 divides");
  return success();
}

LogicalResult StoreScalarOp::verify() {
  if (getValue().getType().getVariation() != Variation::Uniform) // C1
    return emitOpError("needs a uniform value");
  return success();
}

static LogicalResult inferAs(SmallVectorImpl<Type> &types, MLIRContext *context, bool byRow,
                             bool byColumn) {
  types.push_back(TileType::getVarying(context, byRow, byColumn));
  return success();
}

static bool variesByRow(Value tile) { return cast<TileType>(tile.getType()).variesByRow(); }
static bool variesByColumn(Value tile) { return cast<TileType>(tile.getType()).variesByColumn(); }

LogicalResult ConstantOp::inferReturnTypes(MLIRContext *context, std::optional<Location>, Adaptor,
                                           SmallVectorImpl<Type> &types) {
  return inferAs(types, context, false, false);
}

LogicalResult TableOp::inferReturnTypes(MLIRContext *context, std::optional<Location>, Adaptor,
                                        SmallVectorImpl<Type> &types) {
  return inferAs(types, context, false, true);
}

LogicalResult LoadOp::inferReturnTypes(MLIRContext *context, std::optional<Location>, Adaptor op,
                                       SmallVectorImpl<Type> &types) {
  return inferAs(types, context, op.getRowStride() != 0, op.getColumnStride() != 0);
}

LogicalResult ComputeOp::inferReturnTypes(MLIRContext *context, std::optional<Location>, Adaptor op,
                                          SmallVectorImpl<Type> &types) {
  return inferAs(types, context, llvm::any_of(op.getInputs(), variesByRow),
                 llvm::any_of(op.getInputs(), variesByColumn));
}

LogicalResult RowSumOp::inferReturnTypes(MLIRContext *context, std::optional<Location>, Adaptor op,
                                         SmallVectorImpl<Type> &types) {
  types.append(op.getInputs().size(), TileType::get(context, Variation::PerRow));
  return success();
}

LogicalResult PairOp::inferReturnTypes(MLIRContext *context, std::optional<Location>, Adaptor,
                                       SmallVectorImpl<Type> &types) {
  return inferAs(types, context, true, true);
}

LogicalResult RandomOp::inferReturnTypes(MLIRContext *context, std::optional<Location>, Adaptor,
                                         SmallVectorImpl<Type> &types) {
  return inferAs(types, context, true, true);
}
