#ifndef TE_RING_ATTENTION_OPS_TD
#define TE_RING_ATTENTION_OPS_TD

include "dialects/te/OpBase.td"

def TE_RingAttentionOp : TE_Op<"ring_attention", [
    AttrSizedOperandSegments, TE_Composite<["getCompositeLabel"]>, TE_OpaqueDimensions]> {
  let summary = "Attention over sequences whose tokens lie on several ranks";
  let description = [{
    It gives this rank's rows of a `te.attention` over the tokens of all `N` ranks. The rows of each
    sequence are cut into `2N` equal *runs*, and rank `r` holds run `r` and then run `2N - 1 - r`. A
    causal mask thus leaves all ranks equally much work. With `cuts_batch`, the rows of the whole
    batch are cut in that way instead, wherever its packed sequences end.

    `lengths` and `offsets` count the tokens of all ranks, and all ranks give the same. So they do
    for `seed`, from which each draws dropout masks of its own. Unless the op `cuts_batch`, it is an
    error at run time if an offset is no multiple of `2N`.

    Keys and values travel round the ring while each rank attends to those that it has, and the
    partial results are merged in FP32. The backward pass sends them round again, so a rank saves only
    its own. With `gathers`, each pass gathers all keys and values at once.

    `te-autodiff` and `te-apply-recipe` decompose the op. The interpreter runs only what they leave.

    - (C1) to (C7) are those of `te.attention`, and all sizes are fixed.
    - (C8) A rank holds an even number of each sequence's rows, and all ranks together fewer than 2^30.
    - (C9) Under a causal mask, queries and keys have one shape of rows, and the same lengths and
      offsets.
    - (C10) A window needs a causal mask and `gathers`.
    - (C11) `cuts_batch` needs offsets and a batch of one.

    ```mlir
    %y, %log_sum_exp = te.ring_attention %q, %k, %v <heads = 4, kv_heads = 2, causal = true>
        over <"cp", 4> : (tensor<2x8x128xbf16>, tensor<2x8x64xbf16>, tensor<2x8x64xbf16>)
        -> (tensor<2x8x128xbf16>, tensor<2x4x8xf32>)
    ```
  }];
  let arguments = (ins TE_FloatTensor:$query, TE_FloatTensor:$key, TE_FloatTensor:$value,
                       Optional<TE_IndexTensor>:$query_lengths, Optional<TE_IndexTensor>:$key_lengths,
                       Optional<TE_Seed>:$seed, Optional<TE_IndexTensor>:$query_offsets,
                       Optional<TE_IndexTensor>:$key_offsets, TE_AttentionAttr:$config,
                       TE_RankGroupAttr:$ranks, UnitAttr:$gathers, UnitAttr:$cuts_batch);
  let results = (outs TE_FloatTensor:$output, TE_FloatTensor:$log_sum_exp);
  let assemblyFormat = [{
    $query `,` $key `,` $value (`lengths` $query_lengths^ `,` $key_lengths)? (`seed` $seed^)?
    (`offsets` $query_offsets^ `,` $key_offsets)? $config `over` $ranks
  }] # types;
}

def TE_PlanRingStepOp : TE_Op<"plan_ring_step", [
    AttrSizedOperandSegments, TE_BitExact, TE_OpaqueDimensions, TE_NoGradient]> {
  let summary = "Finds the queries and keys that meet in one step of `te.ring_attention`";
  let description = [{
    There are `size` ranks, and each holds `key_rows` keys for each index of the batch. `lengths`,
    `offsets` and `cuts_batch` are those of `te.ring_attention`. Of each sequence, these tokens meet:

    | | Queries of `rank` | Keys |
    | --- | --- | --- |
    | Not `causal`, or `step` is 0 | All | All of the *owner*, which is rank `(rank + step) mod size` |
    | `causal`, and the owner is lower | All | The owner's first run |
    | `causal`, and the owner is higher | The second run | All of the owner's |
    | `gathers` | All | All, among the rows of the whole |
    | `gathers` and `causal` | The first run in step 0, and else the second | Those up to the last of these queries, among the rows of the whole |

    The results are the offsets and lengths of a `te.attention` that has two packed sequences for each
    of these: an empty one for the rows that are passed over, and one for those that meet. `sees` is 1
    for each query that meets a key, and 0 for the other rows.

    An offset that `te.ring_attention` does not allow stops the interpreter. A kernel gives -1 for the
    offsets of that sequence, which a `te.check_indices` then finds.

    - (C1) All sizes are fixed, and `rank` is a scalar.
    - (C2) `size` is from 1 to 4096, and `step` is from 0 and below it, or below 2 with `gathers`.
    - (C3) `sees` is `[batch, query rows, 1]`. The query rows and `key_rows` are as C8 of
      `te.ring_attention` says.
    - (C4) Lengths and offsets are as for `te.attention`, and the first four results are vectors with
      two elements for each sequence.

    ```mlir
    %step:5 = te.plan_ring_step %rank {size = 4, step = 1, key_rows = 8, causal} : (tensor<i32>)
        -> (tensor<4xi32>, tensor<4xi32>, tensor<4xi32>, tensor<4xi32>, tensor<2x8x1xf32>)
    ```
  }];
  let arguments = (ins TE_IndexTensor:$rank, Optional<TE_IndexTensor>:$query_lengths,
                       Optional<TE_IndexTensor>:$key_lengths, Optional<TE_IndexTensor>:$query_offsets,
                       Optional<TE_IndexTensor>:$key_offsets, I64Attr:$size, I64Attr:$step,
                       I64Attr:$key_rows, UnitAttr:$causal, UnitAttr:$gathers, UnitAttr:$cuts_batch);
  let results = (outs TE_IndexTensor:$query_ends, TE_IndexTensor:$key_ends,
                      TE_IndexTensor:$query_counts, TE_IndexTensor:$key_counts,
                      RankedTensorOf<[F32]>:$sees);
  let assemblyFormat = [{
    $rank (`lengths` $query_lengths^ `,` $key_lengths)? (`offsets` $query_offsets^ `,` $key_offsets)?
  }] # types;
}

def TE_OrderRunsOp : TE_Op<"order_runs", [TE_BitExact, TE_OpaqueDimensions, TE_NoGradient]> {
  let summary = "Puts the gathered runs of `te.ring_attention` back into their sequences";
  let description = [{
    The results are for a `te.select_rows` of the rows of `N` ranks, one rank after another. Each index
    of the batch is a sequence, unless there are `offsets`. Rows after the last offset have -1. Offsets
    that `te.ring_attention` does not allow stop the interpreter, and have undefined results in a kernel.

    - (C1) All sizes are fixed. `sources` is `[batch, N * rows]`, and `places` is `[N * batch, rows]`,
      where the rows are as C8 of `te.ring_attention` says.
    - (C2) `offsets` is a vector.

    ```mlir
    %sources, %places = te.order_runs %offsets : (tensor<3xi32>) -> (tensor<1x32xi32>, tensor<4x8xi32>)
    ```
  }];
  let arguments = (ins Optional<TE_IndexTensor>:$offsets);
  let results = (outs TE_IndexTensor:$sources, TE_IndexTensor:$places);
  let extraClassDeclaration = [{
    int64_t getSize() { return getColumns(getSources().getType()) / getColumns(getPlaces().getType()); }
  }];
}

#endif // TE_RING_ATTENTION_OPS_TD
