#ifndef TE_SCALING_OPS_TD
#define TE_SCALING_OPS_TD

include "dialects/te/OpBase.td"

// An op that treats each group of a grouped tensor as a tensor of its own.
class TE_CastOp<string mnemonic, list<Trait> traits = []> : TE_Op<mnemonic, traits> {
  string groupsAndTypes = " (`groups` $groups^)?" # types;
  let assemblyFormat = "$input" # groupsAndTypes;
}

def TE_QuantizeOp : TE_CastOp<"quantize", [
    TE_Mapped<["getResultMapping"]>, TE_Rematerializable, TE_BitExact, TE_NoGradient]> {
  let summary = "Multiplies by a scale and narrows, saturating";
  let description = [{
    Gives a rowwise copy, a columnwise copy or both. Each carries `1 / scale` with it. With
    `nan_on_infinity`, an infinite element becomes a NaN and does not saturate.

    A last result `counts`, if present, has three numbers: the finite elements that were clipped,
    since `|x * scale|` exceeds the format's largest value; the finite ones other than zero whose
    code is zero; and those that are not finite. They are totals over all groups.

    - (C1) There are one or two copies, of different directions.
    - (C2) They have the shape of `input`.
    - (C3) They have one format, and are grouped alike.
    - (C4) They have no block scales.
    - (C5) `counts` comes last and has three elements.

    ```mlir
    %rows, %columns = te.quantize %x, %scale
        : (tensor<8x64xbf16>, tensor<f32>)
        -> (!te.quantized<tensor<8x64xf8E4M3FN>, rowwise>,
            !te.quantized<tensor<8x64xf8E4M3FN>, columnwise>)
    ```
  }];
  let arguments = (ins TE_FloatTensor:$input, TE_PerGroup:$scale, Optional<TE_GroupsType>:$groups,
                       UnitAttr:$nan_on_infinity);
  let results = (outs Variadic<AnyTypeOf<[TE_QuantizedType, TE_Counts]>>:$outputs);
  let assemblyFormat = "$input `,` $scale" # groupsAndTypes;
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

def TE_BlockQuantizeOp : TE_CastOp<"block_quantize", [
    AttrSizedOperandSegments, TE_Mapped<>, TE_Rematerializable, TE_BitExact, TE_NoGradient]> {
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

    With `nan_on_infinity`, `k` is a NaN for a block that holds an infinity. 4-bit codes do not need
    that, since their tensor's amax is then infinite, and so is all that is decoded with it.

    `hadamard` first transforms each aligned run of 16 rows of each column: it negates the rows
    whose bit is set in `0xD7E8`, takes sums and differences at distances 1, 2, 4 and 8, multiplies
    by 0.25 and rounds to the type of `input`. A last run of fewer rows is left as it is.

    With a `seed`, rounding is stochastic: an element takes as `p` the high 8 of the 16 bits that
    `te.dropout` gives its position in the stored matrix, so `(c, r)` if columnwise. `p / 256` of
    the codes' spacing is added to its magnitude, which is then rounded down. Rows of a grouped copy
    are counted as stored.

    `counts` are those of `te.quantize`, of the elements after the transform.

    - (C1) `copy` has the shape of `input`, and block scales.
    - (C2) `amax` is given for 4-bit codes, and for no others.
    - (C3) `seed` needs 4-bit codes and has two elements; `stream` needs `seed`.
    - (C4) `epsilon` and `power_of_two` need `f32` scales; `epsilon` is finite and not negative.
    - (C5) `hadamard` needs 16x1 blocks.
    - (C6) `counts` has three elements.
    - (C7) `nan_on_infinity` needs 8-bit codes.

    ```mlir
    %mxfp8 = te.block_quantize %x
        : (tensor<256x64xbf16>) -> !te.quantized<tensor<256x64xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>
    %nvfp4 = te.block_quantize %x amax %amax
        : (tensor<256x64xbf16>, tensor<f32>)
        -> !te.quantized<tensor<256x64xf4E2M1FN>, rowwise, 1x16xf8E4M3FN>
    ```
  }];
  let arguments = (ins TE_FloatTensor:$input, Optional<TE_PerGroup>:$amax, Optional<TE_Seed>:$seed,
                       Optional<TE_GroupsType>:$groups,
                       DefaultValuedAttr<I64Attr, "0">:$stream,
                       DefaultValuedAttr<F32Attr, "0.0f">:$epsilon, UnitAttr:$power_of_two,
                       UnitAttr:$hadamard, UnitAttr:$nan_on_infinity);
  let results = (outs TE_QuantizedType:$copy, Optional<TE_Counts>:$counts);
  let assemblyFormat = "$input (`amax` $amax^)? (`seed` $seed^)?" # groupsAndTypes;
}

def TE_DequantizeOp : TE_CastOp<"dequantize", [TE_Mapped<>, TE_BitExact, TE_NoGradient]> {
  let summary = "Decodes a quantized tensor";
  let description = [{
    Multiplies each code by its stored scale. For 4-bit codes the factor is
    `(scale * amax) * (1 / 2688)`, or with `blocks_only` just the scale, which is exact in BF16.

    With `groups`, rows of no group are not read, and are unspecified in `result`: kernels leave
    that memory as it is. `input` need not be grouped itself if no block of it spans two rows.

    - (C1) `result` has the shape of `input`.
    - (C2) `blocks_only` needs 4-bit codes.
    - (C3) Under `groups`, an `input` that is not grouped is rowwise, in lines of 8-bit codes.

    ```mlir
    %x = te.dequantize %quantized
        : (!te.quantized<tensor<8x64xf8E4M3FN>, rowwise>) -> tensor<8x64xbf16>
    ```
  }];
  let arguments = (ins TE_QuantizedType:$input, Optional<TE_GroupsType>:$groups, UnitAttr:$blocks_only);
  let results = (outs TE_FloatTensor:$result);
}

def TE_RequantizeOp : TE_CastOp<"requantize", [
    TE_Composite<["getCompositeLabel"]>, TE_Rematerializable, TE_BitExact, TE_NoGradient]> {
  let summary = "Decodes a quantized tensor and narrows it again, in other blocks";
  let description = [{
    Stands for `te.dequantize` to the element type `via`, then `te.block_quantize`. Two more results
    may follow `copy`, in this order: `dequantized`, the value between the two, rounded to its own
    element type; and `input_scales`, the `te.swizzled_scales` of `input`.

    - (C1) `copy` has the shape of `input`, 8-bit codes and block scales.
    - (C2) `via` is `bf16`, `f16` or `f32`.
    - (C3) `dequantized` has the shape of `input`.
    - (C4) `epsilon` and `power_of_two` need `f32` scales; `epsilon` is finite and not negative.
    - (C5) `input`, `groups` and `input_scales` are as the ops that this stands for need them.

    ```mlir
    %columns = te.requantize %rows via bf16
        : (!te.quantized<tensor<256x64xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>)
        -> !te.quantized<tensor<256x64xf8E4M3FN>, columnwise, 32x1xf8E8M0FNU>
    ```
  }];
  let arguments = (ins TE_QuantizedType:$input, Optional<TE_GroupsType>:$groups,
                       TypeAttrOf<AnyFloat>:$via,
                       DefaultValuedAttr<F32Attr, "0.0f">:$epsilon, UnitAttr:$power_of_two,
                       UnitAttr:$nan_on_infinity);
  let results = (outs TE_QuantizedType:$copy,
                      Variadic<AnyTypeOf<[TE_FloatTensor, TE_SwizzledScales]>>:$extras);
  let assemblyFormat = "$input `via` $via" # groupsAndTypes;
  let extraClassDeclaration = [{
    /// Null if absent.
    Value getDequantized();
    Value getInputScales();
  }];
}

def TE_SwizzleOp : TE_CastOp<"swizzle", [TE_Mapped<>, TE_BitExact, TE_NoGradient]> {
  let summary = "The same quantized tensor, with its scales swizzled";
  let description = [{
    - (C1) `input` has 8-bit scales that are not swizzled.
    - (C2) `result` has the type of `input`, swizzled.

    ```mlir
    %swizzled = te.swizzle %quantized
        : (!te.quantized<tensor<256x64xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>)
        -> !te.quantized<tensor<256x64xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU, swizzled>
    ```
  }];
  let arguments = (ins TE_QuantizedType:$input, Optional<TE_GroupsType>:$groups);
  let results = (outs TE_QuantizedType:$result);
}

def TE_SwizzledScalesOp : TE_Op<"swizzled_scales", [
    TE_Mapped<["getDomain", "getResultMapping"]>, TE_BitExact, TE_NoGradient]> {
  let summary = "The swizzled scales of row-quantized tokens, without a copy of their codes";
  let description = [{
    `result` holds the bytes that the scales of `input` would be if it were grouped and swizzled.
    Entries for rows of no group are unspecified: kernels leave that memory as it is.

    - (C1) `input` is rowwise MXFP8, neither grouped nor swizzled.
    - (C2) `result` has the rows that a grouped value is stored in, and a column for each block of
      a row, rounded up to a multiple of 4.

    ```mlir
    %scales = te.swizzled_scales %tokens groups %table
        : (!te.quantized<tensor<256x64xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>, !te.groups<4 of 256>)
        -> tensor<768x4xf8E8M0FNU>
    ```
  }];
  let arguments = (ins TE_QuantizedType:$input, TE_GroupsType:$groups);
  let results = (outs TE_SwizzledScales:$result);
  let assemblyFormat = "$input `groups` $groups" # types;
}

def TE_GlobalScaleOp : TE_Op<"global_scale", [
    TE_Mapped<["getResultMapping"]>, TE_BitExact, TE_NoGradient]> {
  let summary = "The factor that the amaxes of two 4-bit tensors contribute to their product";
  let description = [{
    It is `(amax of lhs * amax of rhs) * (1 / 2688^2)`.

    - (C1) Both operands have 4-bit codes.

    ```mlir
    %alpha = te.global_scale %x, %weight
        : (!te.quantized<tensor<256x64xf4E2M1FN>, rowwise, 1x16xf8E4M3FN>,
           !te.quantized<tensor<32x64xf4E2M1FN>, rowwise, 16x16xf8E4M3FN>)
        -> tensor<f32>
    ```
  }];
  let arguments = (ins TE_QuantizedType:$lhs, TE_QuantizedType:$rhs);
  let results = (outs TE_PerGroup:$result);
}

def TE_AmaxOp : TE_CastOp<"amax", [
    TE_Mapped<["getDomain", "getResultMapping"]>, TE_BitExact, TE_NoGradient]> {
  let summary = "The largest magnitude in a tensor, skipping NaNs";
  let description = [{
    It is zero for an empty tensor. Infinities count, unless it is `finite_only`. With `hadamard`,
    it is taken after the transform that `te.block_quantize` defines.

    A vector `result` has the amax of each of `groups`, or without those, of each index of the first
    dimension.

    - (C1) A vector `result` without `groups` needs three dimensions of fixed sizes.

    ```mlir
    %amax = te.amax %x : (tensor<8x64xbf16>) -> tensor<f32>
    ```
  }];
  let arguments = (ins TE_FloatTensor:$input, Optional<TE_GroupsType>:$groups, UnitAttr:$hadamard,
                       UnitAttr:$finite_only);
  let results = (outs TE_PerGroup:$result);
}

def TE_ComputeScaleOp : TE_Op<"compute_scale", [
    TE_Mapped<["getResultMapping"]>, TE_BitExact, TE_NoGradient]> {
  let summary = "The scale that takes an amax to a format's largest value";
  let description = [{
    The amax is first raised to `epsilon`. One that is zero, infinite or NaN gives 1, and a quotient
    that overflows gives the largest FP32 value. `power_of_two` rounds the scale down.

    - (C1) `format` is `f8E4M3FN` or `f8E5M2`.
    - (C2) `epsilon` is finite and not negative.
    - (C3) `result` has the shape of `amax`.

    ```mlir
    %scale = te.compute_scale %amax for f8E4M3FN : (tensor<f32>) -> tensor<f32>
    ```
  }];
  let arguments = (ins TE_PerGroup:$amax, TypeAttrOf<AnyFloat>:$format,
                       DefaultValuedAttr<F32Attr, "0.0f">:$epsilon, UnitAttr:$power_of_two);
  let results = (outs TE_PerGroup:$result);
  let assemblyFormat = "$amax `for` $format" # types;
}

def TE_ReadScaleOp : TE_Op<"read_scale", [
    SameVariadicOperandSize, TE_Mapped<["getResultMapping"]>, TE_BitExact, TE_NoGradient]> {
  let summary = "The present scale of one slot of delayed scaling";
  let description = [{
    A vector `result` has the scales of consecutive slots, from `slot` on.

    With a `history`, a *cold* slot gives `limit / amax` instead, at most the largest FP32 value.
    That is 1 if `amax` is not a positive finite number. A slot is cold if its scale is not such a
    number, or if its scale is 1 and the newest entry of its history is not such a number.
    The newest entry is the last; a history of length 1 has none.

    - (C1) Each slot is an index into `scales`, and into the first dimension of `history`.
    - (C2) `history`, `amax` and `limit` come together.
    - (C3) `amax` has the shape of `result`.
    - (C4) `limit` is finite and positive.

    ```mlir
    %scale = te.read_scale %scales[1] history %history amax %amax {limit = 448.0 : f32}
        : (tensor<3xf32>, tensor<3x16xf32>, tensor<f32>) -> tensor<f32>
    ```
  }];
  let arguments = (ins TE_Scales:$scales, I64Attr:$slot, Optional<TE_History>:$history,
                       Optional<TE_PerGroup>:$amax, OptionalAttr<F32Attr>:$limit);
  let results = (outs TE_PerGroup:$result);
  let assemblyFormat = "$scales `[` $slot `]` (`history` $history^ `amax` $amax)?" # types;
}

def TE_RecordAmaxOp : TE_Op<"record_amax", [
    TE_Mapped<["getResultMapping"]>, TE_Tied, TE_BitExact, TE_NoGradient]> {
  let summary = "Raises a slot's pending amax";
  let description = [{
    `history` is `[slots, length]`. When `record` is set, `history[slot, 0]` becomes the larger of
    itself and `amax`. A vector `amax` goes to consecutive slots, from `slot` on.

    - (C1) Each slot is an index into the first dimension of `history`.
    - (C2) `result` has the type of `history`.

    ```mlir
    %new_history = te.record_amax %history[1], %amax if %record
        : (tensor<3x16xf32>, tensor<f32>, i1) -> tensor<3x16xf32>
    ```
  }];
  let arguments = (ins TE_History:$history, I64Attr:$slot, TE_PerGroup:$amax, I1:$record);
  let results = (outs TE_History:$result);
  let assemblyFormat = "$history `[` $slot `]` `,` $amax `if` $record" # types;
}

def TE_UpdateScaleOp : TE_Op<"update_scale", [
    TE_Tied, TE_BitExact, TE_OpaqueDimensions, TE_NoGradient]> {
  let summary = "Rolls each slot's history and moves its scale";
  let description = [{
    `limits` has, for each slot, its format's largest value times `2^-margin`.

    A slot whose pending amax is zero is left alone. Otherwise its scale becomes its limit over the
    amax that `algorithm` picks, if that is finite, and the pending amax moves to the end of the
    history.

    With `finite_only`, a pending amax that is not finite is cleared and changes nothing else, and
    `algorithm` passes over such entries of the history.

    - (C1) `scales`, `history` and `limits` have equally many slots.
    - (C2) The results have the types of the operands.
    - (C3) `limits` are finite and positive.

    ```mlir
    %new_scales, %new_history = te.update_scale max %scales, %history
        {limits = array<f32: 448.0, 448.0, 57344.0>}
        : (tensor<3xf32>, tensor<3x16xf32>) -> (tensor<3xf32>, tensor<3x16xf32>)
    ```
  }];
  let arguments = (ins TE_AmaxAlgorithmAttr:$algorithm, TE_Scales:$scales, TE_History:$history,
                       DenseF32ArrayAttr:$limits, UnitAttr:$finite_only);
  let results = (outs TE_Scales:$new_scales, TE_History:$new_history);
  let assemblyFormat = "$algorithm operands" # types;
}

#endif // TE_SCALING_OPS_TD
