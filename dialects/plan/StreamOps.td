// Part of Ops.td: events between streams, and what ranks do together.

defvar Plan_Stream = ConfinedAttr<I64Attr, [IntNonNegative, IntMaxValue<7>]>;

def Plan_SignalOp : Plan_Op<"signal", [HasParent<"EntryOp">]> {
  let summary = "Marks the end of what has been put on a stream";
  let arguments = (ins Plan_Stream:$stream);
  let results = (outs Plan_EventType:$event);
  let assemblyFormat = "`on` $stream attr-dict";
}

def Plan_WaitOp : Plan_Op<"wait", [HasParent<"EntryOp">]> {
  let summary = "Holds back a stream's later commands until an event";
  let arguments = (ins Plan_EventType:$event, Plan_Stream:$stream);
  let assemblyFormat = "$event `on` $stream attr-dict";
}

def Plan_PieceOp : Plan_Op<"piece", [Pure, SameOperandsAndResultType, HasParent<"EntryOp">]> {
  let summary = "A part of a buffer that the rank chooses";
  let description = [{
    The `bytes` that start `(rank + shift) mod size` times `step` bytes into `buffer`. It serves
    wherever a buffer does. Commands on pieces that share no bytes are independent.

    (C1) `buffer` is a `te_plan.buffer` or a piece, and holds this one on every rank.
    (C2) `shift` is less than the size of the group.
  }];
  let arguments = (ins Kernel_BufferType:$buffer, TE_RankGroupAttr:$ranks, Plan_Count:$shift,
                       Plan_Count:$step, Plan_Count:$bytes);
  let results = (outs Kernel_BufferType:$result);
  let assemblyFormat = [{
    $buffer `shift` $shift `over` $ranks `step` $step `bytes` $bytes attr-dict `:` type($result)
  }];
  let hasVerifier = 1;
}

def Plan_CollectiveOp : Plan_Op<"collective", [AttrSizedOperandSegments, HasParent<"EntryOp">]> {
  let summary = "Transfers between ranks, as one call of NCCL";
  let description = [{
    Each source goes to its target in chunks of `bytes`. The target of a gather, the source of a
    scatter and both sides of an all-to-all hold a chunk for each rank; the others hold one. In an
    exchange, target `i` gets source `i` of rank `(rank + shifts[i]) mod size`. `overlapped` asks
    `te-assign-streams` for the communication stream.

    An all-to-all may have two buffers of `counts`, as `te.all_to_all_v` has, each with `counts_per_rank`
    numbers for each rank. Only that many rows of `row_bytes` travel of each chunk, or all of it
    where that is 0.

    (C1) `bytes` has an entry for each source, as has `shifts` in an exchange and nowhere else.
    (C2) Sources and targets are buffers or pieces, each pair of one type.
    (C3) Only an all-to-all has `counts`, and then `row_bytes` has an entry for each source.
  }];
  let arguments = !con(Plan_Described,
                       (ins Plan_Pattern:$pattern, TE_RankGroupAttr:$ranks,
                            Arg<Variadic<Kernel_BufferType>, "", [MemRead]>:$sources,
                            Arg<Variadic<Kernel_BufferType>, "", [MemWrite]>:$targets,
                            DenseI64ArrayAttr:$bytes, OptionalAttr<DenseI64ArrayAttr>:$shifts,
                            UnitAttr:$overlapped,
                            Arg<Variadic<Kernel_BufferType>, "", [MemRead]>:$counts,
                            DefaultValuedOptionalAttr<I64Attr, "0">:$counts_per_rank,
                            OptionalAttr<DenseI64ArrayAttr>:$row_bytes));
  let assemblyFormat = [{
    $label $pattern `over` $ranks `ins` `(` $sources `)` `outs` `(` $targets `)` `bytes` $bytes
    (`shifts` $shifts^)? (`counts` `(` $counts^ `:` type($counts) `)`)? attr-dict `:` type($sources) `->` type($targets)
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// What each rank sends to others, if chunks take the shortest way round a ring. Counted
    /// rows are taken to fill one chunk, and to be spread evenly.
    int64_t getSentBytes();
  }];
}
