#include "Lookahead.h"

#include "llvm/ADT/TypeSwitch.h"

#include <set>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::shard;

/// The columns at which parts begin.
using Cuts = std::set<int64_t>;

static void addShifted(Cuts &cuts, const Cuts &inner, int64_t offset) {
  cuts.insert(offset);
  for (int64_t cut : inner)
    cuts.insert(offset + cut);
}

/// Where the entry values that make up a weight meet along `axis`.
static Cuts findSeams(Value weight, int64_t axis) {
  Operation *producer = weight.getDefiningOp();
  if (isa_and_present<ConvertOp, CopyOp, FanOutOp>(producer))
    return findSeams(producer->getOperand(0), axis);
  if (auto transpose = dyn_cast_if_present<TransposeOp>(producer))
    return findSeams(transpose.getInput(), transpose.getPermutation()[axis]);
  Cuts cuts;
  if (auto concat = dyn_cast_if_present<ConcatOp>(producer);
      concat && int64_t(concat.getAxis()) == axis) {
    int64_t offset = 0;
    for (Value part : concat.getInputs()) {
      addShifted(cuts, findSeams(part, axis), offset);
      offset += getShape(part.getType())[axis].bound;
    }
  }
  return cuts;
}

namespace {
class Explorer {
public:
  Explorer(GemmOp gemm, const Sharder &sharder, Lookahead &ahead)
      : gemm(gemm), sharder(sharder), ahead(ahead) {}

  Cuts run() {
    Cuts cuts = visit(gemm);
    for (OpOperand *operand : partners)
      if (!ahead.obstacle && !visited.contains(operand->get()) && !canBeSplit(operand->get()))
        ahead.obstacle = operand->getOwner();
    return cuts;
  }

private:
  using Needed = std::optional<Cuts>;

  /// The cuts that the users of `value` need.
  Cuts visit(Value value) {
    if (auto found = visited.find(value); found != visited.end())
      return found->second;
    Cuts cuts;
    for (OpOperand &use : value.getUses())
      if (std::optional<Cuts> needed = follow(use))
        cuts.merge(*needed);
      else if (!ahead.obstacle)
        ahead.obstacle = use.getOwner();
    return visited[value] = cuts;
  }

  /// Whether a value that is not made of the GEMM's result can have its columns split too.
  bool canBeSplit(Value value) const {
    if (sharder.isGenerated(value) || (sharder.isFree(value) && value.hasOneUse()))
      return true;
    if (const Layout *layout = sharder.findLayout(value))
      return layout->cutsColumnsOf(sharder.getWholeShape(value));
    if (!value.hasOneUse())
      return false;
    // A layer beside this one, as in a gated MLP, will decide in the same way.
    Operation *producer = value.getDefiningOp();
    if (auto beside = dyn_cast<GemmOp>(producer))
      return beside.getLhs() == gemm->getOperand(0);
    const OpMapping *mapping = sharder.findMapping(producer);
    return mapping && mapping->segment == 1 && producer->getNumOperands() == 1 &&
           mapping->results.front().kind == Mapping::Full &&
           mapping->operands.front().kind == Mapping::Full && canBeSplit(producer->getOperand(0));
  }

  Needed followMapping(OpOperand &use, const OpMapping &mapping) {
    Operation *user = use.getOwner();
    int64_t columns = mapping.getColumns();
    ValueMapping own = mapping.operands[use.getOperandNumber()];
    ahead.needsOrder |= mapping.needsOrder;
    if (own.columns == 0 || mapping.segment == columns)
      return std::nullopt;
    for (auto [operand, how] : llvm::zip_equal(user->getOpOperands(), mapping.operands)) {
      Value other = operand.get();
      if (&operand == &use)
        continue;
      // What each rank holds of a program is stable, and for a sum of layers that is all of them.
      if (isa<AddOp>(user) && !sharder.isGenerated(other) &&
          !(sharder.isFree(other) && other.hasOneUse()))
        return std::nullopt;
      if (how.columns)
        partners.push_back(&operand);
      else if (const Layout *layout = sharder.findLayout(other); layout && !layout->isWhole())
        return std::nullopt;
    }

    // A result without columns to split is reduced over the ranks, and is then whole.
    Cuts cuts;
    for (auto [result, how] : llvm::zip_equal(user->getResults(), mapping.results))
      for (int64_t cut : how.columns ? visit(result) : Cuts())
        cuts.insert(cut * (columns / how.columns));
    Cuts needed;
    for (int64_t cut : cuts)
      needed.insert(cut / std::max<int64_t>(columns / own.columns, 1));
    // Each half of a gated input is cut as the result is.
    for (int64_t offset = columns; offset < own.columns; offset += columns)
      addShifted(needed, cuts, offset);
    return needed;
  }

  /// Nothing if the user cannot do with a share of the columns.
  Needed follow(OpOperand &use) {
    Operation *user = use.getOwner();
    if (const OpMapping *mapping = sharder.findMapping(user))
      return followMapping(use, *mapping);
    int64_t columns = getColumns(use.get().getType());
    bool isFirst = use.getOperandNumber() == 0;
    ahead.needsOrder |=
        isa<AttentionOp, ScatterAddRowsOp, ReshapeOp, TransposeOp, func::ReturnOp>(user);
    auto passIf = [&](bool holds) { return holds ? Needed(visit(user->getResult(0))) : Needed(); };
    return TypeSwitch<Operation *, Needed>(user)
        .Case([&](func::ReturnOp) { return Cuts(); })
        .Case([&](GemmOp op) {
          return isFirst && op.getLhsDirection() == Direction::Rowwise ? Cuts() : Needed();
        })
        .Case([&](AttentionOp op) {
          // A rank has one run of heads, so they cannot follow a cut.
          Cuts cuts = visit(op.getOutput());
          cuts.erase(0);
          cuts.erase(getColumns(op.getOutput().getType()));
          return cuts.empty() ? cuts : Needed();
        })
        .Case<GatherRowsOp, ScatterAddRowsOp>([&](auto) { return passIf(true); })
        .Case([&](TransposeOp op) {
          return passIf(op.getPermutation().back() == std::ssize(op.getPermutation()) - 1);
        })
        .Case([&](ReshapeOp op) {
          if (llvm::all_of(op->getUsers(), llvm::IsaPred<func::ReturnOp>))
            return Needed(Cuts());
          return passIf(getColumns(op.getType()) == columns);
        })
        .Case([&](SliceOp op) {
          if (int64_t(op.getAxis()) != cast<ShapedType>(op.getType()).getRank() - 1)
            return passIf(true);
          auto offset = int64_t(op.getOffset());
          Cuts cuts = {offset + getColumns(op.getType())};
          addShifted(cuts, visit(op), offset);
          return Needed(cuts);
        })
        .Default(Needed());
  }

  GemmOp gemm;
  const Sharder &sharder;
  Lookahead &ahead;
  DenseMap<Value, Cuts> visited;
  /// The other operands of the ops that were visited, whose columns would have to be split alike.
  SmallVector<OpOperand *> partners;
};
} // namespace

Lookahead shard::lookAhead(GemmOp gemm, const Sharder &sharder) {
  Lookahead ahead;
  Cuts cuts = Explorer(gemm, sharder, ahead).run();
  cuts.merge(findSeams(gemm.getRhs(), gemm.getRhsDirection() == Direction::Rowwise ? 0 : 1));
  cuts.insert(getColumns(gemm.getType()));
  cuts.erase(0);
  int64_t begin = 0;
  for (int64_t cut : cuts)
    ahead.parts.push_back(cut - std::exchange(begin, cut));
  return ahead;
}
