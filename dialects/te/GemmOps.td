#ifndef TE_GEMM_OPS_TD
#define TE_GEMM_OPS_TD

include "dialects/te/OpBase.td"

def TE_DenseOp : TE_Op<"dense"> {
  let summary = "A linear layer";
  let description = [{
    Sums over the paired contracting dimensions. The result has the other dimensions of `input`,
    then those of `kernel`; `bias` has the latter. `layer` names it in reports and scaling state,
    and `recipe` overrides the program's. With `quantized_output`, a cast for a following layer
    may take the product before it is rounded.
  }];
  let arguments = (ins TE_FloatTensor:$input, TE_FloatTensor:$kernel,
                       Optional<TE_FloatTensor>:$bias,
                       DenseI64ArrayAttr:$input_contracting, DenseI64ArrayAttr:$kernel_contracting,
                       OptionalAttr<StrAttr>:$layer, OptionalAttr<TE_RecipeAttr>:$recipe,
                       UnitAttr:$quantized_output);
  let results = (outs TE_FloatTensor:$result);
  let assemblyFormat = "operands `contract` $input_contracting `x` $kernel_contracting" # types;
}

def TE_GemmOp : TE_Op<"gemm"> {
  let summary = "One of the three matrix products of a dense layer";
  let description = [{
    A `rowwise` operand is summed along its rows, a `columnwise` one down its columns. The result
    has what is left of `lhs` as its rows and what is left of `rhs` as its columns.
  }];
  let arguments = (ins TE_GemmRoleAttr:$role, TE_FloatTensor:$lhs, TE_DirectionAttr:$lhs_direction,
                       TE_FloatTensor:$rhs, TE_DirectionAttr:$rhs_direction,
                       Optional<TE_FloatTensor>:$bias, StrAttr:$layer,
                       OptionalAttr<TE_RecipeAttr>:$recipe, UnitAttr:$quantized_output);
  let results = (outs TE_FloatTensor:$result);
  let assemblyFormat = "$role $lhs $lhs_direction `,` $rhs $rhs_direction (`,` $bias^)?" # types;
}

def TE_ScaledGemmOp : TE_Op<"scaled_gemm"> {
  let summary = "A matrix product of quantized operands";
  let description = [{
    As `te.gemm`, with each operand's direction taken from its type. The result may have its
    columns padded to a multiple of 16; the values there are unspecified.
  }];
  let arguments = (ins TE_GemmRoleAttr:$role, TE_QuantizedType:$lhs, TE_QuantizedType:$rhs,
                       Optional<TE_FloatTensor>:$bias, StrAttr:$layer,
                       UnitAttr:$fast_accumulation);
  let results = (outs TE_FloatTensor:$result);
  let assemblyFormat = "$role operands" # types;
}

#endif // TE_GEMM_OPS_TD
