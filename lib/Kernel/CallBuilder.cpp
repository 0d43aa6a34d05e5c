#include "CallBuilder.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

CallBuilder::CallBuilder(Location loc) {
  OpBuilder builder(loc.getContext());
  kernel = KernelOp::create(builder, loc, "unnamed");
  kernel->getRegion().emplaceBlock();
}

Value CallBuilder::read(Value input, unsigned part) {
  SmallVector<Value, 2> &arguments = inputs[input];
  if (arguments.empty())
    for (Type type : getArgumentTypes(input.getType()))
      arguments.push_back(getBody()->insertArgument(inputArguments++, type, input.getLoc()));
  return arguments[part];
}

Value CallBuilder::write(Value original, unsigned part) {
  SmallVector<Value, 2> &arguments = results[original].arguments;
  if (arguments.empty())
    for (Type type : getArgumentTypes(original.getType()))
      arguments.push_back(getBody()->addArgument(type, original.getLoc()));
  return arguments[part];
}

Value CallBuilder::accumulate(Value original, unsigned part) {
  results[original].zeroed = true;
  return write(original, part);
}

Value CallBuilder::update(Value input, Value original) {
  results[original].overwritten = input;
  return read(input);
}

CallOp CallBuilder::finish(OpBuilder &builder, SymbolTable &symbols, const Twine &name,
                           ArrayAttr fused) {
  SmallVector<Value> operands = llvm::to_vector(inputs.keys());
  SmallVector<Type> types;
  SmallVector<int64_t> tied, zeroed;
  for (auto &[original, result] : results) {
    if (result.zeroed)
      zeroed.push_back(int64_t(types.size()));
    types.push_back(original.getType());
    tied.push_back(result.overwritten ? llvm::find(operands, result.overwritten) - operands.begin()
                                      : -1);
  }
  Location loc = kernel->getLoc();
  kernel->setSymName(name.str());
  StringAttr callee = symbols.insert(kernel.release());
  return CallOp::create(builder, loc, types, callee.getValue(), operands, tied, zeroed, fused);
}

CallArguments::CallArguments(CallOp call, KernelOp callee) {
  ValueRange rest = callee.getBody()->getArguments();
  auto take = [&](Type type) {
    size_t count = getArgumentTypes(type).size();
    return std::exchange(rest, rest.drop_front(count)).take_front(count);
  };
  for (Type type : call.getOperandTypes())
    inputs.push_back(take(type));
  for (auto [type, input] : llvm::zip(call.getResultTypes(), call.getTied()))
    results.push_back(input == -1 ? take(type) : inputs[input]);
}
