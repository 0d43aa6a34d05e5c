#ifndef TE_TRANSFORMS_PASSES_TD
#define TE_TRANSFORMS_PASSES_TD

include "mlir/Pass/PassBase.td"

class TE_ProgramPass<string flag> : Pass<flag, "::mlir::ModuleOp"> {
  let dependentDialects = ["::mlir::te::TEDialect"];
}

def LowerDensePass : TE_ProgramPass<"te-lower-dense"> {
  let summary = "Turns each dense layer into a matrix product";
  let description = [{
    Replaces `te.dense` by a `te.gemm` of role `fprop`, with the transposes and reshapes that its
    contracting dimensions need. A kernel that is summed over its leading dimensions becomes a
    columnwise operand and is not transposed. A layer without a name takes that of its kernel's
    port, less a final `.weight`, or else `dense`; a suffix keeps such names distinct.

    ```mlir
    %y = te.dense %x, %w contract [1] x [0]
    // becomes
    %y = te.gemm fprop %x rowwise, %w columnwise {layer = "fc"}
    ```
  }];
}

def AutodiffPass : TE_ProgramPass<"te-autodiff"> {
  let summary = "Derives @backward from @forward";
  let description = [{
    Expects no `te.dense`. `@backward` takes `grad.NAME` for each floating-point output, and gives
    `grad.NAME` for each floating-point input and parameter that is not `te.frozen`. Its GEMMs have
    the roles `dgrad` and `wgrad`. The gradients of a tensor's slices are joined by one `te.concat`.

    `@backward` takes again the inputs and parameters that it needs, and repeats any data movement
    on them. `@forward` returns all else that it needs under the role `saved`: a slice by itself,
    or its source if the saved slices cover that. A program that has a `@backward` is left alone.
  }];
}

def PrepareInferencePass : TE_ProgramPass<"te-prepare-inference"> {
  let summary = "Leaves only what a forward pass needs";
  let description = [{
    Takes the place of `te-autodiff`. Erases `@backward` and what is saved for it, if the program
    has one. It changes no output, so dropout stays active, and a remark says so.
  }];
}

def ApplyRecipePass : TE_ProgramPass<"te-apply-recipe"> {
  let summary = "Quantizes the operands of each GEMM";
  let description = [{
    Replaces each `te.gemm` of a quantized layer by a `te.quantize` of each operand and a
    `te.scaled_gemm`. Backward casts an input or weight with the scale that forward used. Where
    the recipe reads a producer's result before it is rounded, the producer gets an FP32 result,
    and a `te.convert` serves its other users.

    Delayed scaling adds the ports `scale`, `amax_history` and `record`, and `@update_scales`.

    ```mlir
    %n = te.norm rms %x, %gamma : (...) -> tensor<8x64xbf16>
    %y = te.gemm fprop %n rowwise, %w rowwise
    // becomes, under delayed scaling and with the same for %w
    %n = te.norm rms %x, %gamma : (...) -> tensor<8x64xf32>
    %amax = te.amax %n
    %history = te.record_amax %amax_history[0], %amax if %record
    %s = te.read_scale %scale[0]
    %qn = te.quantize %n, %s
    %y = te.scaled_gemm fprop %qn, %qw {fast_accumulation}
    ```
  }];
  let options = [
    Option<"recipe", "recipe", "::mlir::te::RecipeKind", "::mlir::te::RecipeKind::Bf16",
           "The recipe of layers that state none", [{::llvm::cl::values(
             clEnumValN(::mlir::te::RecipeKind::Bf16, "bf16", "No quantization"),
             clEnumValN(::mlir::te::RecipeKind::Delayed, "delayed", "Scales from earlier steps"),
             clEnumValN(::mlir::te::RecipeKind::Current, "current", "Scales from the tensor"))}]>,
    Option<"format", "format", "::mlir::te::Fp8Format", "::mlir::te::Fp8Format::Hybrid",
           "The FP8 formats", [{::llvm::cl::values(
             clEnumValN(::mlir::te::Fp8Format::Hybrid, "hybrid", "E5M2 for gradients, else E4M3"),
             clEnumValN(::mlir::te::Fp8Format::E4M3, "e4m3", "E4M3 throughout"))}]>,
    Option<"margin", "margin", "int64_t", "0", "Delayed: powers of two of headroom">,
    Option<"history", "history", "int64_t", "1024", "Delayed: the length of the amax history">,
    Option<"algorithm", "algorithm", "::mlir::te::AmaxAlgorithm", "::mlir::te::AmaxAlgorithm::Max",
           "Delayed: the amax that sets the scale", [{::llvm::cl::values(
             clEnumValN(::mlir::te::AmaxAlgorithm::Max, "max", "The largest in the history"),
             clEnumValN(::mlir::te::AmaxAlgorithm::MostRecent, "most_recent", "The latest"))}]>,
    Option<"epsilon", "epsilon", "double", "0", "Current: the least amax">,
    Option<"powerOfTwo", "power-of-two", "bool", "false",
           "Current: round scales down to powers of two">,
    ListOption<"keepBf16", "keep-bf16", "std::string", "Layers that stay unquantized">
  ];
}

def FuseCastsPass : TE_ProgramPass<"te-fuse-casts"> {
  let summary = "Makes one cast of all that share an input, a scale and a format";
  let description = [{
    Merges such `te.quantize` ops into the first of them, which gives both directions if both are
    used. A cast in `@backward` of what `@forward` also casts moves there, so that the quantized
    copy is saved and the high-precision tensor is not. No result changes.

    ```mlir
    %rows = te.quantize %x, %s     // in @forward
    %columns = te.quantize %x, %s  // in @backward, with %x and %s saved
    // become
    %q:2 = te.quantize %x, %s      // in @forward, with %q#1 saved
    ```
  }];
}

def RecomputePass : TE_ProgramPass<"te-recompute"> {
  let summary = "Recomputes casts, norms and activations in @backward";
  let description = [{
    A cast, norm or activation is repeated in `@backward` when its operands are there anyway, as
    inputs, parameters or saved values. A repeated cast uses the scale that `@forward` saved, and
    records no amax. No result changes. Run it after `te-fuse-casts`.
  }];
}

def HoistWeightsPass : TE_ProgramPass<"te-hoist-weights"> {
  let summary = "Moves the work on weights into @quantize_weights";
  let description = [{
    Where the right operand of a GEMM is computed from parameters and scales alone, by casts, joins
    or transposes, `@quantize_weights` computes it and records its amax. `@forward` takes it as
    `LAYER.prepared_weight`, and drops the parameters that it no longer reads. A program that has
    a `@backward` or a `@quantize_weights`, or has nothing to move, is left alone.
  }];
}

def CheckLoweredPass : TE_ProgramPass<"te-check-lowered"> {
  let summary = "Names any op that the training pipeline left behind";
  let description = [{
    Fails unless the module is a well-formed program that holds only entry points, with only `te`
    ops in them, no `te.dense`, and no `te.gemm` that still asks to be quantized.
  }];
}

#endif // TE_TRANSFORMS_PASSES_TD
