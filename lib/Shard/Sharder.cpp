#include "Sharder.h"

#include "dialects/te/Ranks.h"
#include "dialects/te/Scalar.h"
#include "llvm/ADT/SmallVectorExtras.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::shard;

/// The ops through which a user's demand can reach the entry values.
static bool passesDemands(Operation *op) {
  return isa<ConvertOp, CopyOp, FanOutOp, ReshapeOp, TransposeOp, ConcatOp, ZerosOp>(op);
}

std::string shard::describeValue(Value value) {
  if (auto argument = dyn_cast<BlockArgument>(value))
    return "\"" + getEntryValue(argument).name.str() + "\"";
  Operation *producer = value.getDefiningOp();
  if (isa<FanOutOp>(producer))
    return describeValue(producer->getOperand(0));
  std::string text = "the result of " + producer->getName().getStringRef().str();
  if (auto layer = producer->getAttrOfType<StringAttr>("layer"))
    text += " of layer \"" + layer.str() + "\"";
  return text;
}

InFlightDiagnostic Sharder::emitError(Operation *op) const {
  return mlir::emitError(op->getLoc()) << "cannot spread " << op->getName().getStringRef()
                                       << " over \"" << getRanks().getName() << "\": ";
}

LogicalResult Sharder::refuse(Operation *op, Value input) const {
  return emitError(op) << describeValue(input) << " is " << findLayout(input)->describe()
                       << ", which its result cannot follow";
}

const OpMapping *Sharder::findMapping(Operation *op) const {
  auto found = mappings.find(op);
  return found == mappings.end() ? nullptr : &found->second;
}

const Layout *Sharder::findLayout(Value value) const {
  auto found = decided.find(value);
  return found == decided.end() ? nullptr : &found->second.layout;
}

Shape Sharder::getWholeShape(Value value) const {
  auto found = decided.find(value);
  return found == decided.end() ? getShape(value.getType()) : found->second.whole;
}

int64_t Sharder::getTokenAxis(Value value) const {
  int64_t usual = std::ssize(getWholeShape(value)) > 2 ? strategy.usualAxis : 0;
  return strategy.tokens->lookup_or(value, usual);
}

Layout Sharder::splitTokens(int64_t axis, int64_t length) const {
  return mirrors() ? Layout::split(axis, {length / 2, length - length / 2})
                   : Layout::split(axis, length);
}

bool Sharder::isFree(Value value) const {
  Operation *producer = value.getDefiningOp();
  return !decided.contains(value) &&
         (!producer || (passesDemands(producer) &&
                        llvm::all_of(producer->getOperands(), [&](Value v) { return isFree(v); })));
}

LogicalResult Sharder::checkDivides(Value value, int64_t axis, int64_t length, int64_t unit) {
  if (length % (unit * getSize()) == 0)
    return success();
  int64_t size = getWholeShape(value)[axis].bound;
  InFlightDiagnostic error = mlir::emitError(value.getLoc())
                             << "cannot split " << describeValue(value) << " over the " << getSize()
                             << " ranks of \"" << getRanks().getName() << "\": its dimension "
                             << axis << " has ";
  if (length != size)
    error << "a part of ";
  if (unit > 1 && length % unit == 0)
    error << length / unit << " heads of " << unit;
  else
    error << length << " elements";
  return error << "; use a number of ranks that divides it";
}

void Sharder::record(Value value, const Layout &layout) {
  decided[value] = {getWholeShape(value), layout};
}

LogicalResult Sharder::define(Value value, const Layout &layout) {
  for (int64_t part : layout.parts)
    if (failed(checkDivides(value, layout.axis, part)))
      return failure();
  if (mirrors() && layout.parts.size() % 2 != 0)
    return mlir::emitError(value.getLoc())
           << "cannot split " << describeValue(value) << " over \"" << getRanks().getName()
           << "\": each rank needs two runs of its dimension " << layout.axis
           << "; use the cp-comm-type a2a";
  Shape whole = getWholeShape(value);
  record(value, layout);
  if (layout != Layout())
    value.setType(
        getTensorType(layout.getLocalShape(whole, getSize()), getElementType(value.getType())));
  return success();
}

LogicalResult Sharder::defineAfter(Value result, const Layout &layout,
                                   function_ref<Value(Value)> finish) {
  Shape whole = getWholeShape(result);
  auto uses = llvm::to_vector(llvm::make_pointer_range(result.getUses()));
  OpBuilder::InsertionGuard guard(builder);
  builder.setInsertionPointAfterValue(result);
  Value finished = finish(result);
  assert(getShape(finished.getType()) == layout.getLocalShape(whole, getSize()));
  decided[finished] = {whole, layout};
  for (OpOperand *use : uses)
    use->set(finished);
  return success();
}

/// A maximum over ranks drops a NaN and te.reduce does not, so a sum has to carry it.
static Value restoreNans(ImplicitLocOpBuilder &builder, AllReduceOp maximum) {
  Type type = maximum.getType();
  auto mark = [](Scalar x) { return select(isEqual(x, x), -0.0f, NAN); };
  Value marks = map(builder, type, mark, maximum.getInput())[0];
  marks = AllReduceOp::create(builder, type, Reduction::Sum, marks, maximum.getRanks());
  return map(builder, type, std::plus<Scalar>(), maximum, marks)[0];
}

LogicalResult Sharder::reduceOverRanks(Value result, Reduction kind) {
  auto earlier = llvm::filter_to_vector(result.getUsers(), llvm::IsaPred<AllReduceOp>);
  // The terms travel in FP32, so that there is one rounding, as on one rank.
  Type type = result.getType(), wide = withElementType(type, builder.getF32Type());
  result.setType(wide);
  AllReduceOp total;
  auto finish = [&](Value term) {
    total = AllReduceOp::create(builder, wide, kind, term, getRanks());
    return builder.createOrFold<ConvertOp>(
        type, kind == Reduction::Max ? restoreNans(builder, total) : total.getResult());
  };
  if (failed(defineAfter(result, Layout(), finish)))
    return failure();
  // The all-reduces of several groups form one chain, which the gradient of a maximum follows.
  record(total, Layout());
  for (Operation *user : earlier)
    user->setOperand(0, total);
  return success();
}

FailureOr<Layout> Sharder::settle(Value value) {
  if (decided.contains(value))
    return decided.at(value).layout;
  Layout layout;
  if (auto argument = dyn_cast<BlockArgument>(value)) {
    Shape shape = getWholeShape(value);
    EntryValue entryValue = getEntryValue(argument);
    if (strategy.tokens && entryValue.role == Role::Input && shape.size() > 1)
      layout = splitTokens(getTokenAxis(value), shape[getTokenAxis(value)].bound);
    else
      layout = known.lookup(entryValue.name);
    if (failed(define(value, layout)))
      return failure();
  } else if (failed(apply(value.getDefiningOp()))) {
    return failure();
  }
  return decided.at(value).layout;
}

/// Works back from a free value to its entry values.
LogicalResult Sharder::impose(Value value, const Layout &layout) {
  Operation *op = value.getDefiningOp();
  if (!op)
    return define(value, layout);
  int64_t offset = 0;
  for (OpOperand &operand : op->getOpOperands()) {
    std::optional<Layout> wanted = layout;
    Shape shape = getWholeShape(operand.get());
    if (auto transpose = dyn_cast<TransposeOp>(op); transpose && layout.isSplit()) {
      wanted = layout.withAxis(transpose.getPermutation()[layout.axis]);
    } else if (isa<ReshapeOp>(op) && layout.isSplit()) {
      for (int64_t part : layout.parts)
        if (failed(checkDivides(value, layout.axis, part)))
          return failure();
      wanted = reshapeSplit(layout, getWholeShape(value), shape, getSize());
    } else if (auto concat = dyn_cast<ConcatOp>(op);
               concat && layout.isSplit() && int64_t(concat.getAxis()) == layout.axis) {
      int64_t length = shape[layout.axis].bound;
      auto parts = takeParts(layout.parts, std::exchange(offset, offset + length), length);
      wanted = parts ? std::optional(layout.withParts(*parts)) : std::nullopt;
    }
    if (!wanted)
      return emitError(op) << "its result must be " << layout.describe()
                           << ", which is no split of " << describeValue(operand.get());
    if (failed(require(operand, *wanted)))
      return failure();
  }
  return define(value, layout);
}

LogicalResult Sharder::require(OpOperand &operand, const Layout &layout) {
  bool canImpose = layout.isWhole() || (layout.isSplit() && !layout.sorted);
  if (canImpose && layout.isSplit() && isGenerated(operand.get()) &&
      failed(regenerate(operand, layout.inOrder())))
    return failure();
  Value value = operand.get();
  if (canImpose && isFree(value) && failed(impose(value, layout.inOrder())))
    return failure();
  FailureOr<Layout> present = settle(value);
  if (failed(present))
    return failure();
  if (present->inOrder() != layout.inOrder())
    return emitError(operand.getOwner())
           << "it needs " << describeValue(value) << " " << layout.describe() << ", but that is "
           << present->describe();
  if (*present != layout) {
    Shape whole = getWholeShape(value);
    Value ordered = reorder(value, whole, *present, layout.inOrder());
    operand.set(reorder(ordered, whole, layout.inOrder(), layout));
    decided[operand.get()] = {whole, layout};
  }
  return success();
}

LogicalResult Sharder::share(OpOperand &operand, const Layout &layout) {
  if (failed(require(operand, Layout())))
    return failure();
  if (layout.isWhole() || !isFloatTensor(operand.get().getType()) || isGenerated(operand.get()))
    return success();
  Value value = operand.get(), &fanned = shared[value];
  if (!fanned) {
    // Right after the value, where every later user can see it.
    OpBuilder after(value.getContext());
    after.setInsertionPointAfterValue(value);
    fanned = FanOutOp::create(after, value.getLoc(), value.getType(), value, getRanks());
  }
  operand.set(fanned);
  return success();
}

LogicalResult Sharder::shareSeed(OpOperand &operand, const Layout &layout) {
  if (failed(require(operand, Layout())))
    return failure();
  if (layout.isWhole())
    return success();
  operand.set(createOwnSeed(builder, operand.get(), getRanks()));
  return success();
}

Value Sharder::reshape(Value value, ArrayRef<Dim> shape) {
  Type type = getTensorType(shape, getElementType(value.getType()));
  return type == value.getType() ? value : ReshapeOp::create(builder, type, value);
}

Value Sharder::swapRows(Value value, int64_t outer, int64_t inner, ArrayRef<Dim> shape) {
  if (outer > 1 && inner > 1) {
    Dim columns{getColumns(value.getType())};
    Dim rest{getMaxRows(value.getType()) / (outer * inner)};
    Type swapped =
        getTensorType({Dim{inner}, Dim{outer}, rest, columns}, getElementType(value.getType()));
    value = TransposeOp::create(builder, swapped,
                                reshape(value, {Dim{outer}, Dim{inner}, rest, columns}),
                                ArrayRef<int64_t>{1, 0, 2, 3});
  }
  return reshape(value, shape);
}

Value Sharder::reorder(Value value, ArrayRef<Dim> whole, const Layout &from, const Layout &to) {
  Shape shape = to.getLocalShape(whole, getSize());
  if (from.gatheredAxis)
    return swapRows(value, getSize(), getMaxElements(whole.take_front(*from.gatheredAxis)), shape);
  if (to.gatheredAxis)
    return swapRows(value, getMaxElements(whole.take_front(*to.gatheredAxis)), getSize(), shape);
  return value;
}

LogicalResult Sharder::apply(Operation *op) {
  OpBuilder::InsertionGuard guard(builder);
  Location outer = builder.getLoc();
  builder.setInsertionPoint(op);
  builder.setLoc(op->getLoc());
  LogicalResult result = applyRule(op, *this);
  builder.setLoc(outer);
  return result;
}

ArrayAttr Sharder::addSplit(Attribute earlier, const Layout &layout) const {
  SmallVector<Attribute> splits;
  if (earlier)
    llvm::append_range(splits, cast<ArrayAttr>(earlier));
  SmallVector<int64_t> parts;
  if (layout.parts.size() > 1)
    parts = llvm::map_to_vector(layout.parts, [&](int64_t part) { return part / getSize(); });
  splits.push_back(SplitAttr::get(builder.getContext(), layout.axis, getRanks(), parts, mirrors()));
  return ArrayAttr::get(builder.getContext(), splits);
}

/// A result that has the name of an argument is the same tensor, and must lie as that does.
LogicalResult Sharder::matchUpdatedArgument(StringAttr name, const Layout &layout) {
  auto arguments = entry.getArguments();
  const auto *updated = llvm::find_if(
      arguments, [&](BlockArgument argument) { return getEntryValue(argument).name == name; });
  if (updated == arguments.end())
    return success();
  const Layout *old = findLayout(*updated);
  if (!old)
    return define(*updated, layout.inOrder());
  if (*old == layout.inOrder())
    return success();
  return emitError(entry) << "the new value of " << name << " is " << layout.describe()
                          << ", but the old one is " << old->describe();
}

/// A parameter lies alike in all entry points, and its gradient as it does.
LogicalResult Sharder::matchForward(BlockArgument argument) {
  EntryValue value = getEntryValue(argument);
  if (entry.getName() == kForwardEntry) {
    if (value.role == Role::Parameter)
      for (StringAttr name : {value.name, builder.getStringAttr(getGradientName(value))})
        known[name] = decided.lookup(argument).layout;
    return success();
  }
  if (!known.contains(value.name))
    return success();
  FailureOr<Layout> own = settle(argument);
  if (failed(own) || *own == known.at(value.name))
    return own;
  return emitError(entry) << "@" << entry.getName() << " needs " << value.name << " "
                          << own->describe() << ", but in @forward it is "
                          << known.at(value.name).describe();
}

LogicalResult Sharder::finishEntryValues() {
  Operation *terminator = entry.front().getTerminator();
  builder.setInsertionPoint(terminator);
  for (OpOperand &result : terminator->getOpOperands()) {
    unsigned index = result.getOperandNumber();
    FailureOr<Layout> layout = settle(result.get());
    if (failed(layout) || failed(require(result, layout->inOrder())))
      return failure();
    if (failed(matchUpdatedArgument(getEntryResult(entry, index).name, *layout)))
      return failure();
    if (layout->isSplit() && !layout->sorted)
      entry.setResultAttr(index, kShardingAttr,
                          addSplit(entry.getResultAttr(index, kShardingAttr), *layout));
    else if (!layout->isWhole())
      return emitError(terminator) << "the result " << getEntryResult(entry, index).name << " is "
                                   << layout->describe() << ", and no part of one tensor";
  }
  SmallVector<DictionaryAttr> entryValues;
  for (BlockArgument argument : entry.getArguments()) {
    if (failed(matchForward(argument)))
      return failure();
    NamedAttrList attrs = entry.getArgAttrDict(argument.getArgNumber());
    if (Layout layout = decided.lookup(argument).layout; layout.isSplit())
      attrs.set(kShardingAttr, addSplit(attrs.get(kShardingAttr), layout));
    entryValues.push_back(attrs.getDictionary(entry.getContext()));
  }
  entry.setAllArgAttrs(entryValues);
  updateSignature(entry);
  return success();
}

LogicalResult Sharder::run() {
  auto ops = llvm::to_vector(llvm::make_pointer_range(entry.front().without_terminator()));
  for (Operation *op : ops)
    if (std::optional<OpMapping> mapping = OpMapping::of(op))
      mappings.insert({op, *mapping});
  findGenerators();
  for (Operation *op : ops)
    if (!isFree(op->getResult(0)) && failed(apply(op)))
      return failure();
  return success(succeeded(finishEntryValues()) && succeeded(eraseUnusedGenerators()));
}
