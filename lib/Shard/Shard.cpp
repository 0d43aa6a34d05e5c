#include "Sharder.h"

#include "dialects/te/Ranks.h"
#include "dialects/te/Scalar.h"
#include "te/Shard/Passes.h"
#include "te/Transforms/Decompose.h"
#include "te/Transforms/EntryValues.h"
#include "llvm/ADT/StringSwitch.h"

namespace mlir::te {
#define GEN_PASS_DEF_SHARDPASS
#include "te/Shard/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::shard;

static NamedAxes findNamedAxes(ArrayRef<func::FuncOp> entries, StringRef name) {
  SmallVector<Value> values;
  for (func::FuncOp entry : entries) {
    llvm::append_range(values, entry.getArguments());
    for (Operation &op : entry.front())
      llvm::append_range(values, op.getResults());
  }
  NamedAxes axes;
  for (Value value : values)
    if (isa<RankedTensorType>(value.getType()))
      for (auto [axis, dim] : llvm::enumerate(getShape(value.getType())))
        if (dim.name && dim.name == name)
          axes.try_emplace(value, int64_t(axis));
  return axes;
}

static void fixSizes(func::FuncOp entry) {
  AttrTypeReplacer replacer;
  replacer.addReplacement([](RankedTensorType type) {
    Shape shape = getShape(type);
    for (Dim &dim : shape)
      dim.name = {};
    return getTensorType(shape, type.getElementType());
  });
  replacer.recursivelyReplaceElementsIn(entry, /*replaceAttrs=*/true, /*replaceLocs=*/false,
                                        /*replaceTypes=*/true);
}

/// A composite of codes, or of nothing, is whole on every rank anyway.
static bool leavesMappingToDecomposition(Operation *op) {
  return isa<CompositeOpInterface>(op) && !isa<DimensionMappingOpInterface>(op) &&
         !op->hasTrait<OpaqueDimensions>() && llvm::any_of(op->getOperandTypes(), isFloatTensor);
}

static LogicalResult verifyShardable(ModuleOp module) {
  if (failed(verifyProgram(module)))
    return failure();
  if (SmallVector<RankGroupAttr> groups = getRankGroups(module); !groups.empty())
    return emitError(module.getLoc()) << "the program is spread over \"" << groups.front().getName()
                                      << "\" already; shard the program for one rank";
  for (auto entry : module.getOps<func::FuncOp>()) {
    if (entry.getName() != kForwardEntry &&
        !(isDeclaredEntryPoint(entry) && module.lookupSymbol(kForwardEntry)))
      return entry.emitError() << "a program is sharded before it has a @" << entry.getName()
                               << "; give only its @forward";
    for (Operation &op : entry.front())
      if (isa<DenseOp, GroupedDenseOp>(op))
        return op.emitOpError() << "must be lowered before it is sharded; run te-lower-dense";
  }
  return success();
}

/// Returns the rows that each dispatch drops.
static LogicalResult reportOverflow(func::FuncOp entry, const Sharder &sharder) {
  for (auto [index, dispatch] : llvm::enumerate(sharder.dispatches)) {
    std::string name = kDroppedRows.str() + (index ? "_" + std::to_string(index) : "");
    if (hasEntryValue(entry, name))
      return entry.emitError() << "spreading experts adds a tensor named \"" << name
                               << "\", but the program has one; rename it";
    PlanSendingOp sending = dispatch.second.sending;
    addResult(entry, sending.getDropped(), name, Role::Statistic);
  }
  return success();
}

/// Whether `op` only adds up its operands, which are FP32 scalars, each once.
static bool isSumOfScalars(MapOp op) {
  Type scalar = RankedTensorType::get({}, Float32Type::get(op.getContext()));
  return op.getNumResults() == 1 && op.getType(0) == scalar &&
         llvm::all_of(op.getBody()->getArguments(), std::mem_fn(&Value::hasOneUse)) &&
         llvm::all_of(op.getBody()->without_terminator(), [](Operation &each) {
           return getScalarKind(&each) == ScalarKind::Add && each.hasOneUse();
         });
}

/// A sum of sums over the ranks, such as the square of the gradients' norm, takes one all-reduce.
static void mergeAllReduces(func::FuncOp entry, RankGroupAttr ranks) {
  for (MapOp op : llvm::to_vector(llvm::make_filter_range(entry.getOps<MapOp>(), isSumOfScalars))) {
    SmallVector<Value> terms, others;
    for (Value operand : op.getInputs()) {
      auto sum = operand.getDefiningOp<AllReduceOp>();
      if (sum && sum.getKind() == Reduction::Sum && sum.getRanks() == ranks && sum->hasOneUse())
        terms.push_back(sum.getInput());
      else
        others.push_back(operand);
    }
    if (terms.size() < 2)
      continue;
    ImplicitLocOpBuilder builder(op.getLoc(), op);
    auto addUp = [&](ArrayRef<Value> values) {
      Value sum = createMap(builder, op.getType(0), values, [](ArrayRef<Scalar> each) {
        return Scalars{llvm::accumulate(each.drop_front(), each.front(), std::plus<Scalar>())};
      })[0];
      sum.getDefiningOp()->setDiscardableAttrs(op->getDiscardableAttrDictionary());
      return sum;
    };
    others.push_back(
        AllReduceOp::create(builder, op.getType(0), Reduction::Sum, addUp(terms), ranks));
    op.getResult(0).replaceAllUsesWith(addUp(others));
    auto merged = llvm::to_vector(op.getInputs());
    op.erase();
    for (Value operand : merged)
      if (operand.use_empty())
        operand.getDefiningOp()->erase();
  }
}

/// `entries` start with @forward. Adds the attentions that are to become rings to `rings`.
static LogicalResult spread(ArrayRef<func::FuncOp> entries, const Strategy &strategy,
                            SmallVector<std::pair<AttentionOp, Strategy>> &rings) {
  KnownLayouts known;
  bool dispatches = false;
  for (func::FuncOp entry : entries) {
    Sharder sharder(entry, strategy, known);
    if (failed(sharder.run()) || failed(reportOverflow(entry, sharder)))
      return failure();
    mergeAllReduces(entry, strategy.ranks);
    dispatches |= !sharder.dispatches.empty();
    for (AttentionOp attention : sharder.rings)
      rings.emplace_back(attention, strategy);
  }
  // A group over which no parameter or input is split would only repeat work.
  auto module = entries.front()->getParentOfType<ModuleOp>();
  StringRef name = strategy.ranks.getName();
  if (strategy.expertCapacity && !dispatches)
    return emitError(module.getLoc())
           << name << " has no effect: the program routes no tokens to experts";
  if (!llvm::is_contained(getRankGroups(module), strategy.ranks))
    return emitError(module.getLoc())
           << name << " has no effect: no op of the program can be split";
  return success();
}

namespace {
struct Shard : te::impl::ShardPassBase<Shard> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(shard(getOperation())))
      signalPassFailure();
  }

  LogicalResult shard(ModuleOp module) {
    auto emitOptionError = [&] { return emitError(module.getLoc()); };
    if (sequenceParallel && tp == 1)
      return emitOptionError() << "sequence-parallel needs a tp of 2 or more";
    if (!(expertCapacity > 0))
      return emitOptionError() << "expert-capacity must be positive";
    auto exchange = llvm::StringSwitch<std::optional<ContextExchange>>(cpCommType)
                        .Case("a2a", ContextExchange::Heads)
                        .Case("p2p", ContextExchange::Ring)
                        .Case("all_gather", ContextExchange::Gather)
                        .Default(std::nullopt);
    if (!exchange)
      return emitOptionError() << "cp-comm-type must be a2a, p2p or all_gather";
    if (tp == 1 && cp == 1 && ep == 1)
      return success();
    if (failed(verifyShardable(module)))
      return failure();

    SmallVector<func::FuncOp> entries = {module.lookupSymbol<func::FuncOp>(kForwardEntry)};
    llvm::copy_if(module.getOps<func::FuncOp>(), std::back_inserter(entries), isDeclaredEntryPoint);
    for (func::FuncOp entry : entries) {
      pinEntryValueNames(entry);
      decomposeIf(entry.front(), leavesMappingToDecomposition);
      eraseDeadOps(entry);
    }
    NamedAxes sequences = findNamedAxes(entries, "seq"), batches = findNamedAxes(entries, "batch");
    llvm::for_each(entries, fixSizes);

    std::array<std::tuple<StringRef, int64_t, Strategy>, 3> groups = {{
        {"tp",
         tp,
         {.features = true, .tokens = sequenceParallel ? &sequences : nullptr, .usualAxis = 1}},
        {"cp", cp, {.tokens = &sequences, .usualAxis = 1, .exchange = *exchange}},
        {"ep", ep, {.tokens = &batches, .expertCapacity = expertCapacity}},
    }};
    // Heads are split over tp first, so that cp trades within each rank's share of them. But a
    // ring's runs are cut from the whole sequence, before tp shares out a rank's tokens.
    if (exchange != ContextExchange::Heads)
      std::swap(groups[0], groups[1]);
    SmallVector<std::pair<AttentionOp, Strategy>> rings;
    for (auto &[name, size, strategy] : groups) {
      if (size == 1)
        continue;
      strategy.ranks = RankGroupAttr::getChecked(emitOptionError, &getContext(), name, size);
      if (!strategy.ranks || failed(spread(entries, strategy, rings)))
        return failure();
    }
    for (auto &[attention, strategy] : rings)
      formRingAttention(attention, strategy);
    return success();
  }
};
} // namespace
