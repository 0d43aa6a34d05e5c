#ifndef TE_EXPERT_OPS_TD
#define TE_EXPERT_OPS_TD

include "dialects/te/OpBase.td"

def TE_GroupedDenseOp : TE_Op<"grouped_dense", [
    AttrSizedOperandSegments, TE_OpaqueDimensions, TE_NoGradient]> {
  let summary = "A linear layer with a kernel for each group of rows";
  let description = [{
    Group `g` has `group_sizes[g]` rows of `input`, perhaps none. They start at row
    `group_offsets[g]`, or else where the group before ends. They are multiplied by `kernel[g]`,
    and `bias[g]` is added. Rows of no group are not read, and are zero in `result`. `layer` and
    `recipe` are as for `te.dense`.

    It is an error at run time if a size is negative, or if a group starts before the one before
    it ends, or ends after the live rows do.

    - (C1) `group_sizes` is a vector of a fixed length `G`, and `group_offsets` has its shape.
    - (C2) `kernel` is `[G, K, N]`, or `[G, N, K]` if `transposed`, for the `K` columns of `input`.
    - (C3) `result` has the shape of `input`, with `N` columns.
    - (C4) `bias` is `[G, N]`.
    - (C5) `input`, `kernel`, `bias` and `result` have one element type.
    - (C6) `layer` is not empty.

    ```mlir
    %y = te.grouped_dense %x, %kernel groups %sizes {layer = "experts"}
        : (tensor<256x64xbf16>, tensor<4x64x32xbf16>, tensor<4xi32>) -> tensor<256x32xbf16>
    ```
  }];
  let arguments = (ins TE_FloatTensor:$input, TE_FloatTensor:$kernel,
                       Optional<TE_FloatTensor>:$bias,
                       TE_IndexTensor:$group_sizes, Optional<TE_IndexTensor>:$group_offsets,
                       UnitAttr:$transposed, OptionalAttr<StrAttr>:$layer,
                       OptionalAttr<TE_RecipeAttr>:$recipe);
  let results = (outs TE_FloatTensor:$result);
  let assemblyFormat = "$input `,` $kernel (`,` $bias^)? `groups` $group_sizes "
                       "(`at` $group_offsets^)?" # types;
}

def TE_GroupTableOp : TE_Op<"group_table", [
    AttrSizedOperandSegments, TE_Tied, TE_BitExact, TE_OpaqueDimensions, TE_NoGradient]> {
  let summary = "Checks the sizes of groups, and lists where each lies";
  let description = [{
    Groups are as for `te.grouped_dense`. If they are in error, the interpreter stops. A kernel
    makes every group empty instead, and sets bit 0 of `errors`; `new_errors` is otherwise `errors`.

    - (C1) `group_sizes` is a vector with an element for each group, and `group_offsets` has its shape.
    - (C2) `errors` and `new_errors` go together, and have one element.

    ```mlir
    %table = te.group_table %sizes : (tensor<4xi32>) -> !te.groups<4 of 256>
    ```
  }];
  let arguments = (ins TE_IndexTensor:$group_sizes, Optional<TE_IndexTensor>:$group_offsets,
                       Optional<TE_ErrorFlags>:$errors);
  let results = (outs TE_GroupsType:$groups, Optional<TE_ErrorFlags>:$new_errors);
  let assemblyFormat = "$group_sizes (`at` $group_offsets^)? (`errors` $errors^)?" # types;
}

def TE_CheckIndicesOp : TE_Op<"check_indices", [
    TE_Tied, TE_BitExact, TE_OpaqueDimensions, TE_NoGradient]> {
  let summary = "Reports indices that are out of range";
  let description = [{
    An index must be at least zero and below `limit`. Without a limit, the indices must name each
    number below their live count once. With `ascending`, they must start from zero or more and
    never fall. Otherwise the interpreter stops, and a kernel sets bit 1 of `errors`.

    - (C1) `errors` and `new_errors` have one element.
    - (C2) `ascending` excludes a limit.

    ```mlir
    %new_errors = te.check_indices %experts below 4 errors %errors
        : (tensor<16x2xi32>, tensor<1xi32>) -> tensor<1xi32>
    ```
  }];
  let arguments = (ins TE_IndexTensor:$indices, TE_ErrorFlags:$errors,
                       OptionalAttr<I64Attr>:$limit, UnitAttr:$ascending);
  let results = (outs TE_ErrorFlags:$new_errors);
  let assemblyFormat = "$indices (`below` $limit^)? (`ascending` $ascending^)? `errors` $errors" # types;
}

def TE_GroupedGemmOp : TE_Op<"grouped_gemm", [
    AttrSizedOperandSegments, TE_GemmOpInterface, TE_OpaqueDimensions]> {
  let summary = "One of the three matrix products of a grouped dense layer";
  let description = [{
    A `te.gemm` for each group of the rows of `lhs`. An `fprop` or `dgrad` multiplies them by
    `rhs[g]`, and gives zeros for rows of no group. A `wgrad` sums over the group's rows of both
    operands into `result[g]`, which is zero for an empty group. `alpha[g]` multiplies a group's
    product before `bias[g]` is added.

    - (C1) A `wgrad` has two columnwise operands and no `bias`. The others have a rowwise `lhs`.
    - (C2) In a `wgrad`, `rhs` has the rows of `lhs`. Otherwise it is `[G, K, N]` if columnwise and
      `[G, N, K]` if rowwise, for the `K` columns of `lhs`.
    - (C3) The `result` of a `wgrad` is `[G, columns of lhs, columns of rhs]`. Otherwise it has the
      shape of `lhs`, with `N` columns.
    - (C4) `bias` is `[G, N]`.
    - (C5) `lhs` and `rhs` have one element type, and `result` has that type or is FP32.

    ```mlir
    %y = te.grouped_gemm fprop %x rowwise, %kernel columnwise groups %table {layer = "experts"}
        : (tensor<256x64xbf16>, tensor<4x64x32xbf16>, !te.groups<4 of 256>) -> tensor<256x32xbf16>
    ```
  }];
  let arguments = (ins TE_GemmRoleAttr:$role, TE_FloatTensor:$lhs, TE_DirectionAttr:$lhs_direction,
                       TE_FloatTensor:$rhs, TE_DirectionAttr:$rhs_direction,
                       Optional<TE_FloatTensor>:$bias, Optional<TE_PerGroup>:$alpha,
                       TE_GroupsType:$groups, StrAttr:$layer, OptionalAttr<TE_RecipeAttr>:$recipe);
  let results = (outs TE_FloatTensor:$result);
  let assemblyFormat = "$role $lhs $lhs_direction `,` $rhs $rhs_direction (`,` $bias^)? "
                       "(`alpha` $alpha^)? `groups` $groups" # types;
}

def TE_ScaledGroupedGemmOp : TE_Op<"scaled_grouped_gemm", [
    TE_GemmOpInterface, TE_OpaqueDimensions, TE_NoGradient]> {
  let summary = "A grouped matrix product of quantized operands";
  let description = [{
    As `te.grouped_gemm`, with each operand's direction taken from its type, and each group's
    product formed as by `te.scaled_gemm`.

    - (C1) to (C4) are those of `te.grouped_gemm`.
    - (C5) The operands are as `te.scaled_gemm` needs them, but grouped. `rhs` is `stacked`, except
      in a `wgrad`. A rowwise MXFP8 `lhs` need not be grouped.

    ```mlir
    %y = te.scaled_grouped_gemm fprop %x, %kernel groups %table {layer = "experts"}
        : (!te.quantized<tensor<256x64xf8E4M3FN>, rowwise, groups 4>,
           !te.quantized<tensor<4x32x64xf8E4M3FN>, rowwise, stacked>, !te.groups<4 of 256>)
        -> tensor<256x32xbf16>
    ```
  }];
  let arguments = (ins TE_GemmRoleAttr:$role, TE_QuantizedType:$lhs, TE_QuantizedType:$rhs,
                       Optional<TE_FloatTensor>:$bias, TE_GroupsType:$groups, StrAttr:$layer,
                       UnitAttr:$fast_accumulation);
  let results = (outs TE_FloatTensor:$result);
  let assemblyFormat = "$role $lhs `,` $rhs (`,` $bias^)? `groups` $groups" # types;
  let extraClassDeclaration = TE_DirectionsOfTypes;
}

def TE_GroupedColumnSumOp : TE_Op<"grouped_column_sum", [
    TE_Mapped<["getDomain", "getResultMapping"]>, TE_NoGradient]> {
  let summary = "Sum over the rows of each group: the gradient of a grouped bias";
  let description = [{
    - (C1) `result` is `[G, columns of input]`.

    ```mlir
    %bias_grad = te.grouped_column_sum %grad groups %table
        : (tensor<256x64xbf16>, !te.groups<4 of 256>) -> tensor<4x64xbf16>
    ```
  }];
  let arguments = (ins TE_FloatTensor:$input, TE_GroupsType:$groups);
  let results = (outs TE_FloatTensor:$result);
  let assemblyFormat = "$input `groups` $groups" # types;
}

def TE_RouteOp : TE_Op<"route", [TE_OpaqueDimensions]> {
  let summary = "Chooses the best experts for each token";
  let description = [{
    `logits` has a row for each token and a column for each expert. `experts` lists the `k` columns
    with the largest logits, largest first. Of equal logits the first wins, and a NaN beats every
    number. `weights` are their scores: the softmax of the whole row, or the sigmoid of each logit.
    `renormalize` divides a token's weights by their sum. The choice has no gradient.

    - (C1) `experts` has the shape of `logits`, with `k` columns: no more than `logits` has.
    - (C2) `weights` has the shape of `experts`.

    ```mlir
    // Each of 16 tokens goes to 2 of 4 experts.
    %weights, %experts = te.route softmax %logits {renormalize}
        : (tensor<16x4xbf16>) -> (tensor<16x2xf32>, tensor<16x2xi32>)
    ```
  }];
  let arguments = (ins TE_ScoreAttr:$score, TE_FloatTensor:$logits, UnitAttr:$renormalize);
  let results = (outs TE_FloatTensor:$weights, TE_IndexTensor:$experts);
  let assemblyFormat = "$score operands" # types;
}

def TE_RouteGradOp : TE_Op<"route_grad", [TE_OpaqueDimensions, TE_NoGradient]> {
  let summary = "Gradient of a router's logits";
  let description = [{
    `grad` is that of the weights. It is an error at run time if an element of `experts` is no
    column of `logits`.

    - (C1) `experts` has the shape of `logits`, with `k` columns: no more than `logits` has.
    - (C2) `grad` has the shape of `experts`.
    - (C3) `result` has the shape of `logits`.

    ```mlir
    %logits_grad = te.route_grad softmax %grad, %logits, %experts {renormalize}
        : (tensor<16x2xf32>, tensor<16x4xbf16>, tensor<16x2xi32>) -> tensor<16x4xbf16>
    ```
  }];
  let arguments = (ins TE_ScoreAttr:$score, TE_FloatTensor:$grad, TE_FloatTensor:$logits,
                       TE_IndexTensor:$experts, UnitAttr:$renormalize);
  let results = (outs TE_FloatTensor:$result);
  let assemblyFormat = "$score operands" # types;
}

def TE_SortByExpertOp : TE_Op<"sort_by_expert", [TE_OpaqueDimensions, TE_NoGradient]> {
  let summary = "Gives each choice of an expert a row, with the rows of an expert together";
  let description = [{
    `rows` says where each element of `experts` lands in a stable sort of them all, and
    `group_sizes` counts the elements that name each expert. It is an error at run time if an
    element of `experts` is no index of `group_sizes`.

    - (C1) `rows` has the shape of `experts`.
    - (C2) `group_sizes` is a vector of a fixed length.
    - (C3) `experts` has fewer than 2^31 elements.

    ```mlir
    %rows, %group_sizes = te.sort_by_expert %experts
        : (tensor<16x2xi32>) -> (tensor<16x2xi32>, tensor<4xi32>)
    ```
  }];
  let arguments = (ins TE_IndexTensor:$experts);
  let results = (outs TE_IndexTensor:$rows, TE_IndexTensor:$group_sizes);
}

def TE_PermuteOp : TE_Op<"permute", [TE_Mapped<>, TE_Rematerializable]> {
  let summary = "Copies each token to its rows";
  let description = [{
    Row `rows[t, j]` of `result` is row `t` of `input`, times `weights[t, j]` if there are weights.
    `result` is `[tokens..., k, columns]` so that its type tells how many rows it has; they lie in
    the order of the experts. It is an error at run time unless `rows` names each of them once.

    - (C1) `rows` has the shape of `input`, with any number `k` of columns.
    - (C2) `result` has the shape of `rows`, followed by the columns of `input`.
    - (C3) `weights` has the shape of `rows`.

    ```mlir
    %permuted = te.permute %x, %rows
        : (tensor<16x64xbf16>, tensor<16x2xi32>) -> tensor<16x2x64xbf16>
    ```
  }];
  let arguments = (ins TE_FloatTensor:$input, TE_IndexTensor:$rows,
                       Optional<TE_FloatTensor>:$weights);
  let results = (outs TE_FloatTensor:$result);
}

def TE_UnpermuteOp : TE_Op<"unpermute", [TE_OpaqueDimensions]> {
  let summary = "Sums the rows of each token";
  let description = [{
    Row `t` of `result` is the sum over `j` of row `rows[t, j]` of `input`, times `weights[t, j]` if
    there are weights. This and `te.permute` are each other's gradient, and ask the same of `rows`.

    - (C1) `rows` has the shape of `result`, with any number `k` of columns.
    - (C2) `input` has the shape of `rows`, followed by the columns of `result`.
    - (C3) `weights` has the shape of `rows`.

    ```mlir
    %y = te.unpermute %permuted, %rows, %weights
        : (tensor<16x2x64xbf16>, tensor<16x2xi32>, tensor<16x2xf32>) -> tensor<16x64xbf16>
    ```
  }];
  let arguments = (ins TE_FloatTensor:$input, TE_IndexTensor:$rows,
                       Optional<TE_FloatTensor>:$weights);
  let results = (outs TE_FloatTensor:$result);
}

def TE_PermutedDotOp : TE_Op<"permuted_dot", [TE_OpaqueDimensions, TE_NoGradient]> {
  let summary = "Dot products of each token with its rows: the gradient of routing weights";
  let description = [{
    `result[t, j]` is the dot product of row `t` of `tokens` and row `rows[t, j]` of `permuted`.
    `rows` is as for `te.permute`.

    - (C1) `rows` has the shape of `tokens`, with any number `k` of columns.
    - (C2) `permuted` has the shape of `rows`, followed by the columns of `tokens`.
    - (C3) `result` has the shape of `rows`.

    ```mlir
    %weights_grad = te.permuted_dot %grad, %permuted, %rows
        : (tensor<16x64xbf16>, tensor<16x2x64xbf16>, tensor<16x2xi32>) -> tensor<16x2xf32>
    ```
  }];
  let arguments = (ins TE_FloatTensor:$tokens, TE_FloatTensor:$permuted, TE_IndexTensor:$rows);
  let results = (outs TE_FloatTensor:$result);
}

#endif // TE_EXPERT_OPS_TD
