#ifndef TE_KERNEL_MAINLOOP_TD
#define TE_KERNEL_MAINLOOP_TD

include "dialects/kernel/Primitives.td"

def Kernel_TilingAttr : AttrDef<Kernel_Dialect, "Tiling"> {
  let mnemonic = "tiling";
  let summary = "How a generated GEMM is shared out";
  let description = [{
    A CTA takes tiles of 128 rows by `columns`, and loads their operands through a ring of
    `stages`. The `cluster` CTAs that lie one below the other share their loads of `b`. Tiles are
    taken down a `raster_group` of rows, then across. `threads` threads run the tile programs, and
    the threads that multiply have `registers` each. Under `mma_sync` those are the same threads,
    and `registers` is left out.
  }];
  let parameters = (ins "int64_t":$columns, "int64_t":$stages, "int64_t":$cluster,
                        "int64_t":$raster_group, "int64_t":$threads,
                        DefaultValuedParameter<"int64_t", "0">:$registers);
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    static constexpr int64_t kRows = 128;
    /// A stage holds this much of each row of both operands.
    static constexpr int64_t kStageKBytes = 128;
    /// With the warps that load and multiply.
    int64_t getCtaThreads() const { return getThreads() / 128 * 128 + 384; }
  }];
}

def Kernel_MainloopOp : Kernel_Op<"mainloop", [HasParent<"KernelOp">, AttrSizedOperandSegments]> {
  let summary = "A matrix product, which the kernel's tile programs take as their input";
  let description = [{
    Element `(m, n)` is the sum over `k` of `a[m, k] * b[n, k]`, decoded by `scales`, times
    `alpha`, plus `bias[n]`, rounded to `format`. It never reaches device memory unless a tile
    program stores it. With `split`, at most 128 terms at a time are added to the sum in full FP32.
    A transposed operand lies in memory with a row for each `k`.

    `sizes` gives `m`, `n` and `k`. `offsets` has the first element of each operand but the
    `counter`, and `pitches` those of `a`, `b` and block scales. Under `rows_by_blocks`, `a` has a
    scale for each 1x128 codes and `b` for each 128x128; under `rows_by_rows` both have the former.
    Under `mxfp8` and `nvfp4` the scales are those of the format, and are not swizzled. The latter
    has two more `scales`, which are the operands' amaxes.

    The product is for the `wgmma` of sm_90a, whose CTAs draw their tiles from `counter`, an `i32`
    that is zero before and after the kernel. With `mma_sync` it is for the instruction of that
    name, which all targets have.

    With a `grouping`, `table` cuts one dimension into `groups` groups, along which FP8 operands are
    padded as grouped values are, except for `a` under `a_ungrouped`. Each group has its own
    per-tensor scales, `alpha` and `bias`.
    Groups of `rows` have a `b` each; `group_strides` leads from one to the next, and from its block
    scales to the next. Rows of no group are zero. Groups along `k` have `m` rows of the
    product each, one group below the other.

    (C1) It is the first op of its kernel, and the others are scheduled tile programs of the
    tiling's threads, of which at least one reads the product.
    (C2) `sizes`, `offsets`, `pitches`, `scales` and `group_strides` have the entries described
    above, a `table` and `groups` come with a `grouping`, and a `counter` of `i32` with `wgmma`.
    (C3) `a` and `b` are codes with the scales of `scaling`, at most one of them E5M2, or both of one
    16-bit format without. Their rows are aligned to 16 bytes. Block scales need `split`. Only
    16-bit operands have an `alpha`, and only those and MXFP8 are transposed. A 16-bit product's
    bias has its format.
    (C4) A tile program that reads the product has its rows and groups, and reads one range of its
    columns or two, which cut no block of scales. Its CTAs divide a tile, and are not reversed.
    (C5) With `mma_sync` the tiling has 128 columns, no cluster, 128 or 256 threads and no
    `registers`. Without, it has `registers`, and there is no `mxfp8`, `nvfp4` or `a_ungrouped`.
  }];
  let arguments = (ins Kernel_BufferType:$a, Kernel_BufferType:$b,
                       Variadic<Kernel_BufferType>:$scales, Optional<Kernel_BufferType>:$bias,
                       Optional<Kernel_BufferType>:$alpha, Optional<Kernel_BufferType>:$table,
                       Optional<Kernel_BufferType>:$counter,
                       AffineMapAttr:$sizes, DenseI64ArrayAttr:$offsets, AffineMapAttr:$pitches,
                       Kernel_ScalingAttr:$scaling, UnitAttr:$split,
                       TypeAttrOf<AnyTypeOf<[BF16, F16, F32]>>:$format, Kernel_TilingAttr:$tiling,
                       UnitAttr:$a_transposed, UnitAttr:$b_transposed,
                       DefaultValuedAttr<Kernel_GroupingAttr,
                                         "::mlir::te::kernel::Grouping::None">:$grouping,
                       DefaultValuedAttr<ConfinedAttr<I64Attr, [IntPositive]>, "1">:$groups,
                       OptionalAttr<DenseI64ArrayAttr>:$group_strides, UnitAttr:$mma_sync,
                       UnitAttr:$a_ungrouped);
  let assemblyFormat = [{
    $sizes $a `,` $b `scaling` $scaling (`(` $scales^ `)`)? (`bias` $bias^)? (`alpha` $alpha^)?
    (`table` $table^)? (`split` $split^)?
    `to` $format `tiling` $tiling (`counter` $counter^)? attr-dict `:` type(operands)
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    KernelOp getKernel();
    /// The part of its verifier that waits for the tile programs' own.
    ::llvm::LogicalResult verifyTilePrograms();
    bool hasBlockScales() { return getScaling() >= Scaling::RowsByBlocks; }
    bool hasByteScales() { return getScaling() >= Scaling::Mxfp8; }
    bool isTransposed(unsigned operand) { return operand ? getBTransposed() : getATransposed(); }
    /// Of all groups together.
    ::mlir::AffineExpr getProductRows();
    /// The rows that `a` or `b` has in memory, for one group if each has its own, and their length.
    std::pair<::mlir::AffineExpr, ::mlir::AffineExpr> getStoredShape(
        unsigned operand, const ::mlir::te::ProgramDims &dims);
    /// Why the epilogue cannot run a scheduled tile program that reads the product, or nothing.
    ::llvm::StringRef whyIllegal(TileProgramOp tileProgram);
    /// Of the whole kernel, and of its tile programs alone.
    int64_t getSharedBytes();
    int64_t getEpilogueBytes();
    int64_t getThreads() {
      return getMmaSync() ? getTiling().getThreads() : getTiling().getCtaThreads();
    }
    /// Enough for a tile each. Fewer will do, since each CTA goes on to further tiles.
    ::mlir::AffineExpr getCtas();
    int64_t getBytesRead(const ::mlir::te::ProgramDims &dims);
  }];
}

def Kernel_AccumulatorOp : Kernel_Op<"accumulator", [HasParent<"TileProgramOp">, Pure]> {
  let summary = "The result of the kernel's `te_kernel.mainloop`, from `column` on";
  let description = [{
    (C1) The kernel has a `te_kernel.mainloop`, and the result is a full tile.
  }];
  let arguments = (ins Kernel_Count:$column);
  let results = (outs Kernel_TileType:$result);
  let assemblyFormat = "`from` $column attr-dict `:` type($result)";
  let hasVerifier = 1;
}

#endif // TE_KERNEL_MAINLOOP_TD
