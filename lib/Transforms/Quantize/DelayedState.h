// The state of delayed scaling: one slot for each tensor, or group of one, of each layer.

#ifndef TE_LIB_TRANSFORMS_QUANTIZE_DELAYEDSTATE_H
#define TE_LIB_TRANSFORMS_QUANTIZE_DELAYEDSTATE_H

#include "Layers.h"
#include "dialects/te/EntryPoints.h"

namespace mlir::te {

class DelayedState {
public:
  /// Fails if the layers cannot share one history, or if the program uses the entry values' names.
  static FailureOr<DelayedState> create(ModuleOp module, const Layers &layers);

  /// Appends a slot with the format of that tensor of `layer`. Must precede all recording.
  int64_t addSlot(const Twine &name, const Layer &layer, LayerTensor tensor);

  /// The first slot of a layer's tensor, which has one for each of its `groups`.
  int64_t getSlot(StringAttr layer, LayerTensor tensor, int64_t groups) const {
    return firstSlots.at(layer) + int64_t(tensor) * std::max<int64_t>(groups, 1);
  }

  /// Records `amax` from `slot` on and returns those slots' scales. Cold ones go by `wholeAmax`,
  /// which covers all ranks that share the codes. Gives `entry`, which `builder` is in, the
  /// state as arguments, the first time. Calls must follow the order of the ops.
  Value recordAndRead(ImplicitLocOpBuilder &builder, EntryPoint entry, int64_t slot, Value amax,
                      Value wholeAmax);

  /// Returns the history from each entry point that raised it, and adds @update_scales.
  void finish(ModuleOp module);

private:
  struct Values {
    EntryPoint entry;
    Value scales, firstHistory, history, record;
  };

  Values addStateArguments(EntryPoint entry) const;

  /// That of the first layer; the others have its history length and algorithm.
  RecipeAttr recipe;
  bool isTeExact = false;
  DenseMap<StringAttr, int64_t> firstSlots;
  SmallVector<Attribute> slotNames;
  SmallVector<float> limits;
  /// By the name of the entry point.
  llvm::MapVector<StringRef, Values> entries;
};

} // namespace mlir::te

#endif // TE_LIB_TRANSFORMS_QUANTIZE_DELAYEDSTATE_H
