#ifndef TE_SCALING_OPS_TD
#define TE_SCALING_OPS_TD

include "dialects/te/OpBase.td"

def TE_QuantizeOp : TE_Op<"quantize"> {
  let summary = "Multiplies by a scale and narrows, saturating";
  let description = [{
    Gives a rowwise copy, a columnwise copy or both. Each carries `1 / scale` with it.

    - (C1) There are one or two copies, of different directions.
    - (C2) They have the shape of `input`.
    - (C3) They have one format.
  }];
  let arguments = (ins TE_FloatTensor:$input, TE_Scalar:$scale);
  let results = (outs Variadic<TE_QuantizedType>:$copies);
  let hasCanonicalizeMethod = 1;
}

def TE_DequantizeOp : TE_Op<"dequantize"> {
  let summary = "Decodes a quantized tensor";
  let description = [{
    - (C1) `result` has the shape of `input`.
  }];
  let arguments = (ins TE_QuantizedType:$input);
  let results = (outs TE_FloatTensor:$result);
}

def TE_AmaxOp : TE_Op<"amax"> {
  let summary = "The largest magnitude in a tensor, skipping NaNs";
  let description = [{
    It is zero for an empty tensor. Infinities count.
  }];
  let arguments = (ins TE_FloatTensor:$input);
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
