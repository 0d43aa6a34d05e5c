#ifndef TE_STEP_OPS_TD
#define TE_STEP_OPS_TD

// Not part of Ops.td: this op is internal to the training passes, so it has no place in the stable
// text, the Python bindings or the interpreter.

include "dialects/te/OpBase.td"

// It is not pure, so that it is neither erased nor moved.
def TE_BeginBackwardOp : Op<TE_Dialect, "begin_backward", [
    TE_KnownAttributes, TE_OpaqueDimensions, TE_NoGradient]> {
  let summary = "Divides a joined step into its forward and its backward pass";
  let description = [{
    From `te-autodiff` until `te-split-step`, `@forward` holds both passes. The ops after this one
    are the backward pass, and use the values of the forward pass directly. Its arguments and
    results have the attribute `te.backward`.

    - (C1) It stands in `@forward`, once.
    - (C2) The forward pass uses and returns no value of the backward pass.
  }];
  let assemblyFormat = "attr-dict";
  let hasVerifier = 1;
}

#endif // TE_STEP_OPS_TD
