#ifndef TE_ATTENTION_PASSES_TD
#define TE_ATTENTION_PASSES_TD

include "mlir/Pass/PassBase.td"

def FormAttentionKernelsPass : Pass<"te-form-attention-kernels", "::mlir::ModuleOp"> {
  let summary = "Gives each attention op kernels that can stand in for cuDNN";
  let description = [{
    Expects legalized IR, in which slices and reshapes are views. Each `te.attention` and
    `te.attention_grad` that has no `te_kernel.generic` attribute gets one: the kernels that, run in order,
    compute it for any element type, head size and live size. They are deterministic, and need no
    memory that grows with the product of the two lengths.

    Each kernel takes a pointer to the first element of every operand, then of every result, and
    last FP32 scratch memory as large as `log_sum_exp`. Operand pitches are built in.

    ```mlir
    %out, %lse = te.attention %q, %k, %v <heads = 4, kv_heads = 2>
        {te_kernel.generic = [@attention_forward]} : ...

    te_kernel.kernel @attention_forward {
    ^bb0(%q: !te_kernel.buffer<f32>, ...):
      te_kernel.routine "attention_forward" [array<i64: 4, 2, 6, 6>, ...](%q, ...) ...
    }
    ```
  }];
  let dependentDialects = ["::mlir::te::kernel::KernelDialect"];
}

#endif // TE_ATTENTION_PASSES_TD
