#ifndef TE_TRANSFORMS_PASSES_TD
#define TE_TRANSFORMS_PASSES_TD

include "mlir/Pass/PassBase.td"

class TE_ProgramPass<string flag> : Pass<flag, "::mlir::ModuleOp"> {
  let dependentDialects = ["::mlir::te::TEDialect"];
}

def InlineCallsPass : TE_ProgramPass<"te-inline-calls"> {
  let summary = "Replaces each call by the body of its function";
  let description = [{
    A function that is called must be private and no entry point. All such functions are erased.
    Recursion is an error, and so are calls that stand for more ops than the limit. The compiler
    does this as it reads a program.
  }];
}

def LowerDensePass : TE_ProgramPass<"te-lower-dense"> {
  let summary = "Turns each dense layer into a matrix product";
  let description = [{
    Replaces `te.dense` by a `te.gemm` of role `fprop`, with the transposes and reshapes that its
    contracting dimensions need. A kernel that is summed over its leading dimensions becomes a
    columnwise operand and is not transposed. A layer without a name takes that of its kernel's
    argument, less a final `.weight`, or else `dense`; a suffix keeps such names distinct.
    `te.grouped_dense` becomes a `te.group_table` and a `te.grouped_gemm` in the same way.

    ```mlir
    %y = te.dense %x, %w contract [1] x [0]
    // becomes
    %y = te.gemm fprop %x rowwise, %w columnwise {layer = "fc"}
    ```
  }];
}

def AutodiffPass : TE_ProgramPass<"te-autodiff"> {
  let summary = "Derives the backward pass from @forward";
  let description = [{
    Expects no `te.dense`. The backward pass takes `grad.NAME` for each floating-point output, and
    gives `grad.NAME` for each floating-point input and parameter that is not `te.frozen`. Its GEMMs
    have the roles `dgrad` and `wgrad`. The gradients of a tensor's slices are joined by one
    `te.concat`. No other entry point is differentiated.

    Each op has a gradient rule, or is a composite and is decomposed first. What reaches the results
    only through `te.stop_gradient` or through integers needs no rule. The ops that make the gradient
    of an op with a `te.label` get that label with `_grad`.

    The gradient of a `te.map` is one `te.map`, which computes again what it needs, and a `te.reduce`
    for each operand that was broadcast. At a kink it is PyTorch's: `absf` passes nothing at zero, the
    operands of `maximumf` and `minimumf` share a tie, and the first of `maxnumf` and `minnumf` wins
    one. Canonicalization makes a constant the second.

    The gradients of a `te.linear_cross_entropy` are made in the forward pass, by the GEMMs and
    primitives that take its place.

    If a declared entry point takes a gradient named `grad_norm`, the backward pass also gives that:
    the Euclidean norm of the gradients of all parameters together.

    An *accumulated* gradient is also an argument of the backward pass, which updates it in place. A
    `te.map` adds the new gradient to it if the I32 input `microbatch` is positive, and otherwise
    replaces it. If a declared entry point takes `microbatch`, then the gradients that it takes are
    accumulated, and are FP32 if it takes them so.

    The result is a *joined step*: until `te-split-step`, `@forward` holds both passes, so that
    rewrites need not know what is saved. The backward pass follows the internal op
    `te.begin_backward`, and its arguments and results are marked `te.backward`.

    ```mlir
    func.func @forward(%x: !t, %dy: !t {te.backward}) -> (!t, !t {te.backward}) {
      %y = te.activation gelu %x
      te.begin_backward
      %dx = te.activation_grad gelu %dy, %x
      return %y, %dx
    }
    ```

    A program that has a `@backward` is only joined, by this pass or by the first that needs it.
    What that function computes again is marked `te.repeated`, so that CSE leaves it there.
  }];
  let options = [
    ListOption<"fp32Gradients", "fp32-gradients", "std::string",
               "Arguments whose gradients are FP32, unrounded if a GEMM, a sum or a map gives them">,
    ListOption<"accumulatedGradients", "accumulated-gradients", "std::string",
               "Arguments whose gradients are summed over microbatches">
  ];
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

    A `te.linear_cross_entropy` is decomposed first.

    The block-scaled recipes use `te.block_quantize`, once for each direction. Stochastic rounding
    adds the input `rounding_seed`, and gives each cast a stream of its own.

    Delayed scaling adds the arguments `scale`, `amax_history` and `record`, and `@update_scales`.
    Unless the layer is `te_exact`, a slot that has no history is scaled by the tensor's own amax,
    which ranks that gather the codes reduce first, and an infinity is cast to a NaN.

    A `te.grouped_gemm` becomes a `te.scaled_grouped_gemm`, and each group has its own scales and
    slots. Under MXFP8, tokens or gradients that are decoded from rowwise MXFP8 are multiplied as
    those codes, and their columnwise copy is E4M3. `row-quantized` gives arguments that type.

    ```mlir
    %n = te.norm rms %x, %gamma : (...) -> tensor<8x64xbf16>
    %y = te.gemm fprop %n rowwise, %w rowwise
    // becomes, under delayed scaling and with the same for %w
    %n = te.norm rms %x, %gamma : (...) -> tensor<8x64xf32>
    %amax = te.amax %n
    %history = te.record_amax %amax_history[0], %amax if %record
    %finite = te.amax %n {finite_only}
    %s = te.read_scale %scale[0] history %amax_history amax %finite {limit = 448.0 : f32}
    %qn = te.quantize %n, %s {nan_on_infinity}
    %y = te.scaled_gemm fprop %qn, %qw {fast_accumulation}
    ```
  }];
  let options = [
    Option<"recipe", "recipe", "::mlir::te::RecipeKind", "::mlir::te::RecipeKind::Bf16",
           "The recipe of layers that state none", [{::llvm::cl::values(
             clEnumValN(::mlir::te::RecipeKind::Bf16, "bf16", "No quantization"),
             clEnumValN(::mlir::te::RecipeKind::Delayed, "delayed", "Scales from earlier steps"),
             clEnumValN(::mlir::te::RecipeKind::Current, "current", "Scales from the tensor"),
             clEnumValN(::mlir::te::RecipeKind::Block, "block", "FP32 scales for blocks of 128"),
             clEnumValN(::mlir::te::RecipeKind::Mxfp8, "mxfp8", "E8M0 scales for blocks of 32"),
             clEnumValN(::mlir::te::RecipeKind::Nvfp4, "nvfp4", "4-bit codes in blocks of 16"))}]>,
    Option<"format", "format", "::mlir::te::Fp8Format", "::mlir::te::Fp8Format::Hybrid",
           "The FP8 formats; the default is the recipe's", [{::llvm::cl::values(
             clEnumValN(::mlir::te::Fp8Format::Hybrid, "hybrid", "E5M2 for gradients, else E4M3"),
             clEnumValN(::mlir::te::Fp8Format::E4M3, "e4m3", "E4M3 throughout"))}]>,
    Option<"margin", "margin", "int64_t", "0", "Delayed: powers of two of headroom">,
    Option<"history", "history", "int64_t", "1024", "Delayed: the length of the amax history">,
    Option<"algorithm", "algorithm", "::mlir::te::AmaxAlgorithm", "::mlir::te::AmaxAlgorithm::Max",
           "Delayed: the amax that sets the scale", [{::llvm::cl::values(
             clEnumValN(::mlir::te::AmaxAlgorithm::Max, "max", "The largest in the history"),
             clEnumValN(::mlir::te::AmaxAlgorithm::MostRecent, "most_recent", "The latest"))}]>,
    Option<"epsilon", "epsilon", "double", "0", "Current, block: the least amax">,
    Option<"powerOfTwo", "power-of-two", "bool", "false",
           "Current, block: round scales down to powers of two; the default for block">,
    Option<"squareWeights", "square-weights", "bool", "true",
           "Block, mxfp8, nvfp4: weights have square blocks; the default but for mxfp8">,
    Option<"hadamard", "hadamard", "bool", "true", "Nvfp4: transform the operands of wgrad">,
    Option<"stochasticRounding", "stochastic-rounding", "bool", "true",
           "Nvfp4: round gradients stochastically">,
    Option<"teExact", "te-exact", "bool", "false",
           "Every layer has Transformer Engine's bytes, even where those lose results">,
    ListOption<"keepBf16", "keep-bf16", "std::string", "Layers that stay unquantized">,
    ListOption<"rowQuantized", "row-quantized", "std::string",
               "Mxfp8: tokens and output gradients of grouped layers that arrive quantized">
  ];
}

def QuantizeAttentionPass : TE_ProgramPass<"te-quantize-attention"> {
  let summary = "Makes every attention `quantized`";
  let description = [{
    Runs before `te-autodiff`. It is an error if the program has no attention, or one that cannot be
    quantized, or one whose `log_sum_exp` it uses.
  }];
}

def FuseCastsPass : TE_ProgramPass<"te-fuse-casts"> {
  let summary = "Makes one cast of all that share an input, a scale and a format";
  let description = [{
    Merges such `te.quantize` ops into the first of them, which gives both directions if both are
    used. A cast in the backward pass of what forward also casts moves there, so that the quantized
    copy is saved and the high-precision tensor is not. The `te.block_quantize` ops of one input
    are brought together in the same way, with their amaxes, and equal ones are merged.

    A `te.swizzle` that is a cast's only user is folded into it, and a `te.block_quantize` of a
    `te.dequantize` becomes a `te.requantize`, unless its codes have 4 bits. That also takes over
    the rounding of the decoded values and the `te.swizzled_scales` of its input. No result changes.

    ```mlir
    %rows = te.quantize %x, %s
    te.begin_backward
    %columns = te.quantize %x, %s  // %x and %s would be saved
    // become
    %q:2 = te.quantize %x, %s      // %q#1 will be saved
    te.begin_backward
    ```
  }];
  let options = [
    Option<"requantize", "requantize", "bool", "true",
           "Form te.requantize and fold te.swizzle; if false, such chains stay as they are">
  ];
}

def HoistWeightsPass : TE_ProgramPass<"te-hoist-weights"> {
  let summary = "Moves the work on weights into @quantize_weights";
  let description = [{
    Where the right operand of a GEMM is computed from parameters and scales alone, by casts, joins
    or transposes, `@quantize_weights` computes it and records its amax. The entry that reads it
    takes it as `LAYER.prepared_weight`, with `_1` for a layer's second copy, and drops the
    parameters that it no longer reads. A program that has a `@quantize_weights`, or has nothing to
    move, is left alone.

    A declared entry point that updates all the parameters of `@quantize_weights`, as an optimizer
    does, also gets a copy of that function's ops. It thus returns the prepared weights of the new
    values, and its kernels can write them as they update.
  }];
}

def SplitStepPass : TE_ProgramPass<"te-split-step"> {
  let summary = "Makes @backward of a joined step, and decides what is saved for it";
  let description = [{
    `@backward` takes again the inputs and parameters that it needs, and repeats any data movement
    on them. It repeats a primitive if what then has to be saved anew has no more bytes than the
    result; reductions, scalars and values for each row or column are not repeated. `@forward`
    returns all else that is needed under the role `saved`: a slice by itself, or its source if the
    saved slices cover that. No result changes. Run it after `te-fuse-casts`.

    With `save-minimal`, a cast, norm, activation or permutation is also repeated when its operands
    are there anyway. A repeated cast uses the scale that `@forward` saved, and records no amax.
    `repeat-products` does the same, and also repeats a GEMM that only an activation reads.
  }];
  let options = [
    Option<"saveMinimal", "save-minimal", "bool", "false",
           "Also repeat casts, norms and activations">,
    Option<"repeatProducts", "repeat-products", "bool", "false",
           "Repeat those, and also the GEMMs before activations">
  ];
}

def AddStatisticsPass : TE_ProgramPass<"te-add-statistics"> {
  let summary = "Returns the amax and the counts of every cast";
  let description = [{
    The entry point of each cast gains the results `stats.NAME.amax` and `stats.NAME.counts`, of
    role `statistic`. The operand of a GEMM is named `LAYER.input`, `LAYER.weight` or
    `LAYER.grad_output`, and any other cast after the tensor that it writes or reads. A block-scaled
    copy adds its direction. A grouped tensor has an amax for each group.
    A cast that already has counts is left alone, and so is one that
    `@backward` only repeats. No other result changes.
  }];
}

def AddErrorFlagsPass : TE_ProgramPass<"te-add-error-flags"> {
  let summary = "Gives kernels a place to report bad sizes and indices";
  let description = [{
    Adds the state `error_flags` to each entry point that has a `te.group_table` whose groups may be
    in error, and hands it to those ops. Experts and rows that do not come from a fitting `te.route`
    or `te.sort_by_expert` get a `te.check_indices`, and so do the indices of `te.gather_rows` and
    `te.scatter_add_rows`. An entry point that already reports errors is left alone.
  }];
}

def CutAtAmaxesPass : TE_ProgramPass<"te-cut-at-amaxes"> {
  let summary = "Cuts each entry point into programs that end where a cast waits for an amax";
  let description = [{
    For a caller that runs collectives itself, and reduces each tensor's amax over the ranks that
    share the tensor. Run it after the training pipeline, under any recipe but `delayed`.

    Each entry point becomes a run of nested modules whose `te.segment_of` names it. Each is a
    program with only a `@forward`, which the compiler takes as it is. Saved values, and values that
    pass from one segment to another, become inputs and outputs. The name of an amax starts with
    `amax.`, and ends with `.of.PORT` if it is that of an argument.
  }];
}

def DecomposePass : TE_ProgramPass<"te-decompose"> {
  let summary = "Lowers norms, activations and other composites to primitives";
  let description = [{
    Run it after `te-apply-recipe`, which reads the composites, and after `te-legalize`, which adds
    some. Values between the new ops are FP32, so no rounding is added. The new ops have the
    composite's name as their `te.label`.

    ```mlir
    %y = te.norm rms %x, %gamma
    // becomes, with the bodies in words
    %squares = te.map (%x) {x * x}
    %sums = te.reduce sum %squares per_row
    %inverses = te.map (%sums) {rsqrt(sum / columns + epsilon)}
    %y = te.map (%x, %inverses, %gamma) {gamma * (x * inverse)}
    ```
  }];
}

def CheckLoweredPass : TE_ProgramPass<"te-check-lowered"> {
  let summary = "Names any op that the training pipeline left behind";
  let description = [{
    Fails unless the module is a well-formed program that holds only entry points, with only `te`
    ops in them, no `te.dense`, and no `te.gemm` that still asks to be quantized. If there is a
    `@backward`, some entry point must return each gradient that another takes.
  }];
}

#endif // TE_TRANSFORMS_PASSES_TD
