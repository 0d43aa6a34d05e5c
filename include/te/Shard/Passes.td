#ifndef TE_SHARD_PASSES_TD
#define TE_SHARD_PASSES_TD

include "mlir/Pass/PassBase.td"

def ShardPass : Pass<"te-shard", "::mlir::ModuleOp"> {
  let summary = "Turns a program into the one that each of several ranks runs";
  let description = [{
    Expects a `@forward` and any declared entry points, without `te.dense`. Fixes each run-time size at its bound, gives
    arguments and results the types of one rank's part and a `te.sharding`, and adds collectives over
    the groups `tp`, `cp` and `ep`. Each op has one rule that says how its results are split, given its
    operands; parameters are split as their users ask.

    Over `tp`, a GEMM is column-parallel if the ops that follow it can work on a share of its
    columns, and row-parallel if it gets such a share. Any other stays whole, with a remark. `cp`
    splits the inputs' sequence, and so does `tp` with `sequence-parallel`; `ep` splits their batch.
    These are the dimensions named `seq` and `batch`, or else dimensions 1 and 0. A matrix has only
    its rows for either.

    `tp` also splits the vocabulary of an embedding and of `te.linear_cross_entropy`. In a declared
    entry point, a parameter of `@forward` and its gradient are split as they are there.

    ```mlir
    %h = te.gemm fprop %x rowwise, %up rowwise
    %y = te.gemm fprop %h rowwise, %down rowwise
    // becomes, with tp=2 sequence-parallel
    %all = te.all_gather %x over <"tp", 2>
    %h = te.gemm fprop %all rowwise, %up rowwise
    %part = te.gemm fprop %h rowwise, %down rowwise
    %y = te.reduce_scatter %part over <"tp", 2>
    ```
  }];
  let dependentDialects = ["::mlir::te::TEDialect"];
  let options = [
    Option<"tp", "tp", "int64_t", "1", "Ranks that share the columns of GEMMs, and the heads">,
    Option<"sequenceParallel", "sequence-parallel", "bool", "false",
           "Between those GEMMs, the same ranks share the sequence">,
    Option<"cp", "cp", "int64_t", "1", "Ranks that share the sequence">,
    Option<"cpCommType", "cp-comm-type", "std::string", "\"a2a\"",
           "How those ranks attend: a2a trades for heads, p2p and all_gather send keys and values">,
    Option<"ep", "ep", "int64_t", "1", "Ranks that share the experts, and elsewhere the batch">,
    Option<"expertCapacity", "expert-capacity", "double", "INFINITY",
           "Drop the rows that a rank sends to a rank past this multiple of an even share">
  ];
}

def OverlapCollectivesPass : Pass<"te-overlap-collectives", "::mlir::ModuleOp"> {
  let summary = "Lets transfers run beside GEMMs";
  let description = [{
    Expects the recipe to be applied. Weight gradients are held back until a collective would leave
    the GPU idle, and the gathers that they need start beside an earlier product. Where a rough
    model of times says that this leaves too much exposed, an all-gather and the GEMM that reads it,
    or a GEMM and its reduce-scatter, become a ring: a GEMM for each rank's chunk, and an exchange
    for each but the rank's own. A collective beside which nothing runs stays plain, and a remark
    says why. An entry point that starts a collective itself is left alone.

    Only the order of a reduce-scatter's FP32 sum changes.

    ```mlir
    %all = te.all_gather %x over <"tp", 2>
    %y = te.scaled_gemm fprop %all, %w
    // becomes
    %pending = te.ring_exchange start %x shifts [1] over <"tp", 2>
    %y0 = te.scaled_gemm fprop %x, %w
    %next = te.wait %pending
    %y1 = te.scaled_gemm fprop %next, %w
    %y = te.assemble %y0, %y1 over <"tp", 2>
    ```
  }];
  let dependentDialects = ["::mlir::te::TEDialect"];
  let options = [
    Option<"always", "always", "bool", "false", "Overlap wherever possible, whatever the model says">,
    Option<"linkBandwidth", "link-bandwidth", "double", "speeds::kLinkBandwidth",
           "GB/s that a rank can send">,
    Option<"linkLatency", "link-latency", "double", "speeds::kLinkLatency",
           "Microseconds for each hop">,
    Option<"ncclSms", "nccl-sms", "int64_t", "speeds::kNcclSms",
           "Multiprocessors that a transfer takes">
  ];
}

def CutAtCollectivesPass : Pass<"te-cut-at-collectives", "::mlir::ModuleOp"> {
  let summary = "Sets the ops that span ranks apart, for a caller that runs them itself";
  let description = [{
    Run it after the training pipeline, on a program whose collectives do not overlap. Each entry point
    becomes a run of nested modules, as under `te-cut-at-amaxes`. The first and every second one after it
    is a program for one rank, and may be empty. Those between them hold only the ops that name a group of
    ranks, and none of these reads the result of another in its module.
  }];
  let dependentDialects = ["::mlir::te::TEDialect"];
}

#endif // TE_SHARD_PASSES_TD
