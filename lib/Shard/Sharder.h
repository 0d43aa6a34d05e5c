// Spreads an entry point over one group of ranks, in place.

#ifndef TE_LIB_SHARD_SHARDER_H
#define TE_LIB_SHARD_SHARDER_H

#include "Layout.h"
#include "OpMapping.h"
#include "dialects/te/Signature.h"

namespace mlir::te::shard {

/// For values whose dimensions had names, which of them holds some kind of tokens.
using NamedAxes = DenseMap<Value, int64_t>;

/// How ranks that share a sequence attend: see the option cp-comm-type.
enum class ContextExchange : uint8_t { Heads, Ring, Gather };

/// What a group shares out.
struct Strategy {
  RankGroupAttr ranks;
  /// The columns of GEMMs.
  bool features = false;
  /// The inputs' tokens, along these axes.
  const NamedAxes *tokens = nullptr;
  /// The token axis of other values, if that leaves them columns.
  int64_t usualAxis = 0;
  /// The experts, with room for this multiple of an even share of rows.
  std::optional<double> expertCapacity;
  ContextExchange exchange = ContextExchange::Heads;
};

/// How the parameters of @forward and their gradients lie, by their names.
using KnownLayouts = DenseMap<StringAttr, Layout>;

/// Ops are visited in order. An entry value, and whatever only moves the data of entry values, is
/// *free* until a user says how it is to lie. Every other value gets its layout from the rule of
/// its op. One that is *generated*, of no entry matrix, can also be had in any other split.
class Sharder {
public:
  /// `known` is empty for @forward, which fills it for the other entry points.
  Sharder(func::FuncOp entry, const Strategy &strategy, KnownLayouts &known)
      : entry(entry), strategy(strategy), known(known),
        builder(entry.getLoc(), entry.getContext()) {}

  LogicalResult run();

  const Strategy &getStrategy() const { return strategy; }
  RankGroupAttr getRanks() const { return strategy.ranks; }
  int64_t getSize() const { return strategy.ranks.getSize(); }

  /// Whether every second part of a split is counted from the last rank. Parts then come in pairs.
  bool mirrors() const { return strategy.exchange != ContextExchange::Heads; }
  /// How the group splits an axis of so many tokens.
  Layout splitTokens(int64_t axis, int64_t length) const;

  Shape getWholeShape(Value value) const;
  int64_t getTokenAxis(Value value) const;
  bool isFree(Value value) const;
  bool isGenerated(Value value) const { return generators.contains(value.getDefiningOp()); }

  /// These are null for an op without a mapping, and for a value that has no layout yet.
  const OpMapping *findMapping(Operation *op) const;
  const Layout *findLayout(Value value) const;

  /// The layout of `value`. If it is free, it gets the one that needs no collective.
  FailureOr<Layout> settle(Value value);

  /// Gives an operand this layout, or fails.
  LogicalResult require(OpOperand &operand, const Layout &layout);

  /// For an operand that every rank needs whole, in an op that works on values of `layout`.
  LogicalResult share(OpOperand &operand, const Layout &layout);

  /// The same for a seed: ranks that work on different elements draw different bits.
  LogicalResult shareSeed(OpOperand &operand, const Layout &layout);

  /// Notes the layout of a result or entry value, and in `define` also gives it the type of a
  /// rank's part.
  void record(Value value, const Layout &layout);
  LogicalResult define(Value value, const Layout &layout);

  /// As define, for the value that `finish` makes of `result` and that takes its place.
  LogicalResult defineAfter(Value result, const Layout &layout, function_ref<Value(Value)> finish);

  /// For a result that holds each rank's term of a sum or a maximum. Its users get the whole.
  LogicalResult reduceOverRanks(Value result, Reduction kind);

  /// Fails unless the ranks can share the `length` elements of a dimension in whole `unit`s.
  LogicalResult checkDivides(Value value, int64_t axis, int64_t length, int64_t unit = 1);

  InFlightDiagnostic emitError(Operation *op) const;

  /// Says that `op` cannot take `input` in the layout that it has.
  LogicalResult refuse(Operation *op, Value input) const;

  /// Positioned before the op whose rule runs, or in defineAfter after it.
  ImplicitLocOpBuilder &getBuilder() { return builder; }

  Value reshape(Value value, ArrayRef<Dim> shape);

  /// Sees the rows of `value` as [outer, inner, ...], and gives [inner, outer, ...] the `shape`.
  Value swapRows(Value value, int64_t outer, int64_t inner, ArrayRef<Dim> shape);

  /// Puts the rows of `value`, whose whole has the shape `whole`, in the order of `to`. Only one
  /// of the two layouts is gathered.
  Value reorder(Value value, ArrayRef<Dim> whole, const Layout &from, const Layout &to);

  /// The indices with which the rows of a te.sort_by_expert reach their experts, and come back.
  struct Dispatch {
    PlanSendingOp sending;
    PlanReceivingOp receiving;
  };
  /// By the `rows` of the sort.
  llvm::MapVector<Value, Dispatch> dispatches;
  /// The attentions that become a te.ring_attention once all groups have been spread.
  SmallVector<AttentionOp> rings;

private:
  struct Decided {
    Shape whole;
    Layout layout;
  };

  LogicalResult apply(Operation *op);
  LogicalResult impose(Value value, const Layout &layout);
  void findGenerators();
  LogicalResult regenerate(OpOperand &operand, const Layout &layout);
  LogicalResult eraseUnusedGenerators();
  LogicalResult matchUpdatedArgument(StringAttr name, const Layout &layout);
  LogicalResult matchForward(BlockArgument argument);
  LogicalResult finishEntryValues();
  ArrayAttr addSplit(Attribute earlier, const Layout &layout) const;

  func::FuncOp entry;
  const Strategy &strategy;
  KnownLayouts &known;
  ImplicitLocOpBuilder builder;
  DenseMap<Value, Decided> decided;
  DenseMap<Value, Value> shared;
  DenseMap<Operation *, OpMapping> mappings;
  DenseSet<Operation *> generators;
  /// The splits of each generated value that have been made.
  DenseMap<Value, SmallVector<std::pair<Layout, Value>, 1>> regenerated;
};

/// The rule of any op, and those that have files of their own.
LogicalResult applyRule(Operation *op, Sharder &sharder);
LogicalResult applyRule(GemmOp op, Sharder &sharder);
LogicalResult applyRule(AttentionOp op, Sharder &sharder);
LogicalResult applyRule(RouteOp op, Sharder &sharder);
LogicalResult applyRule(SortByExpertOp op, Sharder &sharder);
LogicalResult applyRule(PermuteOp op, Sharder &sharder);
LogicalResult applyRule(UnpermuteOp op, Sharder &sharder);
LogicalResult applyRule(GroupTableOp op, Sharder &sharder);
LogicalResult applyRule(GroupedGemmOp op, Sharder &sharder);
LogicalResult applyRule(GatherRowsOp op, Sharder &sharder);
LogicalResult applyRule(ScatterAddRowsOp op, Sharder &sharder);
LogicalResult applyRule(LinearCrossEntropyOp op, Sharder &sharder);

/// Whether `table` is an embedding or an output layer whose rows the ranks share out.
bool splitsVocabulary(Value table, const Sharder &sharder);
/// For such a table, and a result that is to have the layout `rows`.
LogicalResult lookUpInOwnRows(GatherRowsOp op, const Layout &rows, Sharder &sharder);

/// Replaces one of Sharder::rings.
void formRingAttention(AttentionOp op, const Strategy &strategy);

/// Splits an op that has a mapping as its operands are split, or so that its matrix has `layout`.
LogicalResult applyMappedRule(Operation *op, Sharder &sharder);
LogicalResult applyMappedRule(Operation *op, const Layout &layout, Sharder &sharder);

/// As Sharder::define, for the ops whose elements depend on their place in the whole.
LogicalResult defineIota(IotaOp op, const Layout &layout, Sharder &sharder);
LogicalResult defineConstant(ConstantOp op, const Layout &layout, Sharder &sharder);

/// Leaves an op whole on every rank.
LogicalResult replicate(Operation *op, Sharder &sharder);

/// As in `"fc.weight"`, or `the result of te.gemm of layer "fc"`.
std::string describeValue(Value value);

} // namespace mlir::te::shard

#endif // TE_LIB_SHARD_SHARDER_H
