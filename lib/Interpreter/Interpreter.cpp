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
      .Case([](Float8E8M0FNUType) { return DataType::F8E8M0; })
      .Case([](Float4E2M1FNType) { return DataType::F4E2M1; })
      .Case([](IntegerType type) {
        if (type.getWidth() == 8)
          return DataType::U8;
        return type.getWidth() == 32 ? DataType::I32 : DataType::I64;
      })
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

/// This fails to compile for an op that has no definition.
static llvm::Error evaluateAny(Operation &op, Frame &frame) {
  return TypeSwitch<Operation *, llvm::Error>(&op)
      .Case<
#define GET_OP_LIST
#include "dialects/te/Ops.cpp.inc"
          >([&](auto known) -> llvm::Error {
        if constexpr (std::is_void_v<decltype(evaluate(known, frame))>) {
          evaluate(known, frame);
          return llvm::Error::success();
        } else {
          return evaluate(known, frame);
        }
      });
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
    if (llvm::Error error = evaluateAny(op, frame))
      return error;
    for (Value operand : op.getOperands())
      if (llvm::none_of(operand.getUsers(),
                        [&](Operation *user) { return op.isBeforeInBlock(user); }))
        frame.release(operand);
  }

  for (OpOperand &result : body.getTerminator()->getOpOperands())
    writeResult(getResultPort(entry, result.getOperandNumber()), result.get(), frame, memory);
  return llvm::Error::success();
}
