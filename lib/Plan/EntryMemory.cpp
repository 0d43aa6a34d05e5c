#include "EntryMemory.h"

#include "dialects/te/Ops.h"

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

Value EntryMemory::getOwner(Value value) {
  // An amax history passes through every layer, so each step of the way remembers where it leads.
  SmallVector<Value> path;
  while (!isRecordFlag(value)) {
    value = resolveView(value).source;
    Value input = getTiedInput(value);
    if (!input)
      break;
    path.push_back(value);
    value = owners.lookup_or(value, input);
  }
  for (Value step : path)
    owners[step] = value;
  return value;
}

std::optional<EntryValue> EntryMemory::findEntryValue(Value value) {
  Value owner = getOwner(value);
  if (auto argument = dyn_cast<BlockArgument>(owner))
    return getEntryValue(argument);
  auto found = entryResults.find(owner);
  return found == entryResults.end() ? std::nullopt : std::optional(found->second);
}

LogicalResult EntryMemory::bindResults() {
  Operation *terminator = function.front().getTerminator();
  for (auto [index, value] : llvm::enumerate(terminator->getOperands())) {
    EntryValue entryValue = getEntryResult(function, index);
    Value owner = getOwner(value);
    if (getMaxElements(getShape(owner.getType())) != getMaxElements(getShape(value.getType())))
      return emitError(terminator->getLoc())
             << "result " << entryValue.name
             << " is a slice; run te-legalize to give it its own memory";
    std::optional<EntryValue> taken = findEntryValue(value);
    if (taken && taken->name != entryValue.name)
      return emitError(terminator->getLoc())
             << "result " << entryValue.name << " lies in the memory of " << taken->name
             << "; run te-legalize to give it its own";
    entryResults.try_emplace(owner, entryValue);
    resultOwners.try_emplace(entryValue.name, owner);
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

Value EntryMemory::getBuffer(Value value, unsigned part) {
  Value owner = getOwner(value);
  if (Value known = buffers.lookup({owner, part}))
    return known;

  Value buffer;
  if (isRecordFlag(owner)) {
    buffer = plan::RecordOp::create(builder, owner.getLoc());
  } else if (auto found = places.find({owner, part}); found != places.end()) {
    auto [whole, ranks, shift, step, bytes] = found->second;
    buffer = plan::PieceOp::create(builder, owner.getLoc(), getBuffer(whole, part), ranks, shift,
                                   step, bytes);
  } else {
    std::optional<EntryValue> entryValue = findEntryValue(owner);
    Space space = Space::Workspace;
    if (entryValue)
      space = entryValue->role == Role::Saved ? Space::Saved : Space::Tensor;
    StringAttr name = entryValue ? builder.getStringAttr(getPartName(*entryValue, part)) : nullptr;
    Storage storage = getStorage(owner.getType())[part];
    buffer = declare(owner.getLoc(), space, name, storage.elementType, storage.bytes);
  }
  return buffers[{owner, part}] = buffer;
}

SmallVector<Value, 2> EntryMemory::getBuffers(Value value) {
  size_t parts = isRecordFlag(value) ? 1 : getStorage(getOwner(value).getType()).size();
  return llvm::map_to_vector<2>(llvm::seq<unsigned>(parts),
                                [&](unsigned part) { return getBuffer(value, part); });
}

/// Whether a kernel updates `value` in place, or a view of it.
static bool isOverwritten(Value value) {
  return llvm::any_of(value.getUses(), [](OpOperand &use) {
    if (isView(use.getOwner()))
      return isOverwritten(use.getOwner()->getResult(0));
    auto call = dyn_cast<kernel::CallOp>(use.getOwner());
    return call && llvm::is_contained(call.getTied(), use.getOperandNumber());
  });
}

void EntryMemory::placeInWhole(Value value, unsigned part, Place place) {
  auto owner = dyn_cast<OpResult>(getOwner(value));
  if (!owner || findEntryValue(owner) || isa<ChunkOp>(owner.getOwner()) || isOverwritten(owner) ||
      isOverwritten(place.whole) || getStorage(owner.getType())[part].bytes != place.bytes)
    return;
  // What is cleared first must be a buffer of its own.
  auto call = dyn_cast<kernel::CallOp>(owner.getOwner());
  if (!call || !llvm::is_contained(call.getZeroed(), owner.getResultNumber()))
    places.try_emplace({owner, part}, place);
}

bool EntryMemory::canAlias(Value value, unsigned part, Value source) {
  if (findEntryValue(value) || places.contains({value, part}) || buffers.contains({value, part}) ||
      isOverwritten(value) || isOverwritten(resolveView(source).source))
    return false;
  // A result of the same name takes the place of an argument.
  auto argument = dyn_cast<BlockArgument>(getOwner(source));
  return !argument || resultOwners.lookup_or(getEntryValue(argument).name, argument) == argument;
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
    if (std::optional<EntryValue> entryValue = findEntryValue(value))
      error << entryValue->name;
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
    if (read.contains(buffer) && !getTiedInput(result) && !isa<AllReduceOp>(op))
      return refuse(result);
    contents[buffer] = result;
  }
  return success();
}
