#include "Layers.h"
#include "Transfers.h"
#include "te/Transforms/EntryValues.h"
#include "te/Transforms/Passes.h"
#include "llvm/ADT/StringSet.h"

namespace mlir::te {
#define GEN_PASS_DEF_ADDSTATISTICSPASS
#include "te/Transforms/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;

namespace {
class StatisticsBuilder {
public:
  explicit StatisticsBuilder(ModuleOp module);

  /// Calls must follow the order of the entry points.
  void add(Operation *cast, Value groups, bool hadamard, NewEntryValues &entryValues);

private:
  /// The name of the GEMM operand that `copy` becomes, in whichever entry point, or nothing.
  std::string findOperandName(Value copy) const;
  std::string chooseName(Operation *cast) const;

  /// Without their recipes.
  DenseMap<StringAttr, Layer> layers;
  /// The arguments that another entry point computes.
  DenseMap<StringAttr, Value> handedOver;
  llvm::StringSet<> ofForward;
  /// The names of all entry values.
  llvm::StringSet<> taken;
  llvm::StringMap<unsigned> lastSuffixes;
  /// The statistics of each prepared weight, which several entry points may make.
  DenseMap<StringAttr, std::string> stemsOfWeights;
};
} // namespace

StatisticsBuilder::StatisticsBuilder(ModuleOp module) {
  for (auto entry : module.getOps<func::FuncOp>()) {
    pinEntryValueNames(entry);
    for (unsigned index : llvm::seq(entry.getNumArguments()))
      taken.insert(getEntryArgument(entry, index).name);
    for (unsigned index : llvm::seq(entry.getNumResults()))
      taken.insert(getEntryResult(entry, index).name);
    for (BlockArgument argument : entry.getArguments())
      if (EntryValue entryValue = getEntryValue(argument);
          entryValue.role == Role::Saved || entryValue.role == Role::PreparedWeight)
        handedOver.try_emplace(entryValue.name, argument);
    for (auto gemm : entry.getOps<GemmOpInterface>())
      if (gemm.isScaled() && gemm.getRole() == GemmRole::Fprop)
        layers[gemm.getLayerAttr()].hasColumnwiseWeight =
            gemm.getRhsDirection() == Direction::Columnwise;
  }
}

std::string StatisticsBuilder::findOperandName(Value copy) const {
  for (OpOperand &use : copy.getUses()) {
    Operation *user = use.getOwner();
    if (auto gemm = dyn_cast<GemmOpInterface>(user); gemm && gemm.isScaled()) {
      auto [left, right] = layers.lookup(gemm.getLayerAttr()).getOperands(gemm.getRole());
      return gemm.getLayerAttr().str() +
             getSuffix(use == gemm.getLhsMutable() ? left : right).str();
    }
    Value next;
    if (isa<AllGatherOp, SliceOp, SwizzleOp>(user))
      next = user->getResult(0);
    else if (user->hasOneUse() && isTurn(*user->user_begin()))
      next = user->user_begin()->getResult(0);
    else if (isa<func::ReturnOp>(user))
      next = handedOver.lookup(getReturnedValue(use).name);
    if (std::string name = next ? findOperandName(next) : ""; !name.empty())
      return name;
  }
  return "";
}

std::string StatisticsBuilder::chooseName(Operation *cast) const {
  for (Value copy : cast->getResults())
    if (std::string name = findOperandName(copy); !name.empty())
      return name;
  for (OpOperand &use : cast->getUses())
    if (isa<func::ReturnOp>(use.getOwner()) && getReturnedValue(use).role != Role::Saved)
      return getReturnedValue(use).name.str();
  auto argument = dyn_cast<BlockArgument>(cast->getOperand(0));
  return argument ? getEntryValue(argument).name.str() : "cast";
}

/// Replaces `cast` by the same op with counts, and returns those.
static Value addCounts(Operation *cast) {
  OpBuilder builder(cast);
  SmallVector<Type> types(cast->getResultTypes());
  types.push_back(getTensorType(Dim{kNumCounts}, builder.getI64Type()));
  Operation *counting =
      builder.create(cast->getLoc(), cast->getName().getIdentifier(), cast->getOperands(), types,
                     cast->getAttrDictionary().getValue());
  cast->replaceAllUsesWith(counting->getResults().drop_back());
  cast->erase();
  return counting->getResults().back();
}

/// The name of the prepared weight that `cast` gives, or null.
static StringAttr findPreparedWeight(Operation *cast) {
  for (OpOperand &use : cast->getUses())
    if (isa<func::ReturnOp>(use.getOwner()) && getReturnedValue(use).role == Role::PreparedWeight)
      return getReturnedValue(use).name;
  return nullptr;
}

void StatisticsBuilder::add(Operation *cast, Value groups, bool hadamard,
                            NewEntryValues &entryValues) {
  auto entry = cast->getParentOfType<func::FuncOp>();
  std::string name = chooseName(cast);
  auto type = llvm::cast<QuantizedType>(cast->getResult(0).getType());
  if (!type.isPerTensor())
    name += "." + stringifyDirection(type.getDirection()).str();
  if (entry.getName() == kForwardEntry)
    ofForward.insert(name);
  else if (entry.getName() == kBackwardEntry && ofForward.contains(name))
    return;

  StringAttr weight = findPreparedWeight(cast);
  std::string stem = stemsOfWeights.lookup(weight);
  if (stem.empty()) {
    stem = "stats." + name;
    while (taken.contains(stem + ".amax") || taken.contains(stem + ".counts"))
      stem = "stats." + name + "_" + std::to_string(++lastSuffixes[name]);
  }
  if (weight)
    stemsOfWeights[weight] = stem;
  OpBuilder builder(cast);
  Value amax =
      AmaxOp::create(builder, cast->getLoc(), getPerGroupType(cast->getContext(), type.getGroups()),
                     cast->getOperand(0), groups, hadamard);
  for (auto [value, suffix] : {std::pair(amax, ".amax"), {addCounts(cast), ".counts"}}) {
    taken.insert(stem + suffix);
    entryValues.addResult(value, stem + suffix, Role::Statistic);
  }
}

namespace {
struct AddStatistics : te::impl::AddStatisticsPassBase<AddStatistics> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (failed(verifyProgram(module)))
      return signalPassFailure();
    IRRewriter rewriter(&getContext());
    module.walk([&](RequantizeOp op) { rewriter.replaceOp(op, decompose(rewriter, op)); });

    StatisticsBuilder builder(module);
    bool hasCasts = false;
    SmallVector<func::FuncOp> entries;
    for (StringRef name : {kQuantizeWeightsEntry, kForwardEntry, kBackwardEntry})
      if (auto entry = module.lookupSymbol<func::FuncOp>(name))
        entries.push_back(entry);
    llvm::copy_if(module.getOps<func::FuncOp>(), std::back_inserter(entries), isDeclaredEntryPoint);
    for (func::FuncOp entry : entries) {
      NewEntryValues entryValues(entry);
      for (Operation &op : llvm::make_early_inc_range(entry.front())) {
        hasCasts |= isa<QuantizeOp, BlockQuantizeOp>(op);
        if (auto whole = dyn_cast<QuantizeOp>(op); whole && !whole.getCounts() && !isTurn(whole))
          builder.add(whole, whole.getGroups(), /*hadamard=*/false, entryValues);
        else if (auto blocks = dyn_cast<BlockQuantizeOp>(op); blocks && !blocks.getCounts())
          builder.add(blocks, blocks.getGroups(), blocks.getHadamard(), entryValues);
      }
    }
    if (!hasCasts) {
      emitError(module.getLoc()) << "there are no statistics to add: the program quantizes "
                                    "nothing; choose a recipe other than bf16";
      signalPassFailure();
    }
  }
};
} // namespace
