#ifndef TE_KERNEL_OPS_TD
#define TE_KERNEL_OPS_TD

include "dialects/kernel/Base.td"
include "dialects/kernel/Mainloop.td"
include "dialects/kernel/Primitives.td"
include "mlir/IR/SymbolInterfaces.td"

def Kernel_KernelOp : Kernel_Op<"kernel",
    [Symbol, IsolatedFromAbove, SingleBlock, NoTerminator, HasParent<"::mlir::ModuleOp">]> {
  let summary = "One GPU kernel";
  let description = [{
    The arguments are buffers and `i1` flags. The body holds tile programs and device calls; each
    has its own range of the grid's CTAs, and none reads what another writes.

    (C1) The name is a C identifier.
    (C2) The body is one or more tile programs and device calls, whose thread counts agree, or a
    `te_kernel.mainloop` and its tile programs.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$sym_name attr-dict-with-keyword $region";
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    /// Null unless the kernel is a generated GEMM.
    MainloopOp getMainloop();
    /// Null unless the kernel is one persistent device call.
    DeviceCallOp getPersistentCall();
    ::std::vector<RehearseOp> getRehearsals();
    /// Null unless its rehearsal is a launch of its own. A launch passes no constants, so the kernel
    /// then takes one more pointer, which equals this argument except in the rehearsal.
    ::mlir::BlockArgument getRehearsalMark();
    /// The following need every tile program to have a schedule.
    bool isScheduled();
    int64_t getThreads();
    int64_t getSharedBytes();
    ::mlir::AffineExpr getCtas();
    /// The least that a tile program asks for.
    int64_t getOccupancy();
    void setOccupancy(int64_t occupancy);
    /// What it reads from and writes to device memory at the bounds, each byte counted once.
    int64_t getBytesMoved(const ::mlir::te::ProgramDims &dims);
  }];
}

def Kernel_TileProgramOp : Kernel_Op<"tile_program",
    [RecursiveMemoryEffects, SingleBlock, NoTerminator, NoRegionArguments,
     HasParent<"KernelOp">]> {
  let summary = "A fused computation over a matrix, one tile for each CTA";
  let description = [{
    `segment` divides each row into equal parts, within which `row_reduce`, `rotate_half` and
    `store_per_row` work.

    With `groups`, the rows are cut into that many groups: equal ones, or those of a `table`. Each
    group is cut into tiles of 128 rows, and no CTA takes rows of two tiles. A `grouped` primitive
    counts rows as grouped codes are stored, where tile `t` starts at row `128 * t`. So do all
    transposed bodies, whose input has zeros to the end of each tile. A `group_stride` moves a
    primitive's offset on by so much for each group. Rows of no group are left out, unless the
    tile program has `gaps`: there, such primitives write nothing, and what they read is
    unspecified.

    (C1) `rows` has one result, and `segment` divides `columns`.
    (C2) A body that works within segments has a `segment`. The schedule's `segment_columns` is one
    segment, or if nothing sums them and 8 divides them, several.
    (C3) A transposed store needs `tile_rows` to be a multiple of 16, and a sum over columns that is
    not partial needs a tile of all rows.
    (C4) A schedule's segments and steps hold whole blocks. A `transposed` body needs `tile_rows` to
    be a multiple of 128, and segments that start at multiples of 8.
    (C5) A `table` needs `groups`, and `gaps` a `table`. With `groups`, `tile_rows` divides 128.
    (C6) Only a tile program with `groups` has primitives that are `grouped` or have a
    `group_stride`. There, whatever works on several rows of memory at once must be such, and sums
    need a `table`.
    (C7) With `chunks`, it has no groups, and only loads, computes, reduces rows and stores.
  }];
  let arguments = (ins AffineMapAttr:$rows, ConfinedAttr<I64Attr, [IntPositive]>:$columns,
                       OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>:$segment,
                       OptionalAttr<Kernel_ScheduleAttr>:$schedule,
                       OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>:$groups,
                       Optional<Kernel_IndexBuffer>:$table, UnitAttr:$gaps);
  let builders = [
    OpBuilder<(ins "AffineMap":$rows, "uint64_t":$columns, "IntegerAttr":$segment,
                   "ScheduleAttr":$schedule), [{
      build($_builder, $_state, rows, columns, segment, schedule, nullptr, Value(), false);
    }]>
  ];
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    $rows `by` $columns (`segment` $segment^)? (`groups` $groups^)? (`table` $table^)?
    (`gaps` $gaps^)? (`schedule` $schedule^)? attr-dict-with-keyword $region
  }];
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    ::mlir::AffineExpr getRowCount() { return getRows().getResult(0); }
    /// Whether each vector starts at a multiple of eight columns.
    bool hasAlignedVectors();
    void setGrouping(int64_t groups, ::mlir::Value table, bool gaps);
    /// The rows that its CTAs are numbered by: with groups, 128 for each tile that there may be.
    ::mlir::AffineExpr getGridRows();
    /// Its `te_kernel.rehearse` ops and all that they need.
    ::llvm::SetVector<::mlir::Operation *> getRehearsedOps();
    ::mlir::AffineExpr getNumRowTiles();
    ::mlir::AffineExpr getCtas();
    int64_t getSharedBytes();
  }];
}

def Kernel_DeviceCallOp : Kernel_Op<"device_call", [HasParent<"KernelOp">]> {
  let summary = "Calls a function of the device library that is no tile program";
  let description = [{
    Each of `ctas` CTAs calls `te::callee<parameters...>(cta, buffers..., sizes...)` from the device
    library's `header`. A parameter is an integer, a boolean, an FP32 number, an element type, or an
    array of integers or of FP32 numbers, which arrives as a `te::List`. A dictionary of numbers and
    types arrives as a struct of constants. `shared_bytes` is the shared memory of a CTA. `bytes`
    and `flops` are its work at the bounds, for the report.

    The first buffers are passed as the `tensor_maps`, if there are any. A `persistent` call shares
    out its work by itself, and gets at most one CTA for each multiprocessor. The last `trailing`
    buffers are passed after the sizes, where a function can take any number of them.

    The region `function` may hold a body like that of a `te.map`. That becomes `compute(in, out)` in
    the struct of the first parameter.

    (C1) `callee` is a C identifier, `header` is `FOLDER/NAME.cuh`, and `ctas` has one result.
    (C2) Each parameter is of a kind listed above, and a dictionary's keys are C identifiers.
    (C3) Each tensor map has a buffer, and one expression for its rows.
    (C4) A call that is persistent or has tensor maps is alone in its kernel.
    (C5) A function needs a dictionary as the first parameter, and trailing buffers are no maps.
  }];
  let arguments = (ins StrAttr:$callee, ArrayAttr:$parameters, Variadic<Kernel_BufferType>:$buffers,
                       AffineMapAttr:$sizes, AffineMapAttr:$ctas,
                       ConfinedAttr<I64Attr, [IntPositive, IntMaxValue<1024>]>:$threads,
                       I64Attr:$bytes, StrAttr:$header,
                       DefaultValuedOptionalAttr<Kernel_Count, "0">:$shared_bytes,
                       DefaultValuedOptionalAttr<Kernel_Count, "0">:$flops, UnitAttr:$persistent,
                       OptionalAttr<TypedArrayAttrBase<Kernel_TensorMapAttr, "tensor maps">>:$tensor_maps,
                       DefaultValuedOptionalAttr<Kernel_Count, "0">:$trailing);
  let regions = (region MaxSizedRegion<1>:$function);
  let builders = [
    OpBuilder<(ins "StringRef":$callee, "ArrayAttr":$parameters, "ValueRange":$buffers,
                   "AffineMap":$sizes, "AffineMap":$ctas, "uint64_t":$threads, "uint64_t":$bytes,
                   "StringRef":$header, CArg<"uint64_t", "0">:$sharedBytes), [{
      build($_builder, $_state, callee, parameters, buffers, sizes, ctas, threads, bytes, header,
            sharedBytes, /*flops=*/0, /*persistent=*/false, /*tensor_maps=*/nullptr,
            /*trailing=*/0);
    }]>
  ];
  let extraClassDeclaration = [{
    ::llvm::SmallVector<TensorMapAttr> listTensorMaps();
  }];
  let assemblyFormat = [{
    $callee $parameters `(` $buffers `)` attr-dict `:` type($buffers) (`function` $function^)?
  }];
  let hasVerifier = 1;
}

def Kernel_CallOp : Kernel_Op<"call", [Pure, DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "Runs a kernel on tensors";
  let description = [{
    The kernel's arguments are the buffers of each input in turn, then those of each result that is
    not tied. `tied[i]` is the input that result `i` updates in place, or -1. The results listed in
    `zeroed` must hold zeros when the kernel starts; of a quantized result, only the scales must.
    `fused` names the ops that it stands for.

    (C1) `tied` has an entry for each result, naming an input of that type or none.
    (C2) `zeroed` lists results that are not tied.
    (C3) The kernel has the arguments described above.
  }];
  let arguments = (ins FlatSymbolRefAttr:$callee, Variadic<AnyType>:$inputs,
                       DenseI64ArrayAttr:$tied, DenseI64ArrayAttr:$zeroed, StrArrayAttr:$fused);
  let results = (outs Variadic<AnyType>:$outputs);
  let assemblyFormat = "$callee `(` $inputs `)` attr-dict `:` functional-type($inputs, $outputs)";
  let hasVerifier = 1;
}

#endif // TE_KERNEL_OPS_TD
