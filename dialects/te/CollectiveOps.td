#ifndef TE_COLLECTIVE_OPS_TD
#define TE_COLLECTIVE_OPS_TD

include "dialects/te/OpBase.td"

def TE_Transferable : AnyTypeOf<[RankedTensorOf<[BF16, F16, F32, I32, I64]>, TE_QuantizedType]>;

// An op whose meaning depends on the rank within a group.
class TE_RankOp<string mnemonic, list<Trait> traits = []>
    : TE_Op<mnemonic, !listconcat([TE_OpaqueDimensions], traits)> {
  string over = " `over` $ranks" # types;
}

// An op in which every rank of the group takes part.
class TE_CollectiveOp<string mnemonic, list<Trait> traits = []> : TE_RankOp<mnemonic, traits> {
  dag group = (ins TE_RankGroupAttr:$ranks, UnitAttr:$start);
  string begin = "(`start` $start^)? ";
  let assemblyFormat = begin # "$input" # over;
}

def TE_AllGatherOp : TE_CollectiveOp<"all_gather", [TE_BitExact]> {
  let summary = "Joins the tensors of all ranks along the first dimension";
  let description = [{
    Chunk `i` of `result` is the `input` of rank `i`. The ranks must agree on a quantized tensor's
    one scale, or on its amax. The gradient is a `te.reduce_scatter`.

    - (C1) `input` is a chunk of `result`.

    ```mlir
    %whole = te.all_gather %part over <"tp", 4> : (tensor<8x64xbf16>) -> tensor<32x64xbf16>
    ```
  }];
  let arguments = !con((ins TE_Transferable:$input), group);
  let results = (outs TE_Transferable:$result);
}

def TE_ReduceScatterOp : TE_CollectiveOp<"reduce_scatter"> {
  let summary = "Sums over the ranks, and leaves each its chunk";
  let description = [{
    The interpreter sums in FP32. NCCL may round after each addition. The gradient is a
    `te.all_gather`.

    - (C1) `result` is a chunk of `input`.

    ```mlir
    %part = te.reduce_scatter %terms over <"tp", 4> : (tensor<32x64xbf16>) -> tensor<8x64xbf16>
    ```
  }];
  let arguments = !con((ins TE_FloatTensor:$input), group);
  let results = (outs TE_FloatTensor:$result);
}

def TE_AllReduceOp : TE_CollectiveOp<"all_reduce", [TE_BitExactIf]> {
  let summary = "The sum or the maximum over the ranks, for each of them";
  let description = [{
    The interpreter sums in FP32. NCCL may round after each addition. All ranks are taken to hold
    the same gradient of a sum, which each passes on as it is. A maximum has a gradient only if its
    input is a `te.reduce max`.

    - (C1) `result` has the type of `input`.

    ```mlir
    %largest = te.all_reduce max %amax over <"tp", 4> : (tensor<f32>) -> tensor<f32>
    ```
  }];
  let arguments = !con((ins TE_ReductionAttr:$kind, TE_FloatTensor:$input), group);
  let results = (outs TE_FloatTensor:$result);
  let assemblyFormat = begin # "$kind $input" # over;
}

def TE_AllToAllOp : TE_CollectiveOp<"all_to_all", [TE_BitExact]> {
  let summary = "Sends each rank a chunk";
  let description = [{
    Chunk `i` of the `result` of rank `j` is chunk `j` of the `input` of rank `i`. The ranks must
    agree on a quantized tensor's one scale, or on its amax. It is its own gradient.

    - (C1) `result` has the type of `input`.
    - (C2) `input` can be cut into chunks.

    ```mlir
    %received = te.all_to_all %sent over <"ep", 4> : (tensor<8x64xbf16>) -> tensor<8x64xbf16>
    ```
  }];
  let arguments = !con((ins TE_Transferable:$input), group);
  let results = (outs TE_Transferable:$result);
}

def TE_AllToAllVOp : TE_CollectiveOp<"all_to_all_v"> {
  let summary = "Sends each rank only the rows of its chunk that are in use";
  let description = [{
    As `te.all_to_all`, but only the first rows of each chunk travel. `sent` has equally many counts for
    each rank, and their sum is the number of rows that go to it. `received` says the same of the rows
    that arrive, and must be the `te.all_to_all` of `sent`. A negative count is taken as zero, and no
    more rows travel than a chunk has. The other rows of `result` are undefined; the interpreter gives
    zeros. The gradient is this op with the counts swapped.

    On a GPU the host waits for the counts. It cannot do so while a CUDA graph is captured, so a
    graph sends whole chunks.

    - (C1) `result` has the type of `input`.
    - (C2) `input` has rows, and can be cut into chunks. If it is quantized, it is rowwise.
    - (C3) `sent` is a vector whose length the ranks divide, and `received` has its type.

    ```mlir
    %arrived = te.all_to_all_v %buffer counts %sent, %received over <"ep", 4>
        : (tensor<4x32x64xbf16>, tensor<8xi32>, tensor<8xi32>) -> tensor<4x32x64xbf16>
    ```
  }];
  let arguments = !con((ins TE_Transferable:$input, TE_IndexTensor:$sent, TE_IndexTensor:$received),
                       group);
  let results = (outs TE_Transferable:$result);
  let assemblyFormat = begin # "$input `counts` $sent `,` $received" # over;
}

def TE_RingExchangeOp : TE_CollectiveOp<"ring_exchange", [TE_BitExact]> {
  let summary = "Takes tensors from ranks further along the ring";
  let description = [{
    Result `i` is input `i` of rank `(rank + shifts[i]) mod size`, with its scales if it is
    quantized. The gradient has the opposite shifts.

    - (C1) There is at least one input, and a shift and a result for each.
    - (C2) Each result has the type of its input.

    ```mlir
    %from_next = te.ring_exchange %x shifts [1] over <"tp", 4>
        : (tensor<8x64xbf16>) -> tensor<8x64xbf16>
    ```
  }];
  let arguments = !con((ins Variadic<TE_Transferable>:$inputs, DenseI64ArrayAttr:$shifts), group);
  let results = (outs Variadic<TE_Transferable>:$outputs);
  let assemblyFormat = begin # "$inputs `shifts` $shifts" # over;
}

def TE_WaitOp : TE_Op<"wait", [TE_BitExact, TE_OpaqueDimensions]> {
  let summary = "The result of a collective that was started";
  let description = [{
    The transfer may go on while the ops between the two run.

    - (C1) `input` is a result of a collective with `start`.
    - (C2) `result` has the type of `input`.

    ```mlir
    %started = te.all_reduce start sum %x over <"tp", 4> : (tensor<8x64xbf16>) -> tensor<8x64xbf16>
    %sum = te.wait %started : (tensor<8x64xbf16>) -> tensor<8x64xbf16>
    ```
  }];
  let arguments = (ins TE_Transferable:$input);
  let results = (outs TE_Transferable:$result);
}

def TE_FanOutOp : TE_RankOp<"fan_out"> {
  let summary = "Hands a tensor that all ranks share to each rank's own part of the work";
  let description = [{
    `result` is `input`. The gradient is the sum of the ranks' gradients, a `te.all_reduce`.

    - (C1) `result` has the type of `input`.

    ```mlir
    %own = te.fan_out %shared over <"tp", 4> : (tensor<8x64xbf16>) -> tensor<8x64xbf16>
    ```
  }];
  let arguments = (ins TE_FloatTensor:$input, TE_RankGroupAttr:$ranks);
  let results = (outs TE_FloatTensor:$result);
  let assemblyFormat = "$input" # over;
}

def TE_ChunkOp : TE_RankOp<"chunk", [TE_BitExact]> {
  let summary = "The chunk that belongs to this rank, or to one further along the ring";
  let description = [{
    `result` is chunk `(rank + shift) mod size` of `input`. Without a shift it has a gradient: the
    ranks are taken to share `input`, and gather its gradient.

    - (C1) `result` is a chunk of `input`.
    - (C2) A quantized `input` is rowwise.

    ```mlir
    %part = te.chunk %whole over <"tp", 4> : (tensor<32x64xbf16>) -> tensor<8x64xbf16>
    ```
  }];
  let arguments = (ins TE_Transferable:$input, TE_RankGroupAttr:$ranks,
                       DefaultValuedAttr<I64Attr, "0">:$shift);
  let results = (outs TE_Transferable:$result);
  let assemblyFormat = "$input (`shift` $shift^)?" # over;
}

def TE_AssembleOp : TE_RankOp<"assemble", [TE_BitExact, TE_NoGradient]> {
  let summary = "Joins chunks that are listed from this rank's on";
  let description = [{
    Chunk `(rank + i) mod size` of `result` is input `i`. Quantized inputs must agree on their one
    scale, or on their amax.

    - (C1) There is an input for each rank.
    - (C2) Each is a chunk of `result`.

    ```mlir
    %whole = te.assemble %own, %next over <"tp", 2>
        : (tensor<8x64xbf16>, tensor<8x64xbf16>) -> tensor<16x64xbf16>
    ```
  }];
  let arguments = (ins Variadic<TE_Transferable>:$inputs, TE_RankGroupAttr:$ranks);
  let results = (outs TE_Transferable:$result);
  let assemblyFormat = "$inputs" # over;
}

def TE_SplitSeedOp : TE_Op<"split_seed", [TE_BitExact, TE_OpaqueDimensions, TE_NoGradient]> {
  let summary = "Derives several seeds from one";
  let description = [{
    Elements `2i` and `2i + 1` of `result` are `seed[0] * 0xD1B54A32D192ED03 + i + 1` and
    `seed[1]`. With `te.chunk`, each rank gets random bits of its own.

    - (C1) `seed` has two elements.
    - (C2) `result` has a fixed, even number of elements.

    ```mlir
    %seeds = te.split_seed %seed : (tensor<2xi64>) -> tensor<8xi64>
    %own = te.chunk %seeds over <"tp", 4> : (tensor<8xi64>) -> tensor<2xi64>
    ```
  }];
  let arguments = (ins TE_Seed:$seed);
  let results = (outs TE_Seed:$result);
  let extraClassDeclaration = [{
    static constexpr uint64_t kMultiplier = 0xD1B54A32D192ED03;
  }];
}

def TE_PlanSendingOp : TE_Op<"plan_sending", [TE_OpaqueDimensions, TE_NoGradient]> {
  let summary = "Places rows that are sorted by expert in a buffer with equal room for each rank";
  let description = [{
    `group_sizes` counts the rows of each expert. The experts are spread in equal runs over the `N`
    ranks of `sources`, which is `[N, capacity]`. A rank's rows fill its room in order, and those
    that do not fit are dropped. Negative sizes count as zero, and rows past those of `places` as
    absent.

    `sources` gives the row for each place and `places` the place of each row, or -1. `kept` counts
    the rows of each expert that have a place, and `dropped` all that have none.

    - (C1) All sizes are fixed, and `sources` and `places` have fewer than 2^31 elements.
    - (C2) `sources` is a matrix, and `group_sizes` a vector whose length its rows divide.
    - (C3) `kept` has the shape of `group_sizes`, and `dropped` is `[1]`.

    ```mlir
    // 32 rows go to 8 experts on 2 ranks, with room for 24 rows on each rank.
    %sources, %places, %kept, %dropped = te.plan_sending %group_sizes
        : (tensor<8xi32>) -> (tensor<2x24xi32>, tensor<32xi32>, tensor<8xi32>, tensor<1xi64>)
    ```
  }];
  let arguments = (ins TE_IndexTensor:$group_sizes);
  let results = (outs TE_IndexTensor:$sources, TE_IndexTensor:$places, TE_IndexTensor:$kept,
                      TE_Counts:$dropped);
}

def TE_PlanReceivingOp : TE_Op<"plan_receiving", [TE_OpaqueDimensions, TE_NoGradient]> {
  let summary = "Sorts by expert the rows that arrived from all ranks";
  let description = [{
    The buffer is `[N, capacity]`, as `te.plan_sending` fills it, and `counts` has for each of the `N`
    ranks in turn the rows that it sent to each expert here. Negative counts are taken as zero, and
    rows past the capacity as absent. The sort is stable.

    `sources` gives the place in the buffer of each sorted row and `places` the sorted row of each
    place, or -1. `group_sizes` counts the rows of each expert.

    - (C1) All sizes are fixed, and `sources` has fewer than 2^31 elements.
    - (C2) `sources` is a matrix, and `places` has its shape.
    - (C3) `group_sizes` is a vector, and `counts` a vector that is `N` times as long.

    ```mlir
    // Each of 2 ranks has sent up to 24 rows to the 4 experts of this one.
    %sources, %places, %group_sizes = te.plan_receiving %counts
        : (tensor<8xi32>) -> (tensor<2x24xi32>, tensor<2x24xi32>, tensor<4xi32>)
    ```
  }];
  let arguments = (ins TE_IndexTensor:$counts);
  let results = (outs TE_IndexTensor:$sources, TE_IndexTensor:$places,
                      TE_IndexTensor:$group_sizes);
}

def TE_SelectRowsOp : TE_Op<"select_rows", [TE_OpaqueDimensions]> {
  let summary = "Moves rows, each to at most one place";
  let description = [{
    Row `i` of `result` is row `sources[i]` of `input`, or zero if there is no such row. `places` is
    the inverse of `sources`. Only the gradient reads it, which is this op with the two swapped.

    - (C1) `result` has the shape of `sources`, followed by the columns of `input`, and the element
      type of `input`.
    - (C2) `places` has the shape of `input` without its last dimension.

    ```mlir
    %buffer = te.select_rows %x, %sources, %places
        : (tensor<32x64xbf16>, tensor<2x24xi32>, tensor<32xi32>) -> tensor<2x24x64xbf16>
    ```
  }];
  let arguments = (ins TE_FloatTensor:$input, TE_IndexTensor:$sources, TE_IndexTensor:$places);
  let results = (outs TE_FloatTensor:$result);
}

#endif // TE_COLLECTIVE_OPS_TD
