#include "dialects/te/Ops.h"
#include "lib/Transforms/Autodiff/JoinedStep.h"
#include "mlir/IR/IRMapping.h"
#include "te/Transforms/EntryValues.h"
#include "te/Transforms/Passes.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/StringSet.h"

namespace mlir::te {
#define GEN_PASS_DEF_HOISTWEIGHTSPASS
#include "te/Transforms/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;

/// A slice of codes can have no memory of its own, so the whole is prepared in its place.
static Value getUnslicedCodes(Value value) {
  auto slice = value.getDefiningOp<SliceOp>();
  return slice && isa<QuantizedType>(value.getType()) ? getUnslicedCodes(slice.getInput()) : value;
}

/// The right operands of GEMMs that take work to make and depend on no input, with their layers.
static llvm::MapVector<Value, StringRef> findWeights(func::FuncOp forward, func::FuncOp backward) {
  DenseSet<Value> invariant;
  for (BlockArgument argument : forward.getArguments())
    if (getEntryValue(argument).role == Role::Parameter)
      invariant.insert(argument);

  llvm::MapVector<Value, StringRef> weights;
  auto visit = [&](Operation &op) {
    // Decoded weights are not kept: their codes are, and are smaller.
    if (auto gemm = dyn_cast<GemmOpInterface>(op);
        gemm && invariant.contains(gemm.getRhs()) &&
        !isa_and_present<DequantizeOp>(gemm.getRhs().getDefiningOp()) &&
        !isa<BlockArgument>(resolveView(gemm.getRhs()).source))
      weights.try_emplace(getUnslicedCodes(gemm.getRhs()), gemm.getLayerAttr().getValue());
    auto isInvariant = [&](Value value) {
      auto state = isa<ReadScaleOp>(op) ? dyn_cast<BlockArgument>(value) : nullptr;
      return invariant.contains(value) || (state && state.getOwner() == &forward.front() &&
                                           getEntryValue(state).role == Role::State);
    };
    if (llvm::all_of(op.getOperands(), isInvariant))
      invariant.insert_range(op.getResults());
  };
  llvm::for_each(forward.front(), visit);
  if (backward)
    llvm::for_each(backward.front(), visit);
  return weights;
}

namespace {
/// Builds @quantize_weights from the ops of @forward.
class WeightHoister {
public:
  WeightHoister(func::FuncOp forward, func::FuncOp target)
      : forward(forward), target(target), builder(target.front().getTerminator()) {}

  void hoist(Value weight, StringRef layer);
  /// Moves the recording of each amax whose scale and tensor have both moved.
  void hoistRecords();
  void eraseMovedParameters();

private:
  /// The same value, computed in the target.
  Value copy(Value value);

  func::FuncOp forward, target;
  OpBuilder builder;
  IRMapping copies;
  llvm::StringSet<> names;
};
} // namespace

Value WeightHoister::copy(Value value) {
  if (copies.contains(value))
    return copies.lookup(value);
  if (auto argument = dyn_cast<BlockArgument>(value)) {
    DictionaryAttr attrs = forward.getArgAttrDict(argument.getArgNumber());
    copies.map(value, addArgument(target, value.getType(), attrs));
  } else {
    for (Value operand : value.getDefiningOp()->getOperands())
      copy(operand);
    builder.clone(*value.getDefiningOp(), copies);
  }
  return copies.lookup(value);
}

void WeightHoister::hoist(Value weight, StringRef layer) {
  std::string stem = layer.str() + ".prepared_weight", name = stem;
  for (unsigned suffix = 1; !names.insert(name).second; ++suffix)
    name = stem + "_" + std::to_string(suffix);
  addResult(target, copy(weight), name, Role::PreparedWeight);
}

void WeightHoister::hoistRecords() {
  DenseSet<uint64_t> slots;
  for (auto read : target.getOps<ReadScaleOp>())
    slots.insert(read.getSlot());

  // For each history argument of forward, its latest value in the target.
  llvm::MapVector<BlockArgument, Value> histories;
  for (auto record : llvm::make_early_inc_range(forward.getOps<RecordAmaxOp>())) {
    Value origin = record.getHistory();
    while (auto earlier = origin.getDefiningOp<RecordAmaxOp>())
      origin = earlier.getHistory();
    auto state = dyn_cast<BlockArgument>(origin);
    auto amax = record.getAmax().getDefiningOp<AmaxOp>();
    if (!state || getEntryValue(state).role != Role::State || !slots.contains(record.getSlot()) ||
        !amax || !copies.contains(amax.getInput()))
      continue;
    Value &history = histories.try_emplace(state, copy(state)).first->second;
    Value movedAmax = copy(amax), flag = copy(record.getRecord());
    history = RecordAmaxOp::create(builder, record.getLoc(), history.getType(), history,
                                   record.getSlot(), movedAmax, flag);
    record.replaceAllUsesWith(record.getHistory());
    record.erase();
  }
  for (auto [state, history] : histories)
    addResult(target, history, getEntryValue(state).name.getValue(), Role::State);
}

void WeightHoister::eraseMovedParameters() {
  eraseArguments(forward, [&](BlockArgument argument) {
    Role role = getEntryValue(argument).role;
    return argument.use_empty() &&
           (role == Role::PreparedWeight || (role == Role::Parameter && copies.contains(argument)));
  });
}

namespace {

struct HoistWeights : te::impl::HoistWeightsPassBase<HoistWeights> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (failed(verifyProgram(module)))
      return signalPassFailure();
    auto forward = module.lookupSymbol<func::FuncOp>(kForwardEntry);
    if (module.lookupSymbol(kQuantizeWeightsEntry))
      return;
    std::optional<JoinedStep> step(module);
    llvm::MapVector<Value, StringRef> weights =
        findWeights(forward, module.lookupSymbol<func::FuncOp>(kBackwardEntry));
    if (weights.empty())
      return;

    func::FuncOp target = createEntry(module, kQuantizeWeightsEntry, forward.getLoc());
    WeightHoister hoister(forward, target);
    for (auto [weight, layer] : weights)
      hoister.hoist(weight, layer);
    hoister.hoistRecords();
    // Only now, since one weight may be computed from another.
    for (auto [index, entry] : llvm::enumerate(weights)) {
      EntryValue entryValue = getEntryResult(target, index);
      entry.first.replaceAllUsesWith(
          addArgument(forward, entryValue.type, entryValue.name.getValue(), entryValue.role));
    }
    step.reset();
    hoister.eraseMovedParameters();
  }
};
} // namespace
