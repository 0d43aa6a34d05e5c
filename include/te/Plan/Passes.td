#ifndef TE_PLAN_PASSES_TD
#define TE_PLAN_PASSES_TD

include "mlir/Pass/PassBase.td"

defvar TargetOption = Option<"target", "target", "std::string", [{"sm_90a"}],
                             "The GPU architecture">;

def LegalizePass : Pass<"te-legalize", "::mlir::ModuleOp"> {
  let summary = "Rewrites GEMMs, attention and results into what a target's libraries accept";
  let description = [{
    Expects a program whose recipe is applied. Afterwards:

    - A weight gradient that was only cut into parts is one GEMM for each part.
    - A scaled GEMM that the target cannot run is a BF16 GEMM of the dequantized operands, with a
      remark. This is the only change of rounding: the operands are rounded to BF16, which is exact
      for block scales of 8 bits and for powers of two. So is every grouped GEMM under 8-bit scales.
    - On Blackwell, operands whose FP32 block scales are powers of two are requantized to MXFP8.
    - A GEMM of 4-bit codes has their `te.global_scale` as its `alpha`.
    - The 8-bit scales that a GEMM reads are swizzled: by their cast or, if the caller sees them, by
      a `te.swizzle`. Only GEMMs read slices of block-scaled values.
    - A GEMM has element types that cuBLASLt takes. A bias that it cannot add is a `te.add`.
    - The rows of a GEMM's matrices are padded to 16 bytes, and a scaled GEMM's result to 16 columns.
    - 16-bit attention with lengths reads its operands through `te.clear_padding`.
    - Every `te.slice` and `te.reshape` is a view, and those that a library reads are aligned.
    - Each result has memory of its own, and only state that is returned under its own name is
      updated in place. Where that would not hold, a `te.copy` is inserted, or for `i32` and `i1` a
      `te.map` that yields its operand.

    ```mlir
    %y = te.scaled_gemm fprop %x, %w, %bias {layer = "fc"} : (...) -> tensor<8x20xbf16>
    ```

    becomes

    ```mlir
    %0 = te.scaled_gemm fprop %x, %w {layer = "fc"} : (...) -> tensor<8x32xf32>
    %1 = te.slice %0 axis 1 from 0 : (tensor<8x32xf32>) -> tensor<8x20xf32>
    %y = te.add %1, %bias : (tensor<8x20xf32>, tensor<20xbf16>) -> tensor<8x20xbf16>
    ```
  }];
  let options = [TargetOption];
  let dependentDialects = ["::mlir::te::TEDialect"];
}

def LowerToPlanPass : Pass<"te-lower-to-plan", "::mlir::ModuleOp"> {
  let summary = "Gives each value a buffer and makes each op a command";
  let description = [{
    Expects entry points that hold only kernel calls, views, GEMMs, ops that span ranks, and
    attention with its generic kernels, and names any other op.
    Each becomes a declaration and a `te_plan.entry`. A returned
    value is written straight into the caller's tensor or the saved arena. All that must start from
    zero is cleared first, by one command for each arena, or if it is small by a first kernel that
    runs only device calls. Attention that cuDNN can never run becomes launches of its generic
    kernels, with a remark.

    A collective is one command for all buffers of its values. `te.chunk` and `te.assemble` cost
    nothing where a chunk lies in the whole as it would alone. Transposed codes and some scales do
    not, and a kernel rearranges them.

    ```mlir
    %y = te_kernel.call @norm(%x, %gamma) {...} : (...) -> tensor<64x768xbf16>
    ```

    becomes

    ```mlir
    %y = te_plan.buffer tensor "y" bytes 98304 : <bf16>
    te_plan.launch "norm" @norm ins(%x, %gamma) outs(%y) : ...
    ```
  }];
  let options = [TargetOption,
                 Option<"deterministic", "deterministic", "bool", "false",
                        "Ask cuDNN for an attention gradient that is the same in every run">];
  let dependentDialects = ["::mlir::te::plan::PlanDialect"];
}

def MergeKernelsPass : Pass<"te-merge-kernels", "::mlir::ModuleOp"> {
  let summary = "Keeps one of each set of equal kernels";
  let description = [{
    Expects a plan. Launches of kernels with equal bodies all run the first of them, and keep their
    labels. A kernel's first slot of the scaling state or the statistics moves into its launch, as a
    `te_plan.matrix`, so that layers share kernels under every scaling. Kernels that nothing launches
    are removed, so that none is compiled in vain.
  }];
}

def AssignStreamsPass : Pass<"te-assign-streams", "::mlir::ModuleOp"> {
  let summary = "Moves commands to other streams, and orders the streams with events";
  let description = [{
    Expects a plan whose memory is not yet planned. If an entry has an overlapped collective, all
    its collectives go to the communication stream. In an entry without collectives, a large GEMM
    goes to a side stream if its tiles leave many multiprocessors idle and nothing waits for it.
    So do large kernels just before an attention that does not need them. In an entry without GEMMs
    or attention, such as an optimizer's, independent kernels take turns on several side streams.

    A command on a side stream starts after those
    before it on stream 0. Any stream waits for another only at the first command that touches what
    that one writes, or writes what it touches, and stream 0 also at the end. GEMMs that may run
    beside a collective leave `nccl-sms` multiprocessors free.

    ```mlir
    %0 = te_plan.signal on 0
    te_plan.wait %0 on 1
    te_plan.collective "all_gather" ... outs(%whole) {overlapped, te_plan.stream = 1}
    %1 = te_plan.signal on 1
    te_plan.gemm "fc.dgrad" ... {te_plan.spare_sms = 16}
    te_plan.wait %1 on 0
    te_plan.gemm "fc.wgrad" ... %whole ...
    ```
  }];
  let options = [Option<"ncclSms", "nccl-sms", "int64_t", "speeds::kNcclSms",
                        "The multiprocessors that GEMMs leave free during a transfer">,
                 Option<"ncclSmsAlways", "nccl-sms-always", "bool", "false",
                        "Leave them free in every GEMM, as a baseline for measurements">];
}

def PlanMemoryPass : Pass<"te-plan-memory", "::mlir::ModuleOp"> {
  let summary = "Places buffers in the saved and workspace arenas";
  let description = [{
    Expects a plan. Saved values lie one after another, at the same offset in every entry. Workspace
    buffers, library scratch among them, are placed largest first, each at the lowest offset that is
    free for its whole life, which lasts until an event has ended its last use.
    Every entry starts from an empty workspace. The verifier of
    `te_plan.entry` checks the outcome.

    ```mlir
    %0 = te_plan.buffer workspace bytes 1000 at 0 : <f32>     // commands 0 to 1
    %1 = te_plan.buffer workspace bytes 600 at 1024 : <f32>   // commands 1 to 2
    %2 = te_plan.buffer workspace bytes 800 at 0 : <f32>      // commands 2 to 3
    ```
  }];
}

#endif // TE_PLAN_PASSES_TD
