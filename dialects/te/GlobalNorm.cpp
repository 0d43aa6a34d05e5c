#include "dialects/te/GlobalNorm.h"

#include "dialects/te/Scalar.h"
#include "dialects/te/Signature.h"

using namespace mlir;
using namespace mlir::te;

static Value label(Value value) {
  value.getDefiningOp()->setAttr(kLabelAttr,
                                 StringAttr::get(value.getContext(), kGradientNormName));
  return value;
}

Value te::buildGlobalNorm(ImplicitLocOpBuilder &builder, ArrayRef<Value> tensors) {
  Type scalar = RankedTensorType::get({}, builder.getF32Type());
  auto sumAll = [&](Value values) {
    return label(ReduceOp::create(builder, scalar, Reduction::Sum, label(values),
                                  ReductionScope::Scalar, /*width=*/nullptr));
  };
  SmallVector<Value> sums;
  for (Value tensor : tensors) {
    OpBuilder::InsertionGuard guard(builder);
    if (Operation *producer = tensor.getDefiningOp())
      builder.setInsertionPointAfter(producer);
    Type wide = withElementType(tensor.getType(), builder.getF32Type());
    sums.push_back(sumAll(map(builder, wide, [](Scalar x) { return x * x; }, tensor)[0]));
  }
  // A map is computed again by each kernel that uses it, and a reduction is not. Without this one,
  // the update of every parameter would add up the sums of all the others.
  Value total = sumAll(createMap(builder, scalar, sums, [](ArrayRef<Scalar> each) {
    return Scalars{llvm::accumulate(each.drop_front(), each.front(), std::plus<Scalar>())};
  })[0]);
  return label(
      map(builder, scalar, [](Scalar x) { return apply(ScalarKind::Sqrt, {x}); }, total)[0]);
}
