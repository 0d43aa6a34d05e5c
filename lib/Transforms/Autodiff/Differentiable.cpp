#include "Differentiable.h"

#include "te/Transforms/Passes.h"

using namespace mlir;
using namespace mlir::te;

#include "lib/Transforms/Autodiff/Differentiable.cpp.inc"

void te::registerGradientRules(DialectRegistry &registry) {
  registry.addExtension(+[](MLIRContext *context, TEDialect *) {
    attachLayerRules(*context);
    attachMapRule(*context);
    attachPrimitiveRules(*context);
  });
}

void te::backpropagate(ImplicitLocOpBuilder &builder, Operation *op, const Activity &activity,
                       Gradients &gradients) {
  builder.setLoc(op->getLoc());
  Block::iterator end = builder.getInsertionPoint();
  Operation *before = end->getPrevNode();
  auto grads = llvm::map_to_vector(op->getResults(), [&](Value result) {
    return activity.isActive(result) ? gradients.sum(builder, result) : Value();
  });
  if (llvm::all_of(grads, std::logical_not()))
    return;
  cast<DifferentiableOpInterface>(op).backpropagate({builder, activity, gradients, grads});

  auto label = op->getAttrOfType<StringAttr>(kLabelAttr);
  if (!label)
    return;
  for (Operation *built = end->getPrevNode(); built != before; built = built->getPrevNode())
    built->setAttr(kLabelAttr, builder.getStringAttr(label.getValue() + "_grad"));
}
