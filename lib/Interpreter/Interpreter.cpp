#include "te/Interpreter/Interpreter.h"

#include "CollectiveOps.h"
#include "te/Interpreter/Ranks.h"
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
        if (type.getWidth() == 1)
          return DataType::Bool;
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
static llvm::Error evaluateAny(Operation &op, Frame &frame, const Peers &peers) {
  return TypeSwitch<Operation *, llvm::Error>(&op)
      .Case<
#define GET_OP_LIST
#include "dialects/te/Ops.cpp.inc"
          >([&](auto known) -> llvm::Error {
        if constexpr (requires { evaluate(known, frame, peers); }) {
          return evaluate(known, frame, peers);
        } else if constexpr (std::is_void_v<decltype(evaluate(known, frame))>) {
          evaluate(known, frame);
          return llvm::Error::success();
        } else {
          return evaluate(known, frame);
        }
      });
}

/// Gives what an op that names a group knows of it, on one of the ranks that run here.
using FindPeers = function_ref<llvm::Expected<Peers>(Operation &, ArrayRef<Frame>, int64_t)>;

static llvm::Error readArguments(func::FuncOp entry, const LiveSizes &sizes, Memory &memory,
                                 Frame &frame) {
  for (BlockArgument argument : entry.getArguments()) {
    EntryValue entryValue = getEntryValue(argument);
    if (entryValue.role == Role::Record)
      continue;
    if (llvm::Error error = readArgument(entryValue, argument, sizes, memory, frame))
      return error;
  }
  return llvm::Error::success();
}

static llvm::Error step(Operation &op, MutableArrayRef<Frame> frames, FindPeers findPeers) {
  for (int64_t index : llvm::seq<int64_t>(std::ssize(frames))) {
    llvm::Expected<Peers> peers = getRanks(&op) ? findPeers(op, frames, index) : Peers();
    if (!peers)
      return peers.takeError();
    if (llvm::Error error = evaluateAny(op, frames[index], *peers))
      return error;
  }
  for (Value operand : op.getOperands())
    if (llvm::none_of(operand.getUsers(),
                      [&](Operation *user) { return op.isBeforeInBlock(user); }))
      for (Frame &frame : frames)
        frame.release(operand);
  return llvm::Error::success();
}

static llvm::Error run(func::FuncOp entry, const LiveSizes &sizes, bool record,
                       MutableArrayRef<Memory> ranks, FindPeers findPeers) {
  std::vector<Frame> frames;
  for (Memory &memory : ranks)
    if (llvm::Error error = readArguments(entry, sizes, memory, frames.emplace_back(sizes, record)))
      return error;

  Block &body = entry.front();
  for (Operation &op : body.without_terminator())
    if (llvm::Error error = step(op, frames, findPeers))
      return error;

  for (auto [frame, memory] : llvm::zip_equal(frames, ranks))
    for (OpOperand &result : body.getTerminator()->getOpOperands())
      writeResult(getReturnedValue(result), result.get(), frame, memory);
  return llvm::Error::success();
}

llvm::Error interpreter::interpretRanks(func::FuncOp entry, const LiveSizes &sizes, bool record,
                                        MutableArrayRef<Memory> ranks) {
  RankGrid grid(entry->getParentOfType<ModuleOp>());
  if (grid.getSize() != std::ssize(ranks))
    return llvm::createStringError("the program runs on " + Twine(grid.getSize()) + " ranks, not " +
                                   Twine(ranks.size()));
  return run(entry, sizes, record, ranks, [&](Operation &op, ArrayRef<Frame> frames, int64_t rank) {
    return findLocalPeers(op, frames, grid, rank);
  });
}

llvm::Error interpreter::interpret(func::FuncOp entry, const LiveSizes &sizes, bool record,
                                   Memory &memory, Communicator &communicator) {
  return run(entry, sizes, record, memory, [&](Operation &op, ArrayRef<Frame> frames, int64_t) {
    return findRemotePeers(op, frames.front(), communicator);
  });
}
