// te.map: its syntax, its broadcasts and its body.

#include "dialects/te/Scalar.h"
#include "dialects/te/Verify.h"

using namespace mlir;
using namespace mlir::te;

ParseResult MapOp::parse(OpAsmParser &parser, OperationState &result) {
  SmallVector<OpAsmParser::Argument> arguments;
  SmallVector<OpAsmParser::UnresolvedOperand> operands;
  FunctionType type;
  SMLoc start = parser.getCurrentLocation();
  if (parser.parseAssignmentList(arguments, operands) ||
      parser.parseOptionalAttrDict(result.attributes) || parser.parseColonType(type) ||
      parser.resolveOperands(operands, type.getInputs(), start, result.operands))
    return failure();
  for (auto [argument, input] : llvm::zip_equal(arguments, type.getInputs()))
    argument.type = isa<RankedTensorType>(input) ? getScalarType(input) : input;
  result.addTypes(type.getResults());
  return parser.parseRegion(*result.addRegion(), arguments);
}

void MapOp::print(OpAsmPrinter &printer) {
  printer << " (";
  llvm::interleaveComma(llvm::zip(getBody()->getArguments(), getInputs()), printer, [&](auto pair) {
    printer << std::get<0>(pair) << " = " << std::get<1>(pair);
  });
  printer << ")";
  printer.printOptionalAttrDict((*this)->getAttrs());
  printer << " : ";
  printer.printFunctionalType(*this);
  printer << " ";
  printer.printRegion(getRegion(), /*printEntryBlockArgs=*/false);
}

/// Opaque if `operand` cannot be broadcast to `result`.
static Mapping getBroadcast(ArrayRef<Dim> operand, ArrayRef<Dim> result) {
  if (operand.empty())
    return Mapping::Scalar;
  if (operand == result)
    return Mapping::Full;
  if (result.empty() || !operand.back().isFixed() || !result.back().isFixed() ||
      result.back().bound % operand.back().bound != 0)
    return Mapping::Opaque;
  if (operand.drop_back() == result.drop_back())
    return Mapping::PerRow;
  return operand.size() == 1 ? Mapping::PerColumn : Mapping::Opaque;
}

Mapping MapOp::getOperandMapping(OpOperand &operand) {
  return getBroadcast(getShape(operand.get()), getShape(getResult(0)));
}

Mapping MapOp::getResultMapping(OpResult result) {
  return getShape(result).empty() ? Mapping::Scalar : Mapping::Full;
}

LogicalResult MapOp::inferReturnTypes(MLIRContext *context, std::optional<Location> location,
                                      Adaptor op, SmallVectorImpl<Type> &types) {
  if (op.getRegions().size() != 1 || op.getRegion().empty() || op.getRegion().front().empty())
    return emitOptionalError(location, "a te.map without a body needs the types of its results");
  if (failed(verifyBoundedTensors(location.value_or(UnknownLoc::get(context)), op.getInputs())))
    return failure();
  Shape largest;
  for (Value input : op.getInputs()) {
    Shape shape = getShape(input);
    if (shape.empty())
      continue;
    Dim columns = largest.empty() || largest.back().bound < shape.back().bound ? shape.back()
                                                                               : largest.back();
    if (shape.size() > largest.size())
      largest = shape;
    largest.back() = columns;
  }
  for (Type type : op.getRegion().front().back().getOperandTypes())
    types.push_back(getTensorType(largest, type));
  return success();
}

bool MapOp::isCompatibleReturnTypes(TypeRange inferred, TypeRange stated) {
  return llvm::all_of_zip(inferred, stated, [](Type least, Type type) {
    return getScalarType(least) == getScalarType(type) &&
           getBroadcast(getShape(least), getShape(type)) != Mapping::Opaque;
  });
}

static bool isScalarType(Type type) {
  return type.isF32() || type.isSignlessInteger(32) || type.isSignlessInteger(1);
}

/// Bodies hold an `i1` as 0 or 1, where these ops would take it as 0 or -1, or wrap around.
static bool needsWideIntegers(Operation *op, ScalarKind kind) {
  using enum ScalarKind;
  return llvm::is_contained({AddI, SubI, MulI, MaxSI, MinSI, SIToFP}, kind) ||
         (kind == Compare && Comparison(op).isSigned);
}

/// C4
static LogicalResult verifyScalarOp(Operation &op) {
  std::optional<ScalarKind> kind = getScalarKind(&op);
  if (!kind)
    return op.emitOpError("cannot be in a te.map; the reference of te.map lists the ops that can");
  for (Type type : llvm::concat<Type>(op.getOperandTypes(), op.getResultTypes()))
    if (!isScalarType(type))
      return op.emitOpError() << "has the type " << type
                              << ", but a te.map computes in f32, i32 and i1; to round, give the "
                                 "map a narrower result";
  if (op.getNumOperands() > 0 && op.getOperand(0).getType().isInteger(1) &&
      needsWideIntegers(&op, *kind))
    return op.emitOpError("takes no i1 in a te.map; widen it with arith.extui first");
  return success();
}

LogicalResult MapOp::verify() {
  // C1
  if (getNumResults() == 0)
    return emitOpError("needs at least one result");
  if (failed(verifyBounded(*this)))
    return failure();
  Shape shape = getShape(getResult(0));
  for (Value result : getResults().drop_front())
    if (failed(expectShape(*this, "a result", result, shape, "that of the first")))
      return failure();
  // C2
  for (OpOperand &operand : (*this)->getOpOperands())
    if (getOperandMapping(operand) == Mapping::Opaque)
      return emitOpError() << "operand #" << operand.getOperandNumber() << " has shape "
                           << describe(getShape(operand.get())) << ", which cannot be broadcast to "
                           << describe(shape)
                           << "; a value for each row needs a last dimension of 1, which "
                              "te.reshape adds";
  // C3
  auto expectScalars = [&](TypeRange found, TypeRange tensors, StringRef verb) -> LogicalResult {
    auto expected = llvm::map_to_vector(tensors, getScalarType);
    if (llvm::equal(found, expected))
      return success();
    return emitOpError() << "has a body that " << verb << " (" << found << "), but needs one that "
                         << verb << " (" << expected << ")";
  };
  if (getBody()->empty() || !isa<YieldOp>(getBody()->back()))
    return emitOpError("needs a body that ends in a te.yield");
  return success(
      succeeded(expectScalars(getBody()->getArgumentTypes(), getOperandTypes(), "takes")) &&
      succeeded(expectScalars(getYielded().getTypes(), getResultTypes(), "yields")));
}

LogicalResult te::verifyScalarOps(Block &body) {
  return success(llvm::all_of(body.without_terminator(),
                              [](Operation &op) { return succeeded(verifyScalarOp(op)); }));
}

LogicalResult MapOp::verifyRegions() { return verifyScalarOps(*getBody()); }

/// Drops unused results and operands, which would otherwise be computed, loaded or saved.
LogicalResult MapOp::canonicalize(MapOp op, PatternRewriter &rewriter) {
  BitVector unusedOperands, unusedResults;
  for (Value argument : op.getBody()->getArguments())
    unusedOperands.push_back(argument.use_empty());
  for (Value result : op.getResults())
    unusedResults.push_back(result.use_empty());
  if (unusedResults.all() || (unusedOperands.none() && unusedResults.none()))
    return failure();
  auto used = llvm::filter_to_vector(ValueRange(op.getResults()),
                                     [](Value result) { return !result.use_empty(); });
  auto smaller = MapOp::create(rewriter, op.getLoc(), ValueRange(used).getTypes(), op.getInputs(),
                               op->getAttrs());
  rewriter.inlineRegionBefore(op.getRegion(), smaller.getRegion(), smaller.getRegion().end());
  smaller->eraseOperands(unusedOperands);
  smaller.getBody()->eraseArguments(unusedOperands);
  smaller.getBody()->back().eraseOperands(unusedResults);
  rewriter.replaceAllUsesWith(used, smaller.getResults());
  rewriter.eraseOp(op);
  return success();
}
