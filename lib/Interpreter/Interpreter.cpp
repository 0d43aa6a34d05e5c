#include "te/Interpreter/Interpreter.h"

#include "Frame.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;

Extents interpreter::getLiveShape(ArrayRef<Dim> shape, const LiveSizes &sizes) {
  Extents extents;
  for (Dim dim : shape)
    extents.push_back(dim.isFixed() ? dim.bound : sizes.at(dim.name));
  return extents;
}

DataType interpreter::getDataType(Type elementType) {
  return TypeSwitch<Type, DataType>(elementType)
      .Case([](Float32Type) { return DataType::F32; })
      .Case([](Float16Type) { return DataType::F16; })
      .Case([](BFloat16Type) { return DataType::BF16; })
      .Case([](Float8E4M3FNType) { return DataType::F8E4M3; })
      .Case([](Float8E5M2Type) { return DataType::F8E5M2; })
      .Case([](IntegerType type) { return type.getWidth() == 32 ? DataType::I32 : DataType::I64; })
      .DefaultUnreachable("no op accepts this element type");
}

LogicalResult interpreter::verifyInterpretable(ModuleOp module) {
  if (failed(verifyProgram(module)))
    return failure();
  for (auto entry : module.getOps<func::FuncOp>())
    for (Operation &op : entry.front().without_terminator())
      if (!isa_and_present<TEDialect>(op.getDialect()))
        return op.emitOpError("cannot be interpreted: it is not in the te dialect");
  return success();
}

/// The permutation that moves the first `count` of `rank` dimensions to the end.
static Extents getRotation(size_t rank, size_t count) {
  Extents permutation;
  for (size_t axis = 0; axis < rank; ++axis)
    permutation.push_back(int64_t((axis + count) % rank));
  return permutation;
}

static TensorMap &getHome(const Port &port, Memory &memory) {
  return port.role == Role::Saved ? memory.saved : memory.tensors;
}

static llvm::Error readArgument(const Port &port, Value argument, const LiveSizes &sizes,
                                Memory &memory, Frame &frame) {
  auto quantized = dyn_cast<QuantizedType>(port.type);
  SmallVector<Tensor, 2> parts;
  for (auto [part, storage] : llvm::enumerate(getStorage(port.type))) {
    std::string name = port.name.str();
    if (quantized)
      name += part == 0 ? ".data" : ".scale_inv";
    const TensorMap &home = getHome(port, memory);
    auto found = home.find(name);
    DataType type = getDataType(storage.elementType);
    Extents shape = getLiveShape(storage.shape, sizes);
    if (found == home.end() || found->second.getType() != type ||
        found->second.getShape() != ArrayRef<int64_t>(shape))
      return llvm::createStringError("'" + name + "' has no value of type " +
                                     describe(type, shape));
    parts.push_back(found->second);
  }
  if (quantized && quantized.isColumnwise())
    parts[0] = parts[0].transpose(getRotation(parts[0].getShape().size(), 1));
  frame.set(argument, parts[0], quantized ? parts[1].toFloats().front() : 1);
  return llvm::Error::success();
}

static void writeResult(const Port &port, Value result, const Frame &frame, Memory &memory) {
  TensorMap &home = getHome(port, memory);
  Tensor tensor = frame.get(result);
  std::string name = port.name.str();
  if (auto quantized = dyn_cast<QuantizedType>(port.type)) {
    size_t rank = tensor.getShape().size();
    if (quantized.isColumnwise())
      tensor = tensor.transpose(getRotation(rank, rank - 1));
    home.insert_or_assign(name + ".scale_inv",
                          Tensor::fromFloats(DataType::F32, {1}, frame.getScaleInv(result)));
    name += ".data";
  }
  home.insert_or_assign(name, std::move(tensor));
}

llvm::Error interpreter::interpret(func::FuncOp entry, const LiveSizes &sizes, bool record,
                                   Memory &memory) {
  Frame frame(sizes, record);
  for (BlockArgument argument : entry.getArguments()) {
    Port port = getArgumentPort(entry, argument.getArgNumber());
    if (port.role == Role::Record)
      continue;
    if (llvm::Error error = readArgument(port, argument, sizes, memory, frame))
      return error;
  }

  Block &body = entry.front();
  for (Operation &op : body.without_terminator()) {
    // This fails to compile for an op that has no definition.
    TypeSwitch<Operation *>(&op)
        .Case<
#define GET_OP_LIST
#include "dialects/te/Ops.cpp.inc"
            >([&](auto known) { evaluate(known, frame); });
    for (Value operand : op.getOperands())
      if (llvm::none_of(operand.getUsers(),
                        [&](Operation *user) { return op.isBeforeInBlock(user); }))
        frame.release(operand);
  }

  for (OpOperand &result : body.getTerminator()->getOpOperands())
    writeResult(getResultPort(entry, result.getOperandNumber()), result.get(), frame, memory);
  return llvm::Error::success();
}
