#ifndef TE_LAYER_OPS_TD
#define TE_LAYER_OPS_TD

include "dialects/te/OpBase.td"

def TE_NormOp : TE_Op<"norm", [
    TE_Composite<>, TE_Mapped<["getSegmentColumns"]>, TE_Rematerializable]> {
  let summary = "LayerNorm or RMSNorm";
  let description = [{
    Normalizes each run of as many columns as `gamma` has: the whole row, or each head. A run `x`
    becomes `x / sqrt(mean(x^2) + epsilon) * gamma + beta`, and a LayerNorm first subtracts its mean.
    With `zero_centered`, `1 + gamma` stands for `gamma`.

    - (C1) `result` has the shape of `input`.
    - (C2) `gamma` is a vector whose length divides the columns.
    - (C3) `epsilon` is finite and not negative.
    - (C4) `beta` has the shape of `gamma`, and only a LayerNorm has one.

    ```mlir
    %y = te.norm rms %x, %gamma {epsilon = 1.0e-06 : f32}
        : (tensor<8x64xbf16>, tensor<64xbf16>) -> tensor<8x64xbf16>
    ```
  }];
  let arguments = (ins TE_NormKindAttr:$kind, TE_FloatTensor:$input, TE_FloatTensor:$gamma,
                       Optional<TE_FloatTensor>:$beta,
                       DefaultValuedAttr<F32Attr, "1e-5f">:$epsilon, UnitAttr:$zero_centered);
  let results = (outs TE_FloatTensor:$result);
  let assemblyFormat = "$kind operands" # types;
}

def TE_NormGradOp : TE_Op<"norm_grad", [TE_Composite<>, TE_NoGradient]> {
  let summary = "Gradients of a norm's input and gamma";
  let description = [{
    Derives the statistics from `input` again, so that the forward pass saves none.

    - (C1) `grad` and `input_grad` have the shape of `input`.
    - (C2) `gamma` is a vector whose length divides the columns.
    - (C3) `epsilon` is finite and not negative.
    - (C4) `gamma_grad` has the shape of `gamma`.

    ```mlir
    %x_grad, %gamma_grad = te.norm_grad rms %grad, %x, %gamma
        : (tensor<8x64xbf16>, tensor<8x64xbf16>, tensor<64xbf16>)
        -> (tensor<8x64xbf16>, tensor<64xbf16>)
    ```
  }];
  let arguments = (ins TE_NormKindAttr:$kind, TE_FloatTensor:$grad, TE_FloatTensor:$input,
                       TE_FloatTensor:$gamma,
                       DefaultValuedAttr<F32Attr, "1e-5f">:$epsilon, UnitAttr:$zero_centered);
  let results = (outs TE_FloatTensor:$input_grad, TE_FloatTensor:$gamma_grad);
  let assemblyFormat = "$kind operands" # types;
}

def TE_ActivationOp : TE_Op<"activation", [
    TE_Composite<["getCompositeLabel"]>, TE_Mapped<>, TE_Rematerializable]> {
  let summary = "An activation function, plain or gated";
  let description = !strconcat([{
    A plain function takes each element `x`. A gated one halves the columns into `[a | b]`.

    | Function | Result | `parameters` and their defaults |
    | --- | --- | --- |
}], TE_ActivationTableRows, [{

    - (C1) A gated function has an even number of columns.
    - (C2) `result` has the shape of `input`, with half the columns if the function is gated.
    - (C3) `parameters` are as many as the function has, finite, and positive where it says so.

    ```mlir
    %y = te.activation swiglu %x : (tensor<8x64xbf16>) -> tensor<8x32xbf16>
    ```
  }]);
  let arguments = (ins TE_ActivationAttr:$kind, TE_FloatTensor:$input,
                       OptionalAttr<DenseF32ArrayAttr>:$parameters);
  let results = (outs TE_FloatTensor:$result);
  let assemblyFormat = "$kind operands" # types;
}

def TE_ActivationGradOp : TE_Op<"activation_grad", [
    TE_Composite<["getCompositeLabel"]>, TE_NoGradient]> {
  let summary = "Gradient of an activation's input";
  let description = [{
    - (C1) A gated function has an even number of columns.
    - (C2) `grad` has the shape of the activation's result.
    - (C3) `parameters` are as for `te.activation`.
    - (C4) `result` has the shape of `input`.

    ```mlir
    %x_grad = te.activation_grad swiglu %grad, %x
        : (tensor<8x32xbf16>, tensor<8x64xbf16>) -> tensor<8x64xbf16>
    ```
  }];
  let arguments = (ins TE_ActivationAttr:$kind, TE_FloatTensor:$grad, TE_FloatTensor:$input,
                       OptionalAttr<DenseF32ArrayAttr>:$parameters);
  let results = (outs TE_FloatTensor:$result);
  let assemblyFormat = "$kind operands" # types;
}

def TE_RopeOp : TE_Op<"rope", [TE_Composite<>, TE_Mapped<["getSegmentColumns"]>]> {
  let summary = "Rotary position embedding";
  let description = [{
    `positions` has one element for each row. Pair `i` of each head turns by the FP32 product of
    the position and frequency `i`, or back by it with `inverse`. The frequencies are listed, or
    are `1 / base^(2i / rotary_dim)`; `base` defaults to 10000 and `rotary_dim` to `head_dim`.
    A pair is the columns `i` and `i + rotary_dim / 2`, or with `interleaved` `2i` and `2i + 1`. Those
    from `rotary_dim` on stay as they are.

    - (C1) `result` has the shape of `input`.
    - (C2) `positions` has the shape of `input` without its last dimension.
    - (C3) `head_dim` divides the columns.
    - (C4) `rotary_dim` is even, and from 2 to `head_dim`.
    - (C5) `frequencies` has a finite value for each pair, and excludes `base`.
    - (C6) `base` is finite and positive.

    ```mlir
    %y = te.rope %x, %positions {head_dim = 32, base = 5.0e+05}
        : (tensor<2x8x64xbf16>, tensor<2x8xi32>) -> tensor<2x8x64xbf16>
    ```
  }];
  let arguments = (ins TE_FloatTensor:$input, TE_IndexTensor:$positions, I64Attr:$head_dim,
                       OptionalAttr<I64Attr>:$rotary_dim, OptionalAttr<F64Attr>:$base,
                       OptionalAttr<DenseF32ArrayAttr>:$frequencies,
                       UnitAttr:$interleaved, UnitAttr:$inverse);
  let results = (outs TE_FloatTensor:$result);
  let extraClassDeclaration = [{
    /// One for each rotated pair, however the op spells them.
    ::llvm::SmallVector<float> computeFrequencies();
  }];
}

def TE_AddOp : TE_Op<"add", [TE_Composite<>, TE_Mapped<>, TE_BitExact]> {
  let summary = "Sum of two tensors";
  let description = [{
    `rhs` has the shape of `lhs`, or is a vector that is added to each row.

    - (C1) `result` has the shape of `lhs`.
    - (C2) `rhs` has one of the two shapes given above.

    ```mlir
    %y = te.add %x, %bias : (tensor<8x64xbf16>, tensor<64xbf16>) -> tensor<8x64xbf16>
    ```
  }];
  let arguments = (ins TE_FloatTensor:$lhs, TE_FloatTensor:$rhs);
  let results = (outs TE_FloatTensor:$result);
}

def TE_DropoutOp : TE_Op<"dropout", [TE_Composite<>, TE_Mapped<>, TE_BitExact]> {
  let summary = "Zeroes elements at random and scales up the rest";
  let description = [{
    `seed` holds a seed and an offset. Element `(r, c)` takes 16 bits from Philox4x32-10 with the
    counter `(c / 8, r, low word of offset, high word of offset)` and the key (low word first)
    `seed + stream * 0x9E3779B97F4A7C15`: half `c % 2` of word `c % 8 / 2`, low half first. It
    becomes zero if they are below `round(rate * 65536)`, and is multiplied by `1 / (1 - rate)`
    otherwise. Ops that share a seed differ by `stream`.

    - (C1) `result` has the shape of `input`.
    - (C2) `seed` has two elements.
    - (C3) `rate` is at least 0 and below 1.

    ```mlir
    %y = te.dropout %x, %seed {rate = 0.1 : f32, stream = 1}
        : (tensor<8x64xbf16>, tensor<2xi64>) -> tensor<8x64xbf16>
    ```
  }];
  let arguments = (ins TE_FloatTensor:$input, TE_Seed:$seed, F32Attr:$rate,
                       DefaultValuedAttr<I64Attr, "0">:$stream);
  let results = (outs TE_FloatTensor:$result);
  let hasCanonicalizeMethod = 1;
}

def TE_ColumnSumOp : TE_Op<"column_sum", [TE_Composite<>]> {
  let summary = "Sum over all rows: the gradient of a bias";
  let description = [{
    A result shorter than a row also sums the row's runs of its length, as for a per-head bias.

    - (C1) `result` is a vector whose length divides the columns.

    ```mlir
    %bias_grad = te.column_sum %grad : (tensor<8x64xbf16>) -> tensor<64xbf16>
    ```
  }];
  let arguments = (ins TE_FloatTensor:$input);
  let results = (outs TE_FloatTensor:$result);
}

def TE_ClearPaddingOp : TE_Op<"clear_padding", [TE_BitExact, TE_OpaqueDimensions]> {
  let summary = "Sets the tokens past each sequence's length to zero";
  let description = [{
    Those tokens are not read, so they may hold anything. The gradient is this op again.

    - (C1) `input` is `[batch, length, columns]`, and `result` has its type.
    - (C2) `lengths` has one element for each sequence.

    ```mlir
    %y = te.clear_padding %x, %lengths : (tensor<2x8x64xbf16>, tensor<2xi32>) -> tensor<2x8x64xbf16>
    ```
  }];
  let arguments = (ins TE_FloatTensor:$input, TE_IndexTensor:$lengths);
  let results = (outs TE_FloatTensor:$result);
}

#endif // TE_LAYER_OPS_TD
