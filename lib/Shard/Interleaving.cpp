#include "Interleaving.h"

#include "dialects/te/Ranks.h"
#include "dialects/te/Signature.h"
#include "llvm/ADT/SmallVectorExtras.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::shard;

/// What an event between two streams costs, in microseconds.
constexpr double kEvent = 3;

static bool isScheduled(Operation *op) { return isProduct(op) || isCollective(op); }

static bool isWeight(Value value) {
  if (auto argument = dyn_cast<BlockArgument>(value))
    return getEntryValue(argument).role == Role::Parameter;
  Operation *producer = value.getDefiningOp();
  return isa<ConcatOp, ConvertOp, ReshapeOp, TransposeOp>(producer) &&
         llvm::all_of(producer->getOperands(), isWeight);
}

/// The casts of weights share a launch, which comes before the first product.
static double timeWeightCasts(func::FuncOp entry) {
  double time = 0;
  for (Operation &op : entry.front())
    if (isa<QuantizeOp, BlockQuantizeOp>(op) && isWeight(op.getOperand(0)))
      for (Type type : llvm::concat<Type>(op.getOperandTypes(), op.getResultTypes()))
        time += Timing::stream(type);
  return time;
}

/// A product, with the kernels that turn gathered codes for it.
static double timeWithTurns(Operation *product, const Timing &timing) {
  double time = timing.compute(product);
  for (Value operand : product->getOperands())
    if (auto cast = operand.getDefiningOp<QuantizeOp>();
        cast && cast.getInput().getDefiningOp<DequantizeOp>())
      time += 2 * Timing::stream(operand.getType());
  return time;
}

Interleaving::Interleaving(func::FuncOp entry, const Timing &timing, bool always)
    : entry(entry), timing(timing), always(always), weightCasts(timeWeightCasts(entry)) {
  findSources();
  classify();
  while (!critical.empty()) {
    Operation *op = critical.front();
    if (isProduct(op) && weightCasts > 0)
      run(std::exchange(weightCasts, 0));
    fillStall(op);
    place(op);
    startReadyCollectives();
  }
  // Those whose operands have arrived go first.
  while (!fillers.empty())
    place(*llvm::min_element(
        fillers, [&](Operation *a, Operation *b) { return getStall(a) < getStall(b); }));
  for (Operation *collective : llvm::to_vector(llvm::make_first_range(transfers)))
    await(collective);
}

void Interleaving::findSources() {
  for (Operation &op : entry.front()) {
    SetVector<Operation *> found;
    for (Value operand : op.getOperands()) {
      Operation *producer = operand.getDefiningOp();
      if (producer && isScheduled(producer))
        found.insert(producer);
      else if (producer)
        found.set_union(sources.at(producer));
    }
    sources[&op] = std::move(found);
  }
}

void Interleaving::classify() {
  SmallVector<Operation *> ops =
      llvm::filter_to_vector(llvm::make_pointer_range(entry.front()), isScheduled);
  for (Operation *op : ops) {
    for (Operation *source : sources.at(op))
      readers[source].push_back(op);
    unfinished[op] = sources.at(op).size();
    if (isCollective(op) && sources.at(op).empty())
      ready.push_back(op);
  }
  auto isFiller = [&](Operation *op) { return isWeightGradient(op) && !readers.contains(op); };
  for (Operation *op : ops) {
    if (isFiller(op))
      fillers.insert(op);
    else if (isCollective(op) && sources.at(op).empty() && readers.contains(op) &&
             llvm::all_of(readers.at(op), isFiller))
      prefetches.insert(op);
    else
      critical.insert(op);
  }
}

void Interleaving::finish(Operation *op) {
  for (Operation *reader : readers.lookup(op))
    if (--unfinished[reader] == 0 && isCollective(reader))
      ready.push_back(reader);
}

/// For how long `op` would wait for its operands, if it came next.
double Interleaving::getStall(Operation *op) const {
  double end = now;
  if (unfinished.at(op) == 0)
    return 0;
  for (Operation *source : llvm::reverse(sources.at(op))) {
    if (!placed.contains(source))
      return std::numeric_limits<double>::infinity();
    end = std::max(end, transfers.lookup(source).end);
  }
  return end - now;
}

void Interleaving::run(double duration) {
  for (Operation *collective : std::exchange(unhidden, {}))
    transfers[collective].overlapped = !transfers[collective].awaited;
  now += duration;
}

void Interleaving::start(Operation *collective) {
  linkFree = std::max(linkFree, now) + timing.transfer(collective);
  transfers[collective].end = linkFree;
  unhidden.push_back(collective);
}

void Interleaving::await(Operation *collective) {
  Transfer &transfer = transfers[collective];
  if (std::exchange(transfer.awaited, true))
    return;
  transfer.exposed = std::max(transfer.end - now, 0.0);
  now += transfer.exposed;
  steps.push_back({collective, /*isWait=*/true});
  finish(collective);
}

void Interleaving::place(Operation *op) {
  if (!placed.insert(op).second)
    return;
  bool isCritical = critical.remove(op);
  fillers.remove(op);
  prefetches.remove(op);
  for (Operation *source : sources.at(op))
    place(source);
  for (Operation *source : llvm::make_filter_range(sources.at(op), isCollective))
    await(source);
  if (isCritical && isProduct(op))
    prefetchBeside(op);
  steps.push_back({op, /*isWait=*/false});
  if (isCollective(op))
    return start(op);
  run(timeWithTurns(op, timing));
  finish(op);
}

void Interleaving::startReadyCollectives() {
  llvm::sort(ready, [](Operation *a, Operation *b) { return a->isBeforeInBlock(b); });
  for (Operation *op : std::exchange(ready, {}))
    if (critical.contains(op))
      place(op);
}

/// Starts the gathers that end before `product` does, and in any case those for its own layer.
void Interleaving::prefetchBeside(Operation *product) {
  StringAttr layer = getLayer(product);
  double end = now + timing.compute(product);
  for (Operation *gather : llvm::to_vector(prefetches)) {
    bool isOwn = llvm::any_of(readers.at(gather), [&](Operation *filler) {
      return getLayer(filler) == layer && fillers.contains(filler);
    });
    if (isOwn || std::max(linkFree, now) + timing.transfer(gather) <= end)
      place(gather);
  }
}

void Interleaving::fillStall(Operation *op) {
  // A ring has work of its own.
  bool takesAny = always && llvm::none_of(sources.at(op), llvm::IsaPred<RingExchangeOp>);
  double stall = getStall(op);
  for (Operation *filler : llvm::to_vector(fillers)) {
    if (stall == 0)
      return;
    // The filler's own operands travel on the same link, and must come before those of `op`.
    double room = stall - getStall(filler);
    if (!(room > 0))
      continue;
    double time = timeWithTurns(filler, timing);
    if (std::min(room, time) > (takesAny ? 0 : time * timing.getSlowdown() + kEvent)) {
      place(filler);
      stall = getStall(op);
    }
  }
}

void Interleaving::apply() {
  Operation *terminator = entry.front().getTerminator();
  // Each other op follows the step that ends the last of its sources.
  DenseMap<Operation *, size_t> ends;
  for (auto [index, step] : llvm::enumerate(steps))
    ends[step.op] = index + 1;
  std::vector<SmallVector<Operation *>> followers(steps.size() + 1);
  for (Operation &op : entry.front().without_terminator()) {
    size_t last = 0;
    for (Operation *source : sources.at(&op))
      last = std::max(last, ends.at(source));
    if (!isScheduled(&op))
      followers[last].push_back(&op);
  }
  auto appendFollowers = [&, next = followers.begin()]() mutable {
    for (Operation *op : *next++)
      op->moveBefore(terminator);
  };

  appendFollowers();
  OpBuilder builder(terminator);
  for (auto [op, isWait] : steps) {
    if (!isWait)
      op->moveBefore(terminator);
    if (isWait && isOverlapped(op)) {
      op->setAttr("start", builder.getUnitAttr());
      for (Value result : op->getResults()) {
        auto wait = WaitOp::create(builder, op->getLoc(), result.getType(), result);
        result.replaceAllUsesExcept(wait, wait);
      }
    }
    appendFollowers();
  }
  // A chunk's block scales may need a copy, which should not delay the first GEMM of a ring.
  for (ChunkOp chunk : llvm::to_vector(entry.getOps<ChunkOp>()))
    if (chunk->hasOneUse() && isProduct(*chunk->user_begin()))
      chunk->moveBefore(*chunk->user_begin());
}
