#include "AttentionCalls.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

bool kernel::variesAlong(Value capture, CaptureAxis axis) {
  return getShape(capture.getType())[axis] != Dim{1};
}

/// A bit for each dimension along which it varies.
static int64_t getVariation(Value capture) {
  int64_t bits = 0;
  for (CaptureAxis axis : {kBatchAxis, kHeadAxis, kQueryAxis, kKeyAxis})
    bits |= int64_t(variesAlong(capture, axis)) << axis;
  return bits;
}

static bool needsTermsForQueries(ArrayRef<Value> captureGrads) {
  return llvm::any_of(captureGrads, [](Value grad) { return variesAlong(grad, kQueryAxis); });
}

NamedAttrList AttentionOperands::getConstants(IntegerType index) const {
  Builder builder(config.getContext());
  NamedAttrList constants;
  // A window that reaches past every token is open, and could overflow an index.
  int64_t tokens = getMaxRows(query.getType()) + getMaxRows(key.getType());
  auto getReach = [&](int64_t window) { return window < tokens ? window : -1; };
  float rate = config.getDropoutRate();
  for (auto [name, number] : std::initializer_list<std::pair<StringRef, int64_t>>{
           {"heads", config.getHeads()},
           {"kv_heads", config.getKvHeads()},
           {"key_size", shape.keySize},
           {"value_size", shape.valueSize},
           {"left", getReach(config.getWindowLeft())},
           {"right", getReach(config.getRightReach())},
           {"trained", std::ssize(captureGrads)},
           {"threshold", std::lround(rate * 65536)}})
    constants.set(name, builder.getI64IntegerAttr(number));
  constants.set("bottom_right", builder.getBoolAttr(config.getBottomRight()));
  constants.set("modifies_scores", builder.getBoolAttr(scores));
  constants.set("masks", builder.getBoolAttr(mask));
  constants.set("terms_for_queries", builder.getBoolAttr(needsTermsForQueries(captureGrads)));
  constants.set("packed", builder.getBoolAttr(bool(queryOffsets)));
  constants.set("has_lengths", builder.getBoolAttr(bool(queryLengths)));
  constants.set("scale", builder.getF32FloatAttr(config.getScaleFor(shape.keySize)));
  constants.set("kept_factor", builder.getF32FloatAttr(1 / (1 - rate)));
  constants.set("element", TypeAttr::get(getElementType(query.getType())));
  constants.set("index", TypeAttr::get(index));
  return constants;
}

ArrayAttr AttentionOperands::getParameters(const NamedAttrList &constants,
                                           ArrayRef<Attribute> others) const {
  Builder builder(config.getContext());
  SmallVector<Attribute> parameters = {
      constants.getDictionary(config.getContext()),
      builder.getDenseI64ArrayAttr(llvm::map_to_vector(captures, getVariation))};
  llvm::append_range(parameters, others);
  return builder.getArrayAttr(parameters);
}

void AttentionOperands::addRegions(DeviceCallOp call) const {
  if (!scores && !mask)
    return;
  Block &both = call.getFunction().emplaceBlock();
  auto builder = OpBuilder::atBlockEnd(&both);
  both.addArgument(builder.getF32Type(), call.getLoc());
  for (Value argument : mask ? mask->getArguments() : scores->getArguments().drop_front())
    both.addArgument(argument.getType(), argument.getLoc());
  SmallVector<Value> yielded;
  for (Block *body : {mask, scores}) {
    if (!body)
      continue;
    IRMapping copies;
    copies.map(body->getArguments(), both.getArguments().take_back(body->getNumArguments()));
    for (Operation &scalar : body->without_terminator())
      builder.clone(scalar, copies);
    for (Value result : body->back().getOperands())
      yielded.push_back(copies.lookup(result));
  }
  YieldOp::create(builder, call.getLoc(), yielded);
  call.setTrailing(captures.size());
}

RankedTensorType AttentionOperands::getTermsType() const {
  return getTensorType({shape.batch, Dim{std::ssize(captureGrads) * config.getHeads()},
                        needsTermsForQueries(captureGrads) ? shape.queries : Dim{1}, shape.keys},
                       Float32Type::get(config.getContext()));
}

void AttentionOperands::createSumOfTerms(OpBuilder &builder, Location location,
                                         const ProgramDims &dims, size_t index, Value termsBuffer,
                                         Value gradBuffer) const {
  constexpr int64_t kThreads = 256, kWarp = 32;
  Value grad = captureGrads[index];
  ArrayAttr parameters = builder.getArrayAttr(
      {getConstants(builder.getI64Type()).getDictionary(builder.getContext()),
       builder.getI64IntegerAttr(int64_t(index)), builder.getI64IntegerAttr(getVariation(grad)),
       builder.getI64IntegerAttr(kThreads)});
  AffineExpr ctas = dims.getElements(getShape(grad.getType()))
                        .ceilDiv(variesAlong(grad, kKeyAxis) ? kThreads : kThreads / kWarp);
  int64_t bytes = getStorage(getTermsType()).front().bytes / std::ssize(captureGrads) +
                  getStorage(grad.getType()).front().bytes;
  DeviceCallOp::create(builder, location, "sum_capture_terms", parameters,
                       ValueRange{termsBuffer, gradBuffer}, getSizes(dims), dims.getMap(ctas),
                       kThreads, bytes, "attention/capture_grads.cuh");
}

AffineExpr AttentionOperands::countSlots(const ProgramDims &dims, Value tokens,
                                         int64_t tileRows) const {
  // Each sequence may have a partial tile, and so may the rows after the last offset.
  AffineExpr sequences = queryOffsets ? dims.getElements(getShape(queryOffsets.getType())) + 1
                                      : dims.getElements(shape.batch);
  return dims.getElements(getRowShape(tokens.getType())).ceilDiv(tileRows) + sequences;
}

AffineMap AttentionOperands::getSizes(const ProgramDims &dims) const {
  return dims.getMap({dims.getElements(shape.batch), dims.getElements(shape.queries),
                      dims.getElements(shape.keys),
                      queryOffsets ? dims.getElements(getShape(queryOffsets.getType()))
                                   : getAffineConstantExpr(0, config.getContext())});
}
