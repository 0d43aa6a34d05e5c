#include "DelayedState.h"

#include "dialects/te/DelayedNames.h"
#include "dialects/te/Ranks.h"
#include "te/Transforms/EntryValues.h"

using namespace mlir;
using namespace mlir::te;

constexpr StringLiteral kRecord = "record";

static LogicalResult verifyNamesAreFree(ModuleOp module) {
  for (auto entry : module.getOps<func::FuncOp>()) {
    if (entry.getName() == kUpdateScalesEntry)
      return entry.emitError() << "delayed scaling adds @update_scales, but the program has one; "
                                  "remove it, or use another recipe";
    for (StringRef name : {kScaleName, kAmaxHistoryName, kRecord})
      if (hasEntryValue(entry, name))
        return entry.emitError() << "delayed scaling adds a tensor named \"" << name
                                 << "\", but the program has one; rename it";
  }
  return success();
}

/// The program's delayed layers, after those that its module lists.
static Layers orderBySlots(ModuleOp module, const Layers &layers) {
  auto listed = module->getAttrOfType<ArrayAttr>(kSlotLayersAttr);
  auto delayed = llvm::find_if(layers, [](const auto &named) { return named.second.isDelayed(); });
  if (!listed || delayed == layers.end())
    return layers;
  Layer absent = delayed->second;
  absent.groups = 0;
  Layers ordered;
  for (StringAttr name : listed.getAsRange<StringAttr>())
    ordered[name] = absent;
  for (const auto &[name, layer] : layers)
    if (layer.isDelayed())
      ordered[name] = layer;
  return ordered;
}

FailureOr<DelayedState> DelayedState::create(ModuleOp module, const Layers &layers) {
  DelayedState state;
  for (const auto &[name, layer] : orderBySlots(module, layers)) {
    if (!layer.isDelayed())
      continue;
    if (!state.recipe) {
      state.recipe = layer.recipe;
      state.isTeExact = layer.isTeExact;
    }
    if (layer.recipe.getHistory() != state.recipe.getHistory() ||
        layer.recipe.getAlgorithm() != state.recipe.getAlgorithm() ||
        layer.isTeExact != state.isTeExact)
      return emitError(module.getLoc())
             << "layer " << name << " has " << layer.recipe << " and an earlier one has "
             << state.recipe
             << ", but delayed layers must agree on history, algorithm and te_exact";
    state.firstSlots[name] = std::ssize(state.limits);
    for (LayerTensor tensor : {LayerTensor::Input, LayerTensor::Weight, LayerTensor::GradOutput}) {
      for (int64_t group : llvm::seq(std::max<int64_t>(layer.groups, 1))) {
        std::string stem = name.str() + (layer.groups ? "." + std::to_string(group) : "");
        state.addSlot(stem + getSuffix(tensor), layer, tensor);
      }
    }
  }
  if (state.recipe && failed(verifyNamesAreFree(module)))
    return failure();
  return state;
}

int64_t DelayedState::addSlot(const Twine &name, const Layer &layer, LayerTensor tensor) {
  slotNames.push_back(StringAttr::get(layer.recipe.getContext(), name));
  limits.push_back(
      std::ldexp(getLargestValue(layer.getFormat(tensor)), -int(layer.recipe.getMargin())));
  return std::ssize(limits) - 1;
}

DelayedState::Values DelayedState::addStateArguments(EntryPoint entry) const {
  func::FuncOp function = entry.getFunction();
  Builder builder(function.getContext());
  Type f32 = builder.getF32Type();
  Dim slots{std::ssize(limits)};
  BlockArgument scales = addArgument(entry, getTensorType(slots, f32), kScaleName, Role::State);
  function.setArgAttr(scales.getArgNumber(), kInitialAttr, builder.getF32FloatAttr(1));
  function.setArgAttr(scales.getArgNumber(), kSlotsAttr, builder.getArrayAttr(slotNames));
  Type type = getTensorType({slots, Dim{recipe.getHistory()}}, f32);
  Value history = addArgument(entry, type, kAmaxHistoryName, Role::State);
  return {entry, scales, history, history};
}

Value DelayedState::recordAndRead(ImplicitLocOpBuilder &builder, EntryPoint entry, int64_t slot,
                                  Value amax, Value wholeAmax) {
  if (!entries.contains(entry.getName())) {
    Values added = addStateArguments(entry);
    added.record = addArgument(entry, builder.getI1Type(), kRecord, Role::Record);
    entries.try_emplace(entry.getName(), added);
  }
  Values &values = entries.find(entry.getName())->second;
  values.history = RecordAmaxOp::create(builder, values.history.getType(), values.history, slot,
                                        amax, values.record);
  if (isTeExact)
    return ReadScaleOp::create(builder, amax.getType(), values.scales, slot, /*history=*/Value(),
                               /*amax=*/Value(), /*limit=*/FloatAttr());
  return ReadScaleOp::create(builder, amax.getType(), values.scales, slot, values.firstHistory,
                             wholeAmax, builder.getF32FloatAttr(limits[slot]));
}

void DelayedState::finish(ModuleOp module) {
  if (!recipe)
    return;
  for (const Values &values : llvm::make_second_range(entries))
    addResult(values.entry, values.history, kAmaxHistoryName, Role::State);

  Location loc = module.getBody()->front().getLoc();
  func::FuncOp entry = createEntry(module, kUpdateScalesEntry, loc);
  Values values = addStateArguments(entry);
  ImplicitLocOpBuilder builder(loc, entry.front().getTerminator());
  // All but the pending amaxes are equal on all ranks already, and one buffer is one transfer.
  for (RankGroupAttr ranks : getRankGroups(module))
    values.history = AllReduceOp::create(builder, values.history.getType(), Reduction::Max,
                                         values.history, ranks);
  auto update = UpdateScaleOp::create(builder, values.scales.getType(), values.history.getType(),
                                      recipe.getAlgorithm(), values.scales, values.history, limits,
                                      /*finite_only=*/!isTeExact);
  addResult(entry, update.getNewScales(), kScaleName, Role::State);
  addResult(entry, update.getNewHistory(), kAmaxHistoryName, Role::State);
}
