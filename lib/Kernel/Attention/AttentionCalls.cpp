#include "AttentionCalls.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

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
           {"threshold", std::lround(rate * 65536)}})
    constants.set(name, builder.getI64IntegerAttr(number));
  constants.set("bottom_right", builder.getBoolAttr(config.getBottomRight()));
  constants.set("modifies_scores", builder.getBoolAttr(scores));
  constants.set("packed", builder.getBoolAttr(bool(queryOffsets)));
  constants.set("has_lengths", builder.getBoolAttr(bool(queryLengths)));
  constants.set("scale", builder.getF32FloatAttr(config.getScaleFor(shape.keySize)));
  constants.set("kept_factor", builder.getF32FloatAttr(1 / (1 - rate)));
  constants.set("element", TypeAttr::get(getElementType(query.getType())));
  constants.set("index", TypeAttr::get(index));
  return constants;
}

ArrayAttr AttentionOperands::getParameters(const NamedAttrList &constants) const {
  // For each capture, a bit for each dimension along which it varies.
  auto variations = llvm::map_to_vector(captures, [](Value capture) {
    int64_t bits = 0;
    for (auto [axis, dim] : llvm::enumerate(getShape(capture.getType())))
      bits |= int64_t(dim != Dim{1}) << axis;
    return bits;
  });
  Builder builder(config.getContext());
  return builder.getArrayAttr(
      {constants.getDictionary(config.getContext()), builder.getDenseI64ArrayAttr(variations)});
}

void AttentionOperands::addScores(DeviceCallOp call) const {
  if (!scores)
    return;
  IRMapping copies;
  scores->getParent()->cloneInto(&call.getFunction(), copies);
  call.setTrailing(captures.size());
}

AffineMap AttentionOperands::getSizes(const ProgramDims &dims) const {
  return dims.getMap({dims.getElements(shape.batch), dims.getElements(shape.queries),
                      dims.getElements(shape.keys),
                      queryOffsets ? dims.getElements(getShape(queryOffsets.getType()))
                                   : getAffineConstantExpr(0, config.getContext())});
}
