#ifndef TE_SCALING_OPS_TD
#define TE_SCALING_OPS_TD

include "dialects/te/OpBase.td"

def TE_QuantizeOp : TE_Op<"quantize"> {
  let summary = "Multiplies by a scale and narrows, saturating";
  let description = [{
    Gives a rowwise copy, a columnwise copy or both. Each carries `1 / scale` with it.

    A last result `counts`, if present, has three numbers: the finite elements that were clipped,
    since `|x * scale|` exceeds the format's largest value; the finite ones other than zero whose
    code is zero; and those that are not finite.

    - (C1) There are one or two copies, of different directions.
    - (C2) They have the shape of `input`.
    - (C3) They have one format.
    - (C4) They have no block scales.
    - (C5) `counts` comes last and has three elements.
  }];
  let arguments = (ins TE_FloatTensor:$input, TE_Scalar:$scale);
  let results = (outs Variadic<AnyTypeOf<[TE_QuantizedType, TE_Counts]>>:$outputs);
  let hasCanonicalizeMethod = 1;
  let extraClassDeclaration = [{
    ResultRange getCopies() { return getOutputs().drop_back(getCounts() ? 1 : 0); }
    /// Null if there are none.
    Value getCounts() {
      bool present = !getOutputs().empty() && isa<TensorType>(getOutputs().back().getType());
      return present ? getOutputs().back() : Value();
    }
  }];
}

def TE_BlockQuantizeOp : TE_Op<"block_quantize", [AttrSizedOperandSegments]> {
  let summary = "Narrows a tensor, deriving one scale for each block";
  let description = [{
    With `a` the amax of a block and `M` the largest value of the codes' format, each element `x`
    becomes `x * k`, narrowed with saturation:

    | Scales | `k` | Stored |
    | --- | --- | --- |
    | `f32` | As `te.compute_scale`, but an overflow gives the largest value of the input's type | `1 / k` |
    | `f8E8M0FNU` | The inverse of what is stored | `a * (1 / M)`, rounded up to a power of two |
    | `f8E4M3FN` | `min(1 / (b * (1 / G)), largest FP32)` | `b`, which is `a * (G * (1 / 6))` narrowed |

    `G` is `min(2688 / amax, largest FP32)`, or 1 if that or `amax` is zero. 4-bit codes cannot hold
    a NaN, so a block with one has a NaN for `b`.

    `hadamard` first transforms each aligned run of 16 rows of each column: it negates the rows
    whose bit is set in `0xD7E8`, takes sums and differences at distances 1, 2, 4 and 8, multiplies
    by 0.25 and rounds to the type of `input`. A last run of fewer rows is left as it is.

    With a `seed`, rounding is stochastic: an element takes as `p` the high 8 of the 16 bits that
    `te.dropout` gives its position in the stored matrix, so `(c, r)` if columnwise. `p / 256` of
    the codes' spacing is added to its magnitude, which is then rounded down.

    `counts` are those of `te.quantize`, of the elements after the transform.

    - (C1) `copy` has the shape of `input`, and block scales.
    - (C2) `amax` is given for 4-bit codes, and for no others.
    - (C3) `seed` needs 4-bit codes and has two elements; `stream` needs `seed`.
    - (C4) `epsilon` and `power_of_two` need `f32` scales; `epsilon` is finite and not negative.
    - (C5) `hadamard` needs 16x1 blocks.
    - (C6) `counts` has three elements.
  }];
  let arguments = (ins TE_FloatTensor:$input, Optional<TE_Scalar>:$amax, Optional<TE_Seed>:$seed,
                       DefaultValuedAttr<I64Attr, "0">:$stream,
                       DefaultValuedAttr<F32Attr, "0.0f">:$epsilon, UnitAttr:$power_of_two,
                       UnitAttr:$hadamard);
  let results = (outs TE_QuantizedType:$copy, Optional<TE_Counts>:$counts);
  let assemblyFormat = "$input (`amax` $amax^)? (`seed` $seed^)?" # types;
}

def TE_DequantizeOp : TE_Op<"dequantize"> {
  let summary = "Decodes a quantized tensor";
  let description = [{
    Multiplies each code by its stored scale. For 4-bit codes the factor is
    `(scale * amax) * (1 / 2688)`, or with `blocks_only` just the scale, which is exact in BF16.

    - (C1) `result` has the shape of `input`.
    - (C2) `blocks_only` needs 4-bit codes.
  }];
  let arguments = (ins TE_QuantizedType:$input, UnitAttr:$blocks_only);
  let results = (outs TE_FloatTensor:$result);
}

def TE_RequantizeOp : TE_Op<"requantize"> {
  let summary = "Decodes a quantized tensor and narrows it again, in other blocks";
  let description = [{
    Stands for `te.dequantize` to the element type `via`, then `te.block_quantize`. `dequantized`
    is the value between the two.

    - (C1) `copy` has the shape of `input`, 8-bit codes and block scales.
    - (C2) `via` is `bf16`, `f16` or `f32`.
    - (C3) `dequantized` has the shape of `input` and the element type `via`.
    - (C4) `epsilon` and `power_of_two` need `f32` scales; `epsilon` is finite and not negative.
  }];
  let arguments = (ins TE_QuantizedType:$input, TypeAttrOf<AnyFloat>:$via,
                       DefaultValuedAttr<F32Attr, "0.0f">:$epsilon, UnitAttr:$power_of_two);
  let results = (outs TE_QuantizedType:$copy, Optional<TE_FloatTensor>:$dequantized);
  let assemblyFormat = "$input `via` $via" # types;
  let extraClassDeclaration = [{
    /// Replaces this op by the two that it stands for.
    void expand(RewriterBase &rewriter);
  }];
}

def TE_SwizzleOp : TE_Op<"swizzle"> {
  let summary = "The same quantized tensor, with its scales swizzled";
  let description = [{
    - (C1) `input` has 8-bit scales that are not swizzled.
    - (C2) `result` has the type of `input`, swizzled.
  }];
  let arguments = (ins TE_QuantizedType:$input);
  let results = (outs TE_QuantizedType:$result);
}

def TE_GlobalScaleOp : TE_Op<"global_scale"> {
  let summary = "The factor that the amaxes of two 4-bit tensors contribute to their product";
  let description = [{
    It is `(amax of lhs * amax of rhs) * (1 / 2688^2)`.

    - (C1) Both operands have 4-bit codes.
  }];
  let arguments = (ins TE_QuantizedType:$lhs, TE_QuantizedType:$rhs);
  let results = (outs TE_Scalar:$result);
}

def TE_AmaxOp : TE_Op<"amax"> {
  let summary = "The largest magnitude in a tensor, skipping NaNs";
  let description = [{
    It is zero for an empty tensor. Infinities count. With `hadamard`, it is taken after the
    transform that `te.block_quantize` defines.
  }];
  let arguments = (ins TE_FloatTensor:$input, UnitAttr:$hadamard);
  let results = (outs TE_Scalar:$result);
}

def TE_ComputeScaleOp : TE_Op<"compute_scale"> {
  let summary = "The scale that takes an amax to a format's largest value";
  let description = [{
    The amax is first raised to `epsilon`. One that is zero, infinite or NaN gives 1, and a quotient
    that overflows gives the largest FP32 value. `power_of_two` rounds the scale down.

    - (C1) `format` is `f8E4M3FN` or `f8E5M2`.
    - (C2) `epsilon` is finite and not negative.
  }];
  let arguments = (ins TE_Scalar:$amax, TypeAttrOf<AnyFloat>:$format,
                       DefaultValuedAttr<F32Attr, "0.0f">:$epsilon, UnitAttr:$power_of_two);
  let results = (outs TE_Scalar:$result);
  let assemblyFormat = "$amax `for` $format" # types;
}

def TE_ReadScaleOp : TE_Op<"read_scale"> {
  let summary = "The present scale of one slot of delayed scaling";
  let description = [{
    - (C1) `slot` is an index into `scales`.
  }];
  let arguments = (ins TE_Scales:$scales, I64Attr:$slot);
  let results = (outs TE_Scalar:$result);
  let assemblyFormat = "$scales `[` $slot `]`" # types;
}

def TE_RecordAmaxOp : TE_Op<"record_amax"> {
  let summary = "Raises a slot's pending amax";
  let description = [{
    `history` is `[slots, length]`. When `record` is set, `history[slot, 0]` becomes the larger of
    itself and `amax`.

    - (C1) `slot` is an index into the first dimension of `history`.
    - (C2) `result` has the type of `history`.
  }];
  let arguments = (ins TE_History:$history, I64Attr:$slot, TE_Scalar:$amax, I1:$record);
  let results = (outs TE_History:$result);
  let assemblyFormat = "$history `[` $slot `]` `,` $amax `if` $record" # types;
}

def TE_UpdateScaleOp : TE_Op<"update_scale"> {
  let summary = "Rolls each slot's history and moves its scale";
  let description = [{
    `limits` has, for each slot, its format's largest value times `2^-margin`.

    A slot whose pending amax is zero is left alone. Otherwise its scale becomes its limit over the
    amax that `algorithm` picks, if that is finite, and the pending amax moves to the end of the
    history.

    - (C1) `scales`, `history` and `limits` have equally many slots.
    - (C2) The results have the types of the operands.
    - (C3) `limits` are finite and positive.
  }];
  let arguments = (ins TE_AmaxAlgorithmAttr:$algorithm, TE_Scales:$scales, TE_History:$history,
                       DenseF32ArrayAttr:$limits);
  let results = (outs TE_Scales:$new_scales, TE_History:$new_history);
  let assemblyFormat = "$algorithm operands" # types;
}

#endif // TE_SCALING_OPS_TD
