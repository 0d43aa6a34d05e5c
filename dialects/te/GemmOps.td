#ifndef TE_GEMM_OPS_TD
#define TE_GEMM_OPS_TD

include "dialects/te/OpBase.td"

def TE_DenseOp : TE_Op<"dense", [TE_OpaqueDimensions, TE_NoGradient]> {
  let summary = "A linear layer";
  let description = [{
    Sums over the paired contracting dimensions. The result has the other dimensions of `input`,
    then those of `kernel`; `bias` has the latter. `layer` names it in reports and scaling state,
    and `recipe` overrides the program's. With `quantized_output`, a cast for a following layer
    may take the product before it is rounded.

    - (C1) The two lists are equally long, and name distinct dimensions of their operands.
    - (C2) The sizes of `kernel` are fixed, and paired dimensions are equal.
    - (C3) `result` has the shape given above.
    - (C4) So has `bias`.
    - (C5) Operands and result have one element type.
    - (C6) `layer` is not empty.

    ```mlir
    %y = te.dense %x, %weight, %bias contract [1] x [1] {layer = "fc"}
        : (tensor<8x64xbf16>, tensor<32x64xbf16>, tensor<32xbf16>) -> tensor<8x32xbf16>
    ```
  }];
  let arguments = (ins TE_FloatTensor:$input, TE_FloatTensor:$kernel,
                       Optional<TE_FloatTensor>:$bias,
                       DenseI64ArrayAttr:$input_contracting, DenseI64ArrayAttr:$kernel_contracting,
                       OptionalAttr<StrAttr>:$layer, OptionalAttr<TE_RecipeAttr>:$recipe,
                       UnitAttr:$quantized_output);
  let results = (outs TE_FloatTensor:$result);
  let assemblyFormat = "operands `contract` $input_contracting `x` $kernel_contracting" # types;
}

def TE_GemmOp : TE_Op<"gemm", [AttrSizedOperandSegments, TE_GemmOpInterface, TE_OpaqueDimensions]> {
  let summary = "One of the three matrix products of a dense layer";
  let description = [{
    A `rowwise` operand is summed along its rows, a `columnwise` one down its columns. The result
    has what is left of `lhs` as its rows and what is left of `rhs` as its columns. `alpha` multiplies
    the product before `bias` is added.

    - (C1) Both operands are summed over equally many elements.
    - (C2) `result` has the rows and columns given above.
    - (C3) `bias` is a vector with one element for each column of `result`.
    - (C4) `lhs` and `rhs` have one element type, and `result` has that type or is FP32.

    ```mlir
    %weight_grad = te.gemm wgrad %grad columnwise, %x columnwise {layer = "fc"}
        : (tensor<8x32xbf16>, tensor<8x64xbf16>) -> tensor<32x64xbf16>
    ```
  }];
  let arguments = (ins TE_GemmRoleAttr:$role, TE_FloatTensor:$lhs, TE_DirectionAttr:$lhs_direction,
                       TE_FloatTensor:$rhs, TE_DirectionAttr:$rhs_direction,
                       Optional<TE_FloatTensor>:$bias, Optional<TE_Scalar>:$alpha, StrAttr:$layer,
                       OptionalAttr<TE_RecipeAttr>:$recipe, UnitAttr:$quantized_output);
  let results = (outs TE_FloatTensor:$result);
  let assemblyFormat = "$role $lhs $lhs_direction `,` $rhs $rhs_direction (`,` $bias^)? "
                       "(`alpha` $alpha^)?" # types;
  let builders = [
    OpBuilder<(ins "Type":$result, "GemmRole":$role, "Value":$lhs, "Direction":$lhsDirection,
                   "Value":$rhs, "Direction":$rhsDirection, "Value":$bias, "StringRef":$layer,
                   "RecipeAttr":$recipe, CArg<"bool", "false">:$quantizedOutput), [{
      build($_builder, $_state, result, role, lhs, lhsDirection, rhs, rhsDirection, bias,
            /*alpha=*/Value(), layer, recipe, quantizedOutput);
    }]>
  ];
}

def TE_ScaledGemmOp : TE_Op<"scaled_gemm", [
    AttrSizedOperandSegments, TE_GemmOpInterface, TE_OpaqueDimensions, TE_NoGradient]> {
  let summary = "A matrix product of quantized operands";
  let description = [{
    As `te.gemm`, with each operand's direction taken from its type. The result may have its
    columns padded to a multiple of 16; the values there are unspecified.

    4-bit operands are decoded by their block scales alone, and the product is multiplied by
    `alpha`, which defaults to their `te.global_scale`.

    - (C1) Both operands are summed over equally many elements.
    - (C2) `result` has the rows and columns of the product.
    - (C3) `bias` is a vector with one element for each column of `result`.
    - (C4) At most one operand is E5M2.
    - (C5) Both operands have one scale, or both have block scales of one format. Neither is grouped.
    - (C6) `alpha` needs 4-bit operands.

    ```mlir
    %y = te.scaled_gemm fprop %x, %weight {layer = "fc", fast_accumulation}
        : (!te.quantized<tensor<8x64xf8E4M3FN>, rowwise>,
           !te.quantized<tensor<32x64xf8E4M3FN>, rowwise>)
        -> tensor<8x32xbf16>
    ```
  }];
  let arguments = (ins TE_GemmRoleAttr:$role, TE_QuantizedType:$lhs, TE_QuantizedType:$rhs,
                       Optional<TE_FloatTensor>:$bias, Optional<TE_Scalar>:$alpha, StrAttr:$layer,
                       UnitAttr:$fast_accumulation);
  let results = (outs TE_FloatTensor:$result);
  let assemblyFormat = "$role $lhs `,` $rhs (`,` $bias^)? (`alpha` $alpha^)?" # types;
  let builders = [
    OpBuilder<(ins "Type":$result, "GemmRole":$role, "Value":$lhs, "Value":$rhs, "Value":$bias,
                   "StringRef":$layer, CArg<"bool", "false">:$fastAccumulation), [{
      build($_builder, $_state, result, role, lhs, rhs, bias, /*alpha=*/Value(), layer,
            fastAccumulation);
    }]>
  ];
  let extraClassDeclaration = TE_DirectionsOfTypes;
}

#endif // TE_GEMM_OPS_TD
