#ifndef TE_LOSS_OPS_TD
#define TE_LOSS_OPS_TD

include "dialects/te/OpBase.td"

def TE_LinearCrossEntropyOp : TE_Op<"linear_cross_entropy", [
    TE_Composite<["getCompositeLabel"]>, TE_OpaqueDimensions]> {
  let summary = "An output layer and its cross-entropy, whose logits never exist whole";
  let description = [{
    The logits of a row of `input` are its products with the rows of `weight`, rounded to the type
    of `input`. A `softcap` other than 0 makes `softcap * tanh(x / softcap)` of each logit `x`. With
    `L` for the logarithm of the sum of their exponentials, the loss of the row is

    `L - (1 - label_smoothing) * logits[label] - label_smoothing * mean(logits) + z_loss * L^2`.

    A row whose label is `ignore_index` does not count. The result is the mean over the other rows,
    or 0 if there are none. With `sum` it is their sum. Any other label that names no row of
    `weight` makes the result and the gradient of `weight` NaN. `layer` and `recipe` are as for
    `te.dense`.

    The rows are taken in chunks of at most `chunk_rows`. The forward pass makes both gradients from
    each chunk of logits before it computes the next, and the backward pass only scales them. If
    there are several chunks, the work is that of the rows at their bounds, whatever the live sizes.

    With `ranks`, each rank of that group holds an equal run of the rows of `weight`, and all have the
    same `input` and `labels`. They exchange three numbers for each row, and all get the whole loss.
    Each gets only its term of the gradient of `input`, so pass that through `te.fan_out`. The
    interpreter runs such an op only once it is decomposed.

    - (C1) `input` has at least two dimensions, and `labels` has all of them but the last.
    - (C2) `weight` is a matrix of fixed sizes, with the columns of `input` and at most 2^24 rows
      on all ranks together.
    - (C3) `input` and `weight` have one element type.
    - (C4) `label_smoothing` is from 0 to 1. `softcap` and `z_loss` are 0, or positive and normal.
    - (C5) `ignore_index` has 32 bits.
    - (C6) `chunk_rows` is positive, and makes at most 256 chunks.
    - (C7) `layer` is not empty.
    - (C8) With `ranks`, all sizes are fixed.

    ```mlir
    %loss = te.linear_cross_entropy %x, %weight, %labels {layer = "head", z_loss = 1.0e-04 : f32}
        : (tensor<8x64xbf16>, tensor<1000x64xbf16>, tensor<8xi32>) -> tensor<f32>
    ```
  }];
  let arguments = (ins TE_FloatTensor:$input, TE_FloatTensor:$weight, TE_IndexTensor:$labels,
                       StrAttr:$layer, OptionalAttr<TE_RecipeAttr>:$recipe,
                       OptionalAttr<TE_RankGroupAttr>:$ranks,
                       DefaultValuedAttr<F32Attr, "0.0f">:$label_smoothing,
                       DefaultValuedAttr<F32Attr, "0.0f">:$softcap,
                       DefaultValuedAttr<F32Attr, "0.0f">:$z_loss,
                       DefaultValuedAttr<I64Attr, "-100">:$ignore_index,
                       DefaultValuedAttr<I64Attr, "4096">:$chunk_rows, UnitAttr:$sum);
  let results = (outs TE_Scalar:$result);
  let extraClassDeclaration = [{
    /// The rows of `weight` on all ranks together.
    int64_t getVocabulary() {
      return getMaxRows(getWeight().getType()) * (getRanksAttr() ? getRanksAttr().getSize() : 1);
    }
  }];
}

#endif // TE_LOSS_OPS_TD
