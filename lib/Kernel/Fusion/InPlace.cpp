#include "InPlace.h"

#include "TileOps.h"
#include "dialects/te/Ranks.h"
#include "dialects/te/Signature.h"
#include "lib/Kernel/CallBuilder.h"
#include "lib/Kernel/KernelName.h"
#include "lib/Kernel/Routines/DeviceCalls.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

SmallVector<Operation *> kernel::getReaders(Value value) {
  SmallVector<Operation *> readers(value.getUsers());
  for (size_t next = 0; next < readers.size(); ++next)
    if (Operation *reader = readers[next]; isView(reader))
      llvm::append_range(readers, reader->getUsers());
  return readers;
}

/// Whether a reader of `argument` has to wait for `writer`: for its results, or to overwrite
/// something that it reads.
static bool isReadAfter(Value argument, Operation *writer) {
  SmallVector<Operation *> readers = getReaders(argument);
  if (llvm::all_of(readers, [&](Operation *reader) { return reader == writer; }))
    return false;
  SetVector<Operation *> later;
  // All the kernels of an optimizer read the same few scalars, whose uses are searched only once.
  DenseSet<Value> searched;
  auto addFollowers = [&](Operation *op) {
    later.insert_range(op->getUsers());
    for (Value operand : op->getOperands()) {
      if (!isa<RankedTensorType>(operand.getType()))
        continue;
      Value source = resolveView(operand).source;
      if (op != writer && !searched.insert(source).second)
        continue;
      for (OpOperand &use : source.getUses())
        if (auto call = dyn_cast<CallOp>(use.getOwner());
            call && call != op && llvm::is_contained(call.getTied(), use.getOperandNumber()))
          later.insert(call);
    }
  };
  addFollowers(writer);
  for (size_t next = 0; next < later.size(); ++next)
    if (!later[next]->hasTrait<OpTrait::IsTerminator>())
      addFollowers(later[next]);
  return llvm::any_of(readers, [&](Operation *op) { return later.contains(op); });
}

/// Whether each element of `input` is loaded only by the thread that then stores its new value.
static bool isOverwrittenByItsReader(Value input, Value output) {
  auto storesWhatItLoads = [&](Operation *writer, LoadOp load) {
    if (writer->getBlock() != load->getBlock())
      return false;
    if (isa<StoreScalarOp>(writer))
      return getGroupStride(writer) == 0;
    auto store = dyn_cast<StoreOp>(writer);
    return store && !load.getSources() && !load.getColumnMap() && load.getColumnStride() == 1 &&
           load.getOffset() == store.getOffset() && load.getRowStride() == store.getPitch();
  };
  return llvm::all_of(input.getUsers(), [&](Operation *reader) {
    auto load = dyn_cast<LoadOp>(reader);
    return load && llvm::any_of(output.getUsers(),
                                [&](Operation *writer) { return storesWhatItLoads(writer, load); });
  });
}

/// Fails, and changes nothing, if that is not safe.
static LogicalResult tie(OpResult result, Value argument, SymbolTable &symbols) {
  auto call = dyn_cast<CallOp>(result.getOwner());
  if (!call || result.getType() != argument.getType() || isReadAfter(argument, call))
    return failure();
  auto kernel = symbols.lookup<KernelOp>(call.getCallee());
  CallArguments arguments(call, kernel);
  auto output = cast<BlockArgument>(arguments.results[result.getResultNumber()].front());
  if (!llvm::all_of(output.getUsers(), llvm::IsaPred<StoreOp, StorePerRowOp, StoreScalarOp>))
    return failure();

  int64_t index = llvm::find(call.getInputs(), argument) - call.getInputs().begin();
  Value input;
  if (index < std::ssize(call.getInputs())) {
    input = arguments.inputs[index].front();
    if (!isOverwrittenByItsReader(input, output))
      return failure();
  } else {
    auto buffers = llvm::map_range(arguments.inputs, [](ValueRange parts) { return parts.size(); });
    input =
        kernel.getBody()->insertArgument(llvm::sum_of(buffers), output.getType(), output.getLoc());
    call.getInputsMutable().append(argument);
  }
  output.replaceAllUsesWith(input);
  kernel.getBody()->eraseArgument(output.getArgNumber());
  SmallVector<int64_t> tied(call.getTied());
  tied[result.getResultNumber()] = index;
  call.setTied(tied);
  return success();
}

static void copyOver(OpOperand &returned, Value argument, SymbolTable &symbols,
                     const ProgramDims &dims) {
  Location loc = returned.get().getLoc();
  Matrix matrix(argument.getType());
  CallBuilder call(loc);
  Value source = call.read(resolveView(returned.get()).source);
  Value target = call.update(argument, returned.get());
  OpBuilder builder = OpBuilder::atBlockEnd(call.getBody());
  if (getElementType(argument.getType()).isInteger(64)) {
    addCopyOfSeed(source, target, argument.getType(), dims, call);
  } else {
    auto tileProgram =
        TileProgramOp::create(builder, loc, dims.getMap(dims.getElements(matrix.rows)),
                              matrix.columns, nullptr, ScheduleAttr());
    builder.createBlock(&tileProgram.getRegion());
    Value loaded = LoadOp::create(builder, loc, source, 0, matrix.columns, 1);
    StoreOp::create(builder, loc, loaded, target, 0, matrix.columns);
  }

  builder.setInsertionPoint(returned.getOwner());
  auto entry = cast<func::FuncOp>(returned.getOwner()->getParentOp());
  returned.set(call.finish(builder, symbols, toKernelName(entry.getName() + "_update"),
                           builder.getStrArrayAttr({"copy"}))
                   .getResult(0));
}

/// Whether `value` has the memory of its argument already, by an op that updates in place.
static bool isInPlace(Value value) {
  auto result = dyn_cast<OpResult>(resolveView(value).source);
  auto call = result ? dyn_cast<CallOp>(result.getOwner()) : nullptr;
  return !result || (call && call.getTied()[result.getResultNumber()] != -1);
}

/// A kernel sees only buffers, so it can give a result the shape in which that is returned.
static void foldReshape(OpOperand &returned) {
  auto reshape = returned.get().getDefiningOp<ReshapeOp>();
  if (!reshape)
    return;
  Value input = reshape.getInput();
  if (!input.getDefiningOp<CallOp>() || !llvm::all_of(input.getUsers(), [&](Operation *user) {
        return user == reshape || isa<CallOp>(user);
      }))
    return;
  input.setType(reshape.getType());
  reshape.replaceAllUsesWith(input);
  reshape.erase();
}

void kernel::updateInPlace(func::FuncOp entry, SymbolTable &symbols, const ProgramDims &dims) {
  DenseMap<StringAttr, Value> arguments;
  for (BlockArgument argument : entry.getArguments())
    arguments[getEntryValue(argument).name] = argument;
  SmallVector<std::pair<OpOperand *, Value>> copies;
  for (OpOperand &returned : entry.front().getTerminator()->getOpOperands()) {
    Value argument = arguments.lookup(getReturnedValue(returned).name);
    if (!argument || !isa<RankedTensorType>(argument.getType()) || isInPlace(returned.get()))
      continue;
    foldReshape(returned);
    if (failed(tie(cast<OpResult>(returned.get()), argument, symbols)))
      copies.emplace_back(&returned, argument);
  }
  for (auto [returned, argument] : copies)
    copyOver(*returned, argument, symbols, dims);
}
