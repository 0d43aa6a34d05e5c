#ifndef TE_KERNEL_PASSES_TD
#define TE_KERNEL_PASSES_TD

include "mlir/Pass/PassBase.td"

class KernelPass<string name> : Pass<name, "::mlir::ModuleOp"> {
  let dependentDialects = ["::mlir::te::kernel::KernelDialect"];
}

defvar TargetOption = Option<"target", "target", "std::string", [{"sm_90a"}],
                             "The GPU architecture, which sets the shared memory of a CTA">;

def ChooseAttentionPass : KernelPass<"te-choose-attention"> {
  let summary = "Marks the attention ops that are to be generated";
  let description = [{
    Runs before `te-legalize`. A marked op gets the settings of its kernel as `te_kernel.generated`,
    and its heads are padded with zeros to a size that the kernels have. A backward pass with too
    few tiles for the card gets copies of its keys and values. The others go to cuDNN or to the
    generic kernels. `te_kernel.not_cudnn` marks those whose `log_sum_exp` the program uses in a way
    that cuDNN cannot serve.

    `attention` is `auto`, `library` or `generated`. For experiments it may be followed by
    `,KEY=VALUE` for any of the settings below. An op that is asked for and cannot be generated is a
    remark.

    - `tile_queries` (128 or 192): the queries of a forward tile, for heads of 64 in 16 bits.
    - `splits` (1 to 64): the ranges of keys that several CTAs share, for up to 128 queries.
    - `stages`, `grad_stages` (2 to 4): the tiles that are loaded ahead, forward and backward.
    - `score_stages` (2 or 3): the buffers for the gradient of the scores.
    - `lag` (0 or 1): whether the queries' gradient of a tile is computed one step late, for heads of
      up to 128.
  }];
  let options = [TargetOption,
                 Option<"attention", "attention", "std::string", "", "Who runs attention">,
                 Option<"deterministic", "deterministic", "bool", "false",
                        "Avoid cuDNN, whose reproducible gradient takes quadratic memory">];
}

def GenerateAttentionPass : KernelPass<"te-generate-attention"> {
  let summary = "Turns the marked attention ops into kernels";
  let description = [{
    Runs after `te-legalize` and before `te-decompose`. The work on whole rows around the backward
    kernel is left as primitives, which then fuse with their neighbours. Before it, those take the
    product of the output and its gradient, and under a region `mask` clear the FP32 sums of the
    queries' gradient. After it, they scale and round those sums.

    Small kernels are added where they are needed: to summarize the region `mask` for each tile, to
    make the codes of a `quantized` op, to merge split keys, and to sum the gradient of a capture.
  }];
  let options = [Option<"deterministic", "deterministic", "bool", "false",
                        "Add to the queries' gradient in a fixed order">];
}

def FormKernelsPass : KernelPass<"te-form-kernels"> {
  let summary = "Fuses the ops between library calls into tile programs";
  let description = [{
    Expects entry points that are legalized and decomposed. Every op but GEMMs, attention and views
    becomes part of a `te_kernel.call`, placed just before its first use. Ops fuse when they are
    connected and become ready together. What has to wait, as for a tensor-wide amax, runs in a later
    kernel, which computes its input again where that moves fewer bytes than storing it. Every
    rounding is kept, and a declined fusion is a remark. A result that has the name of an argument
    overwrites that argument.

    ```mlir
    %sums = te.reduce sum %x per_row
    %shares = te.map (%a = %x, %b = %sums) ...
    %row, %column = te.quantize %shares, %scale
    ```

    becomes one kernel that loads `%x`, sums its rows and stores both copies.
  }];
  let options = [TargetOption];
}

def GenerateGemmsPass : KernelPass<"te-generate-gemms"> {
  let summary = "Replaces library GEMMs by generated ones with fused epilogues";
  let description = [{
    Expects kernels without schedules. A GEMM can become a `te_kernel.mainloop`, in the
    kernel that first reads its product or in one that only stores it. The product is rounded as
    before, and stored only if something else needs it. By default that happens on sm_90a, where a
    cost model finds it faster than cuBLASLt and a separate kernel. On every target a grouped GEMM
    is generated whenever it can be; otherwise its `te_kernel.not_generated` attribute says why not.
    A kernel that reads a `te.assemble` of products is first cut into its chunks, if those are then fused.

    `gemms` overrides the model. It is a list of `[PATTERN:]SETTING,...` separated by `/`, for the
    GEMMs whose label contains `PATTERN`; later settings win. A setting is `auto`, `library`, `alone`
    (generated, without an epilogue) or `fused` (with one where it fits), `eager` (the model counts
    the host's time), or one of `columns`, `threads`, `cluster` and `raster_group` of
    `#te_kernel.tiling` as `KEY=VALUE`. A GEMM or a fusion that is asked for and cannot be had is a
    remark.
  }];
  let options = [TargetOption,
                 Option<"gemms", "gemms", "std::string", "", "Which GEMMs are generated">,
                 Option<"schedule", "schedule", "std::string", "", "As in te-schedule-kernels">];
}

def FormPlainGroupedGemmsPass : KernelPass<"te-form-plain-grouped-gemms"> {
  let summary = "Gives each grouped GEMM that was not generated a plain kernel";
  let description = [{
    Expects legalized IR. The kernel runs on any target, for any sizes, with floats or with codes
    whose scales are not swizzled. It uses no tensor cores, so each use is a remark.
  }];
}

def FormAttentionKernelsPass : KernelPass<"te-form-attention-kernels"> {
  let summary = "Gives each attention op kernels that can stand in for cuDNN";
  let description = [{
    Expects legalized IR, in which slices and reshapes are views. Each `te.attention` and
    `te.attention_grad` that has no `te_kernel.generic` attribute gets one: the kernels that, run in
    order, compute it for any element type, head size and live size. They are deterministic.

    Each kernel takes a pointer to the first element of every operand, then of every result, and
    last FP32 scratch memory. That is as large as `log_sum_exp`, plus the terms of any gradients of
    captures. Operand pitches are built in.

    ```mlir
    %out, %lse = te.attention %q, %k, %v <heads = 4, kv_heads = 2>
        {te_kernel.generic = [@generic_attention]} : ...

    te_kernel.kernel @generic_attention {
    ^bb0(%q: !te_kernel.buffer<f32>, ...):
      te_kernel.device_call "generic_attention" [{heads = 4, ...}, ...](%q, ...) ...
    }
    ```
  }];
}

def ScheduleKernelsPass : KernelPass<"te-schedule-kernels"> {
  let summary = "Chooses how threads share each tile program";
  let description = [{
    Gives each tile program without a schedule one that fits the target. A sum over columns that
    spans several CTAs becomes partial sums and a second kernel that adds them in a fixed order.

    `schedule` overrides the choice for experiments. It is a list of `PATTERN:KEY=VALUE,...`
    separated by `/`: for kernels whose name contains `PATTERN`, it sets `threads`, `threads_per_row`,
    `width`, `tile_rows`, `rows_per_thread`, `prefetch`, `occupancy` or `reversed`.
  }];
  let options = [TargetOption,
                 Option<"schedule", "schedule", "std::string", "", "Overrides for experiments">];
}

def BatchKernelsPass : KernelPass<"te-batch-kernels"> {
  let summary = "Runs small independent kernels in one launch";
  let description = [{
    Expects scheduled kernels. A call moves up into an earlier one of the same kind and CTA size
    when its inputs are ready there, as the casts of a block's weights are. So do grouped kernels
    that follow one another, such as the decoding of a GEMM's operands. Results do not change.
    A batch has at most 24 tile programs and spans one attention, so that stacked blocks get equal
    ones. Up to 128 independent updates of delayed scales share a launch too.

    In a declared entry point, small kernels that follow one another are joined too, even if they
    update their arguments, as an optimizer's do.

    Large casts of weights that are needed only after an attention gather just before it instead,
    with their amaxes, where te-assign-streams lets them run beside it.
  }];
}

#endif // TE_KERNEL_PASSES_TD
