#include "EntryMemory.h"

using namespace mlir;
using namespace mlir::te;
using plan::Space;

/// The input that `value` took the place of, if a kernel computed it in place.
static Value getTiedInput(Value value) {
  auto call = value.getDefiningOp<kernel::CallOp>();
  int64_t index = call ? call.getTied()[cast<OpResult>(value).getResultNumber()] : -1;
  return index < 0 ? Value() : call.getInputs()[index];
}

static bool isRecordFlag(Value value) { return value.getType().isInteger(1); }

/// The value that first filled the memory in which `value` lies.
static Value getOwner(Value value) {
  if (isRecordFlag(value))
    return value;
  value = resolveView(value).source;
  Value input = getTiedInput(value);
  return input ? getOwner(input) : value;
}

std::optional<Port> EntryMemory::findPort(Value value) {
  Value owner = getOwner(value);
  if (auto argument = dyn_cast<BlockArgument>(owner))
    return getArgumentPort(function, argument.getArgNumber());
  auto found = resultPorts.find(owner);
  return found == resultPorts.end() ? std::nullopt : std::optional(found->second);
}

LogicalResult EntryMemory::bindResults() {
  Operation *terminator = function.front().getTerminator();
  for (auto [index, value] : llvm::enumerate(terminator->getOperands())) {
    Port port = getResultPort(function, index);
    Value owner = getOwner(value);
    if (getMaxElements(getShape(owner.getType())) != getMaxElements(getShape(value.getType())))
      return emitError(terminator->getLoc())
             << "result " << port.name << " is a slice; run te-legalize to give it its own memory";
    std::optional<Port> taken = findPort(value);
    if (taken && taken->name != port.name)
      return emitError(terminator->getLoc())
             << "result " << port.name << " lies in the memory of " << taken->name
             << "; run te-legalize to give it its own";
    resultPorts.try_emplace(owner, port);
  }
  return success();
}

Value EntryMemory::declare(Location location, Space space, StringAttr name, Type element,
                           int64_t bytes) {
  auto create = [&]() -> Value {
    return plan::BufferOp::create(builder, location, kernel::BufferType::get(element), space, name,
                                  bytes, /*offset=*/nullptr);
  };
  if (!name)
    return create();
  Value &buffer = namedBuffers[{unsigned(space), name}];
  if (!buffer)
    buffer = create();
  return buffer;
}

SmallVector<Value, 2> EntryMemory::getBuffers(Value value) {
  Value owner = getOwner(value);
  SmallVector<Value, 2> &parts = buffers[owner];
  if (!parts.empty())
    return parts;

  if (isRecordFlag(owner))
    return parts = {plan::RecordOp::create(builder, owner.getLoc())};
  std::optional<Port> port = findPort(owner);
  Space space = Space::Workspace;
  if (port)
    space = port->role == Role::Saved ? Space::Saved : Space::Tensor;
  for (auto [part, storage] : llvm::enumerate(getStorage(owner.getType()))) {
    StringAttr name = port ? builder.getStringAttr(getPartName(*port, part)) : nullptr;
    parts.push_back(declare(owner.getLoc(), space, name, storage.elementType, storage.bytes));
  }
  return parts;
}

Value EntryMemory::getMatrix(Value value) {
  View view = resolveView(value);
  return plan::MatrixOp::create(builder, value.getLoc(), getBuffers(value).front(), view.offset,
                                view.pitch);
}

Value EntryMemory::allocateScratch(Location location, Type elementType, int64_t bytes) {
  return declare(location, Space::Workspace, nullptr, elementType, bytes);
}

LogicalResult EntryMemory::recordAccesses(Operation *op) {
  auto refuse = [&](Value value) -> LogicalResult {
    InFlightDiagnostic error = emitError(op->getLoc(), "this needs a value of ");
    if (std::optional<Port> port = findPort(value))
      error << port->name;
    else
      error << "some state";
    return error
           << " that is overwritten in place by then; return the new value under another name";
  };

  DenseSet<Value> read;
  for (Value operand : op->getOperands()) {
    Value buffer = getBuffers(operand).front();
    if (Value held = contents.lookup(buffer); held && held != resolveView(operand).source)
      return refuse(operand);
    read.insert(buffer);
  }
  for (Value result : op->getResults()) {
    Value buffer = getBuffers(result).front();
    if (read.contains(buffer) && !getTiedInput(result))
      return refuse(result);
    contents[buffer] = result;
  }
  return success();
}
