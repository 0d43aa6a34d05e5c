#include "RefreshWeights.h"
#include "lib/Transforms/Autodiff/Step.h"
#include "mlir/IR/IRMapping.h"
#include "te/Transforms/EntryValues.h"
#include "te/Transforms/Passes.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/StringMap.h"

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

static bool hasRunTimeSize(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  return tensor && !tensor.hasStaticShape();
}

/// The right operands of GEMMs that take work to make and depend on no input, with their layers.
static llvm::MapVector<Value, StringRef> findWeights(EntryPoint forward) {
  DenseSet<Value> invariant, state;
  for (BlockArgument argument : forward.getArguments()) {
    if (getEntryValue(argument).role == Role::Parameter)
      invariant.insert(argument);
    else if (getEntryValue(argument).role == Role::State)
      state.insert(argument);
  }

  llvm::MapVector<Value, StringRef> weights;
  // With those of the backward pass.
  for (Operation &op : forward.getFunction().front()) {
    // Decoded weights are not kept: their codes are, and are smaller.
    if (auto gemm = dyn_cast<GemmOpInterface>(op);
        gemm && invariant.contains(gemm.getRhs()) &&
        !isa_and_present<DequantizeOp>(gemm.getRhs().getDefiningOp()) &&
        !isa<BlockArgument>(resolveView(gemm.getRhs()).source))
      weights.try_emplace(getUnslicedCodes(gemm.getRhs()), gemm.getLayerAttr().getValue());
    auto isInvariant = [&](Value value) {
      return invariant.contains(value) || (isa<ReadScaleOp>(op) && state.contains(value));
    };
    // An op without operands can still depend on a live size, as a count of the tokens does.
    if (llvm::all_of(op.getOperands(), isInvariant) &&
        llvm::none_of(op.getResultTypes(), hasRunTimeSize))
      invariant.insert_range(op.getResults());
  }
  return weights;
}

namespace {
/// Builds @quantize_weights from the ops of the step. It has its signature once this is destroyed.
class WeightHoister {
public:
  WeightHoister(EntryPoint forward, func::FuncOp target)
      : forward(forward), target(target), entryValues(target),
        builder(target.front().getTerminator()) {}

  void hoist(Value weight, StringRef layer);
  /// Moves the recording of each amax whose scale and tensor have both moved.
  void hoistRecords();

private:
  /// The same value, computed in the target.
  Value copy(Value value);

  EntryPoint forward;
  func::FuncOp target;
  NewEntryValues entryValues;
  OpBuilder builder;
  IRMapping copies;
  /// How many weights each layer has had.
  llvm::StringMap<unsigned> counts;
};
} // namespace

Value WeightHoister::copy(Value value) {
  if (copies.contains(value))
    return copies.lookup(value);
  if (auto argument = dyn_cast<BlockArgument>(value)) {
    DictionaryAttr attrs = forward.getFunction().getArgAttrDict(argument.getArgNumber());
    copies.map(value, entryValues.addArgument(value.getType(), attrs));
  } else {
    for (Value operand : value.getDefiningOp()->getOperands())
      copy(operand);
    builder.clone(*value.getDefiningOp(), copies)->removeDiscardableAttr(kRepeatedAttr);
  }
  return copies.lookup(value);
}

void WeightHoister::hoist(Value weight, StringRef layer) {
  unsigned earlier = counts[layer]++;
  std::string suffix = earlier ? "_" + std::to_string(earlier) : "";
  entryValues.addResult(copy(weight), layer + ".prepared_weight" + suffix, Role::PreparedWeight);
}

void WeightHoister::hoistRecords() {
  DenseSet<uint64_t> slots;
  for (auto read : target.getOps<ReadScaleOp>())
    slots.insert(read.getSlot());

  // For each value of a history, the first.
  DenseMap<Value, Value> origins;
  // For each history argument of forward, its latest value in the target.
  llvm::MapVector<BlockArgument, Value> histories;
  for (Operation &op : llvm::make_early_inc_range(forward.getOps())) {
    auto record = dyn_cast<RecordAmaxOp>(op);
    if (!record)
      continue;
    Value origin = origins.lookup_or(record.getHistory(), Value(record.getHistory()));
    auto state = dyn_cast<BlockArgument>(origin);
    auto amax = record.getAmax().getDefiningOp<AmaxOp>();
    if (!state || getEntryValue(state).role != Role::State || !slots.contains(record.getSlot()) ||
        !amax || !copies.contains(amax.getInput())) {
      origins[record] = origin;
      continue;
    }
    Value &history = histories.try_emplace(state, copy(state)).first->second;
    Value movedAmax = copy(amax), flag = copy(record.getRecord());
    history = RecordAmaxOp::create(builder, record.getLoc(), history.getType(), history,
                                   record.getSlot(), movedAmax, flag);
    record.replaceAllUsesWith(record.getHistory());
    record.erase();
  }
  for (auto [state, history] : histories)
    entryValues.addResult(history, getEntryValue(state).name.getValue(), Role::State);
}

static void hoistWeights(ModuleOp module, EntryPoint forward) {
  llvm::MapVector<Value, StringRef> weights = findWeights(forward);
  if (weights.empty())
    return;
  func::FuncOp target = createEntry(module, kQuantizeWeightsEntry, forward.getFunction().getLoc());
  {
    WeightHoister hoister(forward, target);
    for (auto [weight, layer] : weights)
      hoister.hoist(weight, layer);
    hoister.hoistRecords();
  }
  // Only now, since one weight may be computed from another.
  NewEntryValues entryValues(forward);
  for (auto [index, weight] : llvm::enumerate(llvm::make_first_range(weights)))
    Value(weight).replaceAllUsesWith(
        entryValues.addArgument(weight.getType(), target.getResultAttrDict(index)));
  refreshWeightsInUpdates(target);
}

namespace {
struct HoistWeights : te::impl::HoistWeightsPassBase<HoistWeights> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (failed(joinStep(module)))
      return signalPassFailure();
    auto forward = module.lookupSymbol<func::FuncOp>(kForwardEntry);
    if (!forward || module.lookupSymbol(kQuantizeWeightsEntry))
      return;
    BeginBackwardOp boundary = findBoundary(module);
    hoistWeights(module, boundary ? EntryPoint::getForward(boundary) : forward);
    eraseDeadOps(forward);
    eraseUnreadWeights(module);
  }
};
} // namespace
