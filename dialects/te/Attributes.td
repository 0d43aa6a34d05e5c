#ifndef TE_ATTRIBUTES_TD
#define TE_ATTRIBUTES_TD

include "dialects/te/Dialect.td"
include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"

class TE_Enum<string name, string summary, list<EnumCase> cases> : I32Enum<name, summary, cases> {
  let cppNamespace = "::mlir::te";
}
class TE_Case<string symbol, int value, string keyword> : I32EnumCase<symbol, value, keyword>;
class TE_EnumAttr<EnumInfo info, string mnemonic> : EnumAttr<TE_Dialect, info, mnemonic> {
  let assemblyFormat = "`<` $value `>`";
}
class TE_Attr<string name, string keyword> : AttrDef<TE_Dialect, name> {
  let mnemonic = keyword;
}

include "dialects/te/Activations.td"

def TE_NormKind : TE_Enum<"NormKind", "kind of norm", [
  TE_Case<"Layer", 0, "layer">, TE_Case<"Rms", 1, "rms">]>;

def TE_Score : TE_Enum<"Score", "function that turns a router's logits into scores", [
  TE_Case<"Softmax", 0, "softmax">, TE_Case<"Sigmoid", 1, "sigmoid">]>;

def TE_Direction : TE_Enum<"Direction", "direction in which a GEMM sums over a matrix", [
  TE_Case<"Rowwise", 0, "rowwise">, TE_Case<"Columnwise", 1, "columnwise">]>;

def TE_GemmRole : TE_Enum<"GemmRole", "place of a GEMM in a dense layer", [
  TE_Case<"Fprop", 0, "fprop">, TE_Case<"Dgrad", 1, "dgrad">, TE_Case<"Wgrad", 2, "wgrad">]>;

def TE_Role : TE_Enum<"Role", "what an entry point's argument or result is to its caller", [
  TE_Case<"Input", 0, "input">, TE_Case<"Parameter", 1, "parameter">,
  TE_Case<"Output", 2, "output">, TE_Case<"OutputGradient", 3, "output_gradient">,
  TE_Case<"Gradient", 4, "gradient">, TE_Case<"State", 5, "state">,
  TE_Case<"PreparedWeight", 6, "prepared_weight">, TE_Case<"Saved", 7, "saved">,
  TE_Case<"Record", 8, "record">, TE_Case<"Statistic", 9, "statistic">]>;

def TE_RecipeKind : TE_Enum<"RecipeKind", "scaling recipe", [
  TE_Case<"Bf16", 0, "bf16">, TE_Case<"Delayed", 1, "delayed">, TE_Case<"Current", 2, "current">,
  TE_Case<"Block", 3, "block">, TE_Case<"Mxfp8", 4, "mxfp8">, TE_Case<"Nvfp4", 5, "nvfp4">]>;

def TE_Fp8Format : TE_Enum<"Fp8Format", "FP8 formats of a recipe", [
  TE_Case<"Hybrid", 0, "hybrid">, TE_Case<"E4M3", 1, "e4m3">]>;

def TE_AmaxAlgorithm : TE_Enum<"AmaxAlgorithm", "amax that delayed scaling takes from a history", [
  TE_Case<"Max", 0, "max">, TE_Case<"MostRecent", 1, "most_recent">]>;

def TE_BackwardOperands : TE_Enum<"BackwardOperands", "what the GEMMs of a backward pass multiply", [
  TE_Case<"Quantized", 0, "quantized">, TE_Case<"HighPrecision", 1, "high_precision">,
  TE_Case<"Dequantized", 2, "dequantized">]>;

def TE_Reduction : TE_Enum<"Reduction", "how values are combined", [
  TE_Case<"Sum", 0, "sum">, TE_Case<"Max", 1, "max">]>;

def TE_ReductionScope : TE_Enum<"ReductionScope", "what is left of a matrix that is reduced", [
  TE_Case<"PerRow", 0, "per_row">, TE_Case<"PerColumn", 1, "per_column">,
  TE_Case<"Scalar", 2, "scalar">]>;

// These are stored as attributes of their own, and print as bare keywords inside ops.
def TE_NormKindAttr : EnumAttr<TE_Dialect, TE_NormKind, "norm">;
def TE_ScoreAttr : EnumAttr<TE_Dialect, TE_Score, "score">;
def TE_DirectionAttr : EnumAttr<TE_Dialect, TE_Direction, "direction">;
def TE_GemmRoleAttr : EnumAttr<TE_Dialect, TE_GemmRole, "gemm_role">;
def TE_AmaxAlgorithmAttr : EnumAttr<TE_Dialect, TE_AmaxAlgorithm, "amax_algorithm">;
def TE_ReductionAttr : EnumAttr<TE_Dialect, TE_Reduction, "reduction">;
def TE_ReductionScopeAttr : EnumAttr<TE_Dialect, TE_ReductionScope, "reduction_scope">;
def TE_RoleAttr : TE_EnumAttr<TE_Role, "role">;

def TE_DimsAttr : TE_Attr<"Dims", "dims"> {
  let summary = "Names and bounds of sizes that are given at run time";
  let description = [{
    As a tensor's encoding it describes each `?` in order. Dimensions of one name have one size.

    - (C1) There is at least one dimension, and names are not empty.
    - (C2) Bounds are positive.
    - (C3) One name has one bound, here and in the whole program.

    ```mlir
    tensor<?x?x768xbf16, #te.dims<batch: 8, seq: 1024>>
    ```
  }];
  let parameters = (ins ArrayRefParameter<"::mlir::StringAttr">:$names,
                        ArrayRefParameter<"int64_t">:$bounds);
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
}

// A setting whose default depends on the recipe.
class TE_Setting<string type> : OptionalParameter<"std::optional<" # type # ">"> {
  let printer = "$_printer << *$_self";
}

def TE_ScalingAttr : TE_Attr<"Scaling", "scaling"> {
  let summary = "How one tensor of a layer departs from its recipe's `epsilon` and `power_of_two`";
  let parameters = (ins OptionalParameter<"::mlir::FloatAttr">:$epsilon,
                        TE_Setting<"bool">:$power_of_two);
  let assemblyFormat = "`<` struct(params) `>`";
}

def TE_RecipeAttr : TE_Attr<"Recipe", "recipe"> {
  let summary = "How the GEMMs of a dense layer are quantized";
  let description = [{
    | Setting | Read by | Default |
    | --- | --- | --- |
    | `format` | `delayed`, `current`, `block`, `mxfp8` | `hybrid` for the first two, else `e4m3` |
    | `margin`, `history`, `algorithm` | `delayed` | 0, 1024, `max` |
    | `epsilon` | `current`, `block` | 0 |
    | `power_of_two` | `current`, `block` | set for `block` only |
    | `input`, `weight`, `gradient` | `current`, `block` | the two above, for that tensor |
    | `square_weights` | `block`, `mxfp8`, `nvfp4` | set, but for `mxfp8` |
    | `square_inputs`, `square_gradients` | `block` | not set |
    | `fast_fprop`, `fast_dgrad`, `fast_wgrad` | `delayed`, `current` | only the first is set |
    | `backward` | `current`, `block`, `mxfp8`, `nvfp4` | `quantized` |
    | `hadamard`, `stochastic_rounding` | `nvfp4` | set |
    | `te_exact` | all | not set |

    `fast_*` let a product skip its periodic promotion to FP32. With `backward = high_precision` the
    two backward products take the layer's operands as they were, and with `dequantized` as the
    forward product saw them; either way the gradient is not quantized.

    `te_exact` follows Transformer Engine where that loses results: a slot without a history casts
    with its scale of 1, an infinity saturates, and an infinite amax enters the history.

    - (C1) A recipe sets only what it reads.
    - (C2) `margin` is from 0 to 64.
    - (C3) `history` is from 1 to 2^20.
    - (C4) Each `epsilon` is finite in FP32 and not negative.
    - (C5) At most one of the three tensors has square blocks.

    ```mlir
    #te.recipe<bf16>
    #te.recipe<delayed, format = e4m3, margin = 2, history = 16, algorithm = most_recent>
    #te.recipe<current, epsilon = 1.0e-12, power_of_two = true>
    #te.recipe<block, gradient = <epsilon = 1.0e-12>, backward = dequantized>
    #te.recipe<nvfp4, hadamard = false>
    ```
  }];
  let parameters = (ins
    EnumParameter<TE_RecipeKind>:$kind,
    TE_Setting<"::mlir::te::Fp8Format">:$format,
    DefaultValuedParameter<"int64_t", "0">:$margin,
    DefaultValuedParameter<"int64_t", "1024">:$history,
    DefaultValuedParameter<"::mlir::te::AmaxAlgorithm",
                           "::mlir::te::AmaxAlgorithm::Max">:$algorithm,
    OptionalParameter<"::mlir::FloatAttr">:$epsilon,
    TE_Setting<"bool">:$power_of_two,
    TE_Setting<"bool">:$square_weights,
    DefaultValuedParameter<"bool", "true">:$hadamard,
    DefaultValuedParameter<"bool", "true">:$stochastic_rounding,
    OptionalParameter<"::mlir::te::ScalingAttr">:$input,
    OptionalParameter<"::mlir::te::ScalingAttr">:$weight,
    OptionalParameter<"::mlir::te::ScalingAttr">:$gradient,
    DefaultValuedParameter<"bool", "false">:$square_inputs,
    DefaultValuedParameter<"bool", "false">:$square_gradients,
    DefaultValuedParameter<"bool", "true">:$fast_fprop,
    DefaultValuedParameter<"bool", "false">:$fast_dgrad,
    DefaultValuedParameter<"bool", "false">:$fast_wgrad,
    DefaultValuedParameter<"::mlir::te::BackwardOperands",
                           "::mlir::te::BackwardOperands::Quantized">:$backward,
    DefaultValuedParameter<"bool", "false">:$te_exact);
  let builders = [
    AttrBuilder<(ins "::mlir::te::RecipeKind":$kind), [{
      return $_get($_ctxt, kind, std::nullopt, 0, 1024, AmaxAlgorithm::Max, FloatAttr(),
                   std::nullopt, std::nullopt, true, true, ScalingAttr(), ScalingAttr(),
                   ScalingAttr(), false, false, true, false, false, BackwardOperands::Quantized,
                   false);
    }]>
  ];
  let assemblyFormat = [{
    `<` $kind (`,` struct($format, $margin, $history, $algorithm, $epsilon, $power_of_two,
                          $square_weights, $hadamard, $stochastic_rounding, $input, $weight,
                          $gradient, $square_inputs, $square_gradients, $fast_fprop, $fast_dgrad,
                          $fast_wgrad, $backward, $te_exact)^)? `>`
  }];
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    static Fp8Format getDefaultFormat(RecipeKind kind) {
      bool hasBlocks = kind == RecipeKind::Block || kind == RecipeKind::Mxfp8;
      return hasBlocks ? Fp8Format::E4M3 : Fp8Format::Hybrid;
    }
    static bool getDefaultPowerOfTwo(RecipeKind kind) { return kind == RecipeKind::Block; }
    static bool getDefaultSquareWeights(RecipeKind kind) { return kind != RecipeKind::Mxfp8; }

    bool getSquareWeightsOrDefault() const {
      return getSquareWeights().value_or(getDefaultSquareWeights(getKind()));
    }
    Fp8Format getFormatOrDefault() const {
      return getFormat().value_or(getDefaultFormat(getKind()));
    }
    bool getPowerOfTwoOrDefault() const {
      return getPowerOfTwo().value_or(getDefaultPowerOfTwo(getKind()));
    }
  }];
}

def TE_AttentionAttr : TE_Attr<"AttentionConfig", "attention"> {
  let summary = "The settings that an attention op shares with its gradient";
  let description = [{
    Query head `h` uses key and value head `h / (heads / kv_heads)`. Query `i` sees key `j` when
    `-window_left <= j - i - shift <= window_right`, where -1 leaves a side open and `causal` stands
    for `window_right = 0`. `shift` is 0, or with `bottom_right` the sequence's key length less its
    query length. `scale` defaults to one over the root of the head size.

    - (C1) `heads` is a positive multiple of `kv_heads`.
    - (C2) Windows are at least -1, and `causal` excludes a positive `window_right`.
    - (C3) `scale` is finite in FP32.
    - (C4) `dropout` is at least 0 and below 1.
  }];
  let parameters = (ins
    "int64_t":$heads,
    "int64_t":$kv_heads,
    DefaultValuedParameter<"bool", "false">:$causal,
    DefaultValuedParameter<"bool", "false">:$bottom_right,
    DefaultValuedParameter<"int64_t", "-1">:$window_left,
    DefaultValuedParameter<"int64_t", "-1">:$window_right,
    OptionalParameter<"::mlir::FloatAttr">:$scale,
    OptionalParameter<"::mlir::FloatAttr">:$dropout);
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    /// `window_right`, with `causal` taken into account.
    int64_t getRightReach() const { return getCausal() ? 0 : getWindowRight(); }
    float getDropoutRate() const { return getDropout() ? getDropout().getValueAsDouble() : 0; }
    float getScaleFor(int64_t headDim) const {
      return getScale() ? getScale().getValueAsDouble() : 1 / std::sqrt(double(headDim));
    }
  }];
}

def TE_RankGroupAttr : TE_Attr<"RankGroup", "ranks"> {
  let summary = "A named group of ranks, and how many it has";
  let description = [{
    All ranks run one program, and learn their place in each group at run time.

    - (C1) The name is not empty.
    - (C2) The size is from 1 to 4096.
    - (C3) One name has one size in the whole program.

    A *chunk* of a tensor is one of as many equal ranges of its first dimension as the group has
    ranks. Ops that name a group have these constraints besides their own:

    - (R1) All sizes are fixed.
    - (R2) With `start`, the op only begins the transfer, and its results go only to `te.wait`.
    - (R3) The size of the group divides the first dimension of a tensor that has chunks.
    - (R4) A quantized one has rows, not in groups, and but for `te.chunk` no swizzled scales.
    - (R5) Its chunks hold whole blocks.

    ```mlir
    #te.ranks<"tp", 8>
    ```
  }];
  let parameters = (ins StringRefParameter<>:$name, "int64_t":$size);
  let assemblyFormat = "`<` $name `,` $size `>`";
  let genVerifyDecl = 1;
}

def TE_SplitAttr : TE_Attr<"Split", "split"> {
  let summary = "How an argument or a result is cut from a larger one";
  let description = [{
    Rank `i` holds the `i`th of equal ranges of `axis`. With `parts`, it holds runs of those lengths
    side by side, each cut from a run of the whole in that way: its heads of a joint query, key and
    value weight, for example. If the split is `mirrored`, every second of those runs is counted from the
    last rank, as `te.ring_attention` needs it.

    - (C1) `axis` is a fixed dimension of the tensor.
    - (C2) `parts` are positive, and add up to what a rank holds of `axis`.
    - (C3) A tensor is split over each group at most once.

    ```mlir
    #te.split<axis 0 over <"tp", 8> parts [1024, 128, 128]>
    #te.split<axis 1 over <"cp", 4> parts [512, 512] mirrored = true>
    ```
  }];
  let parameters = (ins "int64_t":$axis, TE_RankGroupAttr:$ranks,
                        OptionalArrayRefParameter<"int64_t">:$parts,
                        DefaultValuedParameter<"bool", "false">:$mirrored);
  let assemblyFormat = [{
    `<` `axis` $axis `over` $ranks (`parts` ` ` `[` $parts^ `]`)? (`mirrored` `=` $mirrored^)? `>`
  }];
  let extraClassDeclaration = [{
    /// Which of the equal ranges of a part a rank holds.
    int64_t getRange(size_t part, int64_t rank) const {
      return getMirrored() && part % 2 == 1 ? getRanks().getSize() - 1 - rank : rank;
    }
  }];
}

#endif // TE_ATTRIBUTES_TD
