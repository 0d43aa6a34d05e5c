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
  if (isa_and_present<ConvertOp, CopyOp>(producer))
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
  Explorer(const Sharder &sharder, Lookahead &ahead) : sharder(sharder), ahead(ahead) {}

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

private:
  using Needed = std::optional<Cuts>;

  /// Nothing if the user cannot do with a share of the columns.
  Needed follow(OpOperand &use) {
    Operation *user = use.getOwner();
    int64_t columns = getColumns(use.get().getType());
    bool isFirst = use.getOperandNumber() == 0;
    ahead.needsOrder |= isa<RopeOp, AttentionOp, ReshapeOp, TransposeOp, func::ReturnOp>(user);
    auto passIf = [&](bool holds) { return holds ? Needed(visit(user->getResult(0))) : Needed(); };
    return TypeSwitch<Operation *, Needed>(user)
        .Case([&](func::ReturnOp) { return Cuts(); })
        .Case([&](GemmOp op) {
          return isFirst && op.getLhsDirection() == Direction::Rowwise ? Cuts() : Needed();
        })
        .Case<ConvertOp, CopyOp, DropoutOp, RopeOp>([&](auto) { return passIf(true); })
        .Case([&](AttentionOp op) {
          // A rank has one run of heads, so they cannot follow a cut.
          Cuts cuts = visit(op.getOutput());
          cuts.erase(0);
          cuts.erase(getColumns(op.getOutput().getType()));
          return cuts.empty() ? cuts : Needed();
        })
        .Case([&](NormOp op) {
          return passIf(isFirst && getColumns(op.getGamma().getType()) < columns);
        })
        .Case([&](AddOp op) {
          Value other = op->getOperand(isFirst ? 1 : 0);
          return passIf(visited.contains(other) || (sharder.isFree(other) && other.hasOneUse()));
        })
        .Case([&](TransposeOp op) {
          return passIf(op.getPermutation().back() == std::ssize(op.getPermutation()) - 1);
        })
        .Case([&](ReshapeOp op) {
          if (llvm::all_of(op->getUsers(), llvm::IsaPred<func::ReturnOp>))
            return Needed(Cuts());
          return passIf(getColumns(op.getType()) == columns);
        })
        .Case([&](ActivationOp op) {
          Cuts cuts = visit(op);
          if (isGated(op.getKind()))
            addShifted(cuts, visit(op), columns / 2);
          return cuts;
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

  const Sharder &sharder;
  Lookahead &ahead;
  DenseMap<Value, Cuts> visited;
};
} // namespace

Lookahead shard::lookAhead(GemmOp gemm, const Sharder &sharder) {
  Lookahead ahead;
  Cuts cuts = Explorer(sharder, ahead).visit(gemm);
  cuts.merge(findSeams(gemm.getRhs(), gemm.getRhsDirection() == Direction::Rowwise ? 0 : 1));
  cuts.insert(getColumns(gemm.getType()));
  cuts.erase(0);
  int64_t begin = 0;
  for (int64_t cut : cuts)
    ahead.parts.push_back(cut - std::exchange(begin, cut));
  return ahead;
}
