#ifndef TE_SHARD_PASSES_TD
#define TE_SHARD_PASSES_TD

include "mlir/Pass/PassBase.td"

def ShardPass : Pass<"te-shard", "::mlir::ModuleOp"> {
  let summary = "Turns a program into the one that each of several ranks runs";
  let description = [{
    Expects only a `@forward`, without `te.dense`. Fixes each run-time size at its bound, gives
    ports the types of one rank's part and a `te.sharding`, and adds collectives over the groups
    `tp`, `cp` and `ep`. Each op has one rule that says how its results are split, given its
    operands; parameters are split as their users ask.

    Over `tp`, a GEMM is column-parallel if the ops that follow it can work on a share of its
    columns, and row-parallel if it gets such a share. Any other stays whole, with a remark. `cp`
    splits the inputs' sequence, and so does `tp` with `sequence-parallel`; `ep` splits their batch.
    These are the dimensions named `seq` and `batch`, or else dimensions 1 and 0. A matrix has only
    its rows for either.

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
    Option<"cp", "cp", "int64_t", "1", "Ranks that share the sequence, and in attention the heads">,
    Option<"ep", "ep", "int64_t", "1", "Ranks that share the experts, and elsewhere the batch">,
    Option<"expertCapacity", "expert-capacity", "double", "2",
           "The rows that a rank may send to each rank, as a multiple of an even share">
  ];
}

#endif // TE_SHARD_PASSES_TD
