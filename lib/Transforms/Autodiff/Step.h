// The forward and the backward pass as one function, which te.begin_backward divides. Nothing is
// saved in it, so a pass can follow and rewrite a use without regard to the boundary.

#ifndef TE_LIB_TRANSFORMS_AUTODIFF_STEP_H
#define TE_LIB_TRANSFORMS_AUTODIFF_STEP_H

#include "dialects/te/EntryPoints.h"

namespace mlir::te {

enum class Saving {
  /// Backward repeats views, data movement on inputs and parameters, and the primitives that cost
  /// no more bytes to repeat than to save.
  Default,
  /// It also repeats the casts, norms and activations whose operands it has anyway.
  Minimal,
  /// It also repeats the GEMMs that only activations read, which are most of what is left.
  WithoutProducts,
};

/// Verifies the program, writes out its default names, and moves its @backward into @forward if it
/// has one.
LogicalResult joinStep(ModuleOp module);

/// Gives the backward pass copies of the ops that it repeats. Whatever it still uses of the forward
/// pass has to be passed again or saved.
void rematerialize(BeginBackwardOp boundary, Saving saving);

/// Makes a function of the backward pass, if the step is joined.
void splitStep(ModuleOp module, Saving saving = Saving::Default);

/// Whether the caller hands backward the tensor that it handed forward.
inline bool isPassedAgain(Role role) {
  return llvm::is_contained({Role::Input, Role::Parameter, Role::PreparedWeight}, role);
}

/// Whether `op` is a gather that backward runs again, so that a rank saves only its own chunk.
inline bool isRepeatedGather(Operation *op) {
  auto gather = dyn_cast<AllGatherOp>(op);
  return gather && !gather.getStart();
}

/// The ops of all entry points, in order.
template <typename Op>
SmallVector<Op> getAllOps(ModuleOp module) {
  SmallVector<Op> ops;
  for (auto function : module.getOps<func::FuncOp>())
    llvm::append_range(ops, function.getOps<Op>());
  return ops;
}

} // namespace mlir::te

#endif // TE_LIB_TRANSFORMS_AUTODIFF_STEP_H
