#include "Sharder.h"

#include "dialects/te/Ranks.h"
#include "te/Shard/Passes.h"
#include "te/Transforms/Decompose.h"
#include "te/Transforms/EntryValues.h"

namespace mlir::te {
#define GEN_PASS_DEF_SHARDPASS
#include "te/Shard/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::shard;

static SmallVector<Value> getValues(func::FuncOp forward) {
  SmallVector<Value> values(forward.getArguments());
  for (Operation &op : forward.front())
    llvm::append_range(values, op.getResults());
  return values;
}

static NamedAxes findNamedAxes(func::FuncOp forward, StringRef name) {
  NamedAxes axes;
  for (Value value : getValues(forward))
    if (isa<RankedTensorType>(value.getType()))
      for (auto [axis, dim] : llvm::enumerate(getShape(value.getType())))
        if (dim.name && dim.name == name)
          axes.try_emplace(value, int64_t(axis));
  return axes;
}

static void fixSizes(func::FuncOp forward) {
  AttrTypeReplacer replacer;
  replacer.addReplacement([](RankedTensorType type) {
    Shape shape = getShape(type);
    for (Dim &dim : shape)
      dim.name = {};
    return getTensorType(shape, type.getElementType());
  });
  replacer.recursivelyReplaceElementsIn(forward, /*replaceAttrs=*/true, /*replaceLocs=*/false,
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
    if (entry.getName() != kForwardEntry)
      return entry.emitError() << "a program is sharded before it has a @" << entry.getName()
                               << "; give only its @forward";
    for (Operation &op : entry.front())
      if (isa<DenseOp, GroupedDenseOp>(op))
        return op.emitOpError() << "must be lowered before it is sharded; run te-lower-dense";
  }
  return success();
}

/// Returns the rows that each dispatch drops.
static LogicalResult reportOverflow(func::FuncOp forward, const Sharder &sharder) {
  for (auto [index, entry] : llvm::enumerate(sharder.dispatches)) {
    std::string name = kDroppedRows.str() + (index ? "_" + std::to_string(index) : "");
    if (hasEntryValue(forward, name))
      return forward.emitError() << "spreading experts adds a tensor named \"" << name
                                 << "\", but the program has one; rename it";
    PlanSendingOp sending = entry.second.sending;
    addResult(forward, sending.getDropped(), name, Role::Statistic);
  }
  return success();
}

/// A group over which no parameter or input is split would only repeat work.
static LogicalResult verifyUsed(ModuleOp module, const Sharder &sharder) {
  StringRef name = sharder.getRanks().getName();
  if (sharder.getStrategy().expertCapacity && sharder.dispatches.empty())
    return emitError(module.getLoc())
           << name << " has no effect: the program routes no tokens to experts";
  if (!llvm::is_contained(getRankGroups(module), sharder.getRanks()))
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
    if (tp == 1 && cp == 1 && ep == 1)
      return success();
    if (failed(verifyShardable(module)))
      return failure();

    auto forward = module.lookupSymbol<func::FuncOp>(kForwardEntry);
    pinEntryValueNames(forward);
    decomposeIf(forward.front(), leavesMappingToDecomposition);
    eraseDeadOps(forward);
    NamedAxes sequences = findNamedAxes(forward, "seq"), batches = findNamedAxes(forward, "batch");
    fixSizes(forward);

    auto spread = [&](StringRef name, int64_t size, Strategy strategy) {
      if (size == 1)
        return success();
      strategy.ranks = RankGroupAttr::getChecked(emitOptionError, &getContext(), name, size);
      if (!strategy.ranks)
        return failure();
      Sharder sharder(forward, strategy);
      return success(succeeded(sharder.run()) && succeeded(verifyUsed(module, sharder)) &&
                     succeeded(reportOverflow(forward, sharder)));
    };
    // Heads are split over tp first, so that cp trades within each rank's share of them.
    return success(
        succeeded(spread("tp", tp,
                         {.features = true,
                          .tokens = sequenceParallel ? &sequences : nullptr,
                          .usualAxis = 1})) &&
        succeeded(spread("cp", cp, {.tokens = &sequences, .usualAxis = 1})) &&
        succeeded(spread("ep", ep, {.tokens = &batches, .expertCapacity = expertCapacity})));
  }
};
} // namespace
