#ifndef TE_PLAN_OPS_TD
#define TE_PLAN_OPS_TD

include "dialects/kernel/Base.td"
include "dialects/plan/Base.td"
include "dialects/te/Attributes.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

defvar Plan_Count = ConfinedAttr<I64Attr, [IntNonNegative]>;
defvar Plan_Read = Arg<Kernel_BufferType, "", [MemRead]>;
defvar Plan_MaybeRead = Arg<Optional<Kernel_BufferType>, "", [MemRead]>;
defvar Plan_Written = Arg<Kernel_BufferType, "", [MemWrite]>;

def Plan_EntryOp : Plan_Op<"entry",
    [IsolatedFromAbove, SingleBlock, NoTerminator, NoRegionArguments,
     HasParent<"::mlir::ModuleOp">, DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "The commands of one entry point";
  let description = [{
    A workspace buffer is live from the first command that touches it until the last that may run
    beside one that does, and a saved buffer always.

    (C1) `function` is a `func.func`, and the body holds only ops of this dialect.
    (C2) Buffers that are live at the same command share no bytes.
    (C3) A workspace buffer is written before it is read.
    (C4) Throughout the program, a saved name has one size and one offset, and its bytes no other
    name.
    (C5) Streams are numbered from 0 to 7.
    (C6) Of two commands that may run at the same time, neither writes bytes that the other touches,
    unless both list them in `te_plan.raises`.
    (C7) Each command starts after the entry does on stream 0, and ends before it does.
  }];
  let arguments = (ins FlatSymbolRefAttr:$function);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$function attr-dict-with-keyword $region";
  let hasRegionVerifier = 1;
}

def Plan_BufferOp : Plan_Op<"buffer", [HasParent<"EntryOp">]> {
  let summary = "A range of device memory";
  let description = [{
    A tensor of the caller, a value in the caller's saved arena, or part of the workspace. `bytes`
    is its length at the bounds, and `offset` its place in an arena once memory is planned.

    (C1) A buffer has a name unless it is in the workspace.
    (C2) Only a buffer in an arena has an offset, which is a multiple of 256.
  }];
  let arguments = (ins Plan_Space:$space, OptionalAttr<StrAttr>:$name, Plan_Count:$bytes,
                       OptionalAttr<Plan_Count>:$offset);
  let results = (outs Res<Kernel_BufferType, "", [MemAlloc]>:$result);
  let assemblyFormat = [{
    $space ($name^)? `bytes` $bytes (`at` $offset^)? attr-dict `:` type($result)
  }];
  let hasVerifier = 1;
}

def Plan_MatrixOp : Plan_Op<"matrix", [Pure, SameOperandsAndResultType, HasParent<"EntryOp">]> {
  let summary = "Rows that lie `pitch` elements apart, from element `offset` of a buffer";
  let description = [{
    (C1) `buffer` is a `te_plan.buffer` or a piece, and `offset` is inside it.
  }];
  let arguments = (ins Kernel_BufferType:$buffer, Plan_Count:$offset, Plan_Count:$pitch);
  let results = (outs Kernel_BufferType:$result);
  let assemblyFormat = "$buffer `at` $offset `pitch` $pitch attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Plan_ScalesOp : Plan_Op<"scales", [Pure, SameOperandsAndResultType, HasParent<"EntryOp">]> {
  let summary = "The block scales of a matrix of codes";
  let description = [{
    They have cuBLASLt's layout for `mode`: FP32 scales for 128 codes of a row or for 128x128 codes,
    or swizzled 8-bit scales for 32 or 16 codes of a row. `place` gives the number of entries that
    come before the first and, for `vector128`, those from one block of a row to its next.

    (C1) `buffer` is a `te_plan.buffer` or a piece.
    (C2) `place` gives those sizes, in terms of symbols alone.
  }];
  let arguments = (ins Plan_ScaleMode:$mode, Kernel_BufferType:$buffer, AffineMapAttr:$place);
  let results = (outs Kernel_BufferType:$result);
  let assemblyFormat = "$mode $buffer `at` $place attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Plan_RecordOp : Plan_Op<"record", [Pure, HasParent<"EntryOp">]> {
  let summary = "Whether this run records amaxes";
  let results = (outs I1:$result);
  let assemblyFormat = "attr-dict";
}

// `label` names a command in errors, profiles and the report. `signature` is the type of the op on
// tensors that it came from, which only the report reads.
defvar Plan_Described = (ins StrAttr:$label, OptionalAttr<TypeAttrOf<FunctionType>>:$signature);

def Plan_ZeroOp : Plan_Op<"zero", [HasParent<"EntryOp">]> {
  let summary = "Clears buffers";
  let description = [{
    (C1) The operands are one tensor, or whole buffers of one arena.
    (C2) Those that are placed lie one after another.
  }];
  let arguments = (ins StrAttr:$label, Arg<Variadic<Kernel_BufferType>, "", [MemWrite]>:$buffers);
  let assemblyFormat = "$label $buffers attr-dict `:` type($buffers)";
  let hasVerifier = 1;
}

def Plan_LaunchOp : Plan_Op<"launch",
    [AttrSizedOperandSegments, DeclareOpInterfaceMethods<MemoryEffectsOpInterface>,
     ParentOneOf<["EntryOp", "AttentionOp", "AttentionGradOp"]>]> {
  let summary = "Runs a kernel";
  let description = [{
    The kernel's arguments are `inputs`, then `outputs`. `updated` lists the inputs that it also
    writes. A generated GEMM with a `te_kernel.rehearse` is launched twice, first as a `rehearsal`,
    which ends at once unless a slot is cold.

    (C1) `kernel` is a scheduled `te_kernel.kernel` with these arguments.
    (C2) `updated` lists inputs that are buffers.
  }];
  let arguments = !con(Plan_Described,
                       (ins FlatSymbolRefAttr:$kernel,
                            Variadic<AnyTypeOf<[Kernel_BufferType, I1]>>:$inputs,
                            Variadic<Kernel_BufferType>:$outputs,
                            OptionalAttr<DenseI64ArrayAttr>:$updated,
                            OptionalAttr<StrArrayAttr>:$fused, UnitAttr:$rehearsal));
  let assemblyFormat = [{
    $label $kernel `ins` `(` $inputs `)` `outs` `(` $outputs `)` attr-dict `:` type(operands)
  }];
  let hasVerifier = 1;
}

def Plan_GemmOp : Plan_Op<"gemm", [AttrSizedOperandSegments, HasParent<"EntryOp">]> {
  let summary = "A matrix product by cuBLASLt";
  let description = [{
    `product[m, n]` is `alpha` times the sum over `k` of `a[m, k] * b[n, k]`, plus `bias[n]`. A
    transposed operand is stored as `[k, m]` or `[k, n]`. Each of the scales that decode FP8 or FP4
    operands is one FP32 value or a `te_plan.scales`. Under FP32 block scales, the sizes that cuBLASLt
    cannot take as they lie go through `staging`. `algorithm` names the one that a tuning chose.

    (C1) `sizes` gives `m`, `n` and `k`.
    (C2) `a`, `b`, `bias` and `product` come from `te_plan.matrix`.
  }];
  let arguments = !con(Plan_Described,
                       (ins AffineMapAttr:$sizes, Plan_Read:$a, Plan_Read:$b,
                            Plan_MaybeRead:$a_scale, Plan_MaybeRead:$b_scale, Plan_MaybeRead:$alpha,
                            Plan_MaybeRead:$bias, Plan_Written:$product, Plan_Written:$scratch,
                            Arg<Optional<Kernel_BufferType>, "", [MemWrite]>:$staging,
                            UnitAttr:$a_transposed, UnitAttr:$b_transposed,
                            UnitAttr:$fast_accumulation,
                            DefaultValuedOptionalAttr<StrAttr, "\"\"">:$algorithm));
  let assemblyFormat = [{
    $label $sizes $a `,` $b (`scales` $a_scale^ `,` $b_scale)? (`alpha` $alpha^)? (`bias` $bias^)?
    `into` $product `scratch` $scratch (`staging` $staging^)? attr-dict `:` type(operands)
  }];
  let hasVerifier = 1;
}

class Plan_AttentionBase<string mnemonic, dag own, string ownFormat>
    : Plan_Op<mnemonic, [AttrSizedOperandSegments, SingleBlock, NoTerminator, NoRegionArguments,
                         HasParent<"EntryOp">]> {
  let description = [{
    `generic` holds launches that do the same, for the live sizes that cuDNN refuses.

    (C1) `sizes` gives the batch and the query and key lengths.
    (C2) The operands that have a row for each token come from `te_plan.matrix`.
    (C3) `generic` holds only launches, which touch no buffers but the op's own.
  }];
  let arguments = !con(Plan_Described,
                       (ins AffineMapAttr:$sizes, TE_AttentionAttr:$config, Plan_Count:$head_dim,
                            Plan_Count:$value_dim, UnitAttr:$deterministic, Plan_Read:$query,
                            Plan_Read:$key, Plan_Read:$value, Plan_MaybeRead:$query_lengths,
                            Plan_MaybeRead:$key_lengths, Plan_MaybeRead:$seed),
                       own, (ins Plan_Written:$scratch));
  let regions = (region SizedRegion<1>:$generic);
  let assemblyFormat = [{
    $label $sizes $config $query `,` $key `,` $value (`lengths` $query_lengths^ `,` $key_lengths)?
    (`seed` $seed^)?
  }] # ownFormat # " `scratch` $scratch attr-dict `:` type(operands) `generic` $generic";
  let hasVerifier = 1;
}

def Plan_AttentionOp : Plan_AttentionBase<"attention",
    (ins Plan_Written:$output, Plan_Written:$log_sum_exp), "`into` $output `,` $log_sum_exp"> {
  let summary = "`te.attention` by cuDNN";
}

def Plan_AttentionGradOp : Plan_AttentionBase<"attention_grad",
    (ins Plan_Read:$grad, Plan_Read:$output, Plan_Read:$log_sum_exp, Plan_Written:$query_grad,
         Plan_Written:$key_grad, Plan_Written:$value_grad),
    "`from` $grad `,` $output `,` $log_sum_exp `into` $query_grad `,` $key_grad `,` $value_grad"> {
  let summary = "`te.attention_grad` by cuDNN";
}

include "dialects/plan/StreamOps.td"

#endif // TE_PLAN_OPS_TD
