// Forward and backward as one graph.

#ifndef TE_LIB_TRANSFORMS_AUTODIFF_JOINEDSTEP_H
#define TE_LIB_TRANSFORMS_AUTODIFF_JOINEDSTEP_H

#include "dialects/te/Signature.h"

namespace mlir::te {

enum class Saving {
  /// Backward repeats only views, and data movement on inputs and parameters.
  Default,
  /// It also repeats the casts, norms and activations whose operands it has anyway.
  Minimal,
};

/// While this object lives, ops in @backward use the values of @forward directly, and nothing is
/// saved. The module is then not valid IR, but a pass can follow and rewrite a use without regard
/// to the boundary. The destructor works out anew what crosses it, and erases dead ops.
class JoinedStep {
public:
  /// `module` must pass verifyProgram.
  explicit JoinedStep(ModuleOp module, Saving saving = Saving::Default);
  ~JoinedStep();
  JoinedStep(const JoinedStep &) = delete;
  JoinedStep &operator=(const JoinedStep &) = delete;

  /// The ops of @forward, then those of @backward if there is one.
  template <typename Op>
  SmallVector<Op> getOps() {
    SmallVector<Op> ops(forward.getOps<Op>());
    if (backward)
      llvm::append_range(ops, backward.getOps<Op>());
    return ops;
  }
  SmallVector<Operation *> getAllOps();

private:
  void join();
  void split();

  func::FuncOp forward, backward;
  Saving saving;
};

} // namespace mlir::te

#endif // TE_LIB_TRANSFORMS_AUTODIFF_JOINEDSTEP_H
