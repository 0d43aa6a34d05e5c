#include "lib/Import/EntryBuilder.h"

using namespace mlir;
using namespace mlir::te;

EntryBuilder::EntryBuilder(ModuleOp module, StringRef name)
    : ImplicitLocOpBuilder(atBlockEnd(module.getLoc(), module.getBody())) {
  entry = func::FuncOp::create(*this, name, getFunctionType({}, {}));
  setInsertionPointToStart(entry.addEntryBlock());
}

Value EntryBuilder::addArgument(const Twine &name, Role role, Type type) {
  argumentAttrs.push_back(getEntryValueAttrs(getStringAttr(name), role));
  return entry.front().addArgument(type, locate(name));
}

Value EntryBuilder::addParameter(const Twine &name, ArrayRef<int64_t> shape) {
  return addArgument(name, Role::Parameter, RankedTensorType::get(shape, getBF16Type()));
}

void EntryBuilder::addResult(const Twine &name, Role role, Value value) {
  resultAttrs.push_back(getEntryValueAttrs(getStringAttr(name), role));
  results.push_back(value);
}

void EntryBuilder::setLabels(Operation *before, StringRef label) {
  Block &body = entry.front();
  for (Operation &op :
       llvm::make_range(before ? std::next(before->getIterator()) : body.begin(), body.end()))
    if (isa<MapOp, ReduceOp, GatherRowsOp, StopGradientOp>(op))
      op.setAttr(kLabelAttr, getStringAttr(label));
}

func::FuncOp EntryBuilder::finish() {
  func::ReturnOp::create(*this, entry.getLoc(), results);
  entry.setFunctionType(
      getFunctionType(entry.front().getArgumentTypes(), ValueRange(results).getTypes()));
  entry.setAllArgAttrs(argumentAttrs);
  entry.setAllResultAttrs(resultAttrs);
  return entry;
}

Type te::withColumns(Value value, int64_t columns, Type element) {
  Shape shape = getRowShape(value.getType());
  shape.push_back({columns});
  return getTensorType(shape, element);
}

Value te::asPerRow(EntryBuilder &builder, Value value) {
  Shape shape = getShape(value.getType());
  shape.push_back({1});
  return ReshapeOp::create(builder, withShape(value.getType(), shape), value);
}

Value te::addAll(EntryBuilder &builder, ArrayRef<Value> terms) {
  return createMap(builder, terms.front().getType(), terms, [](ArrayRef<Scalar> elements) {
    return Scalars{llvm::accumulate(elements.drop_front(), elements.front(), std::plus<Scalar>())};
  })[0];
}
