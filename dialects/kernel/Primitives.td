#ifndef TE_KERNEL_PRIMITIVES_TD
#define TE_KERNEL_PRIMITIVES_TD

include "dialects/kernel/Base.td"
include "dialects/te/Attributes.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

class Kernel_Primitive<string mnemonic, list<Trait> traits = []>
    : Kernel_Op<mnemonic, !listconcat([ParentOneOf<["TileProgramOp", "TransposedOp"]>], traits)>;

// Loads count as pure because no kernel loads an element after it has written it, but in a
// rehearsal.
class Kernel_Value<string mnemonic>
    : Kernel_Primitive<mnemonic, [Pure, InferTypeOpAdaptor]> {
  let results = (outs Kernel_TileType:$result);
}

defvar Kernel_Count = ConfinedAttr<I64Attr, [IntNonNegative]>;
defvar Kernel_GroupStride = DefaultValuedAttr<Kernel_Count, "0">;
defvar Kernel_Written = Arg<Kernel_BufferType, "", [MemWrite]>;

def Kernel_SplatOp : Kernel_Value<"splat"> {
  let summary = "The same number everywhere";
  let arguments = (ins AnyAttrOf<[F32Attr, I32Attr]>:$value);
  let assemblyFormat = "$value attr-dict";
}

def Kernel_TableOp : Kernel_Value<"table"> {
  let summary = "A number for each column";
  let description = [{
    (C1) The period of `column_map` is the number of values.
  }];
  let arguments = (ins DenseF32ArrayAttr:$values, Kernel_ColumnMapAttr:$column_map);
  let assemblyFormat = "$values $column_map attr-dict";
  let hasVerifier = 1;
}

def Kernel_ColumnIndexOp : Kernel_Value<"column_index"> {
  let summary = "The column that a map gives for each column, as an integer";
  let arguments = (ins Kernel_ColumnMapAttr:$column_map);
  let assemblyFormat = "$column_map attr-dict";
}

def Kernel_RowIndexOp : Kernel_Value<"row_index"> {
  let summary = "Each row's index along one dimension, as an integer";
  let description = [{
    With `sizes` `(a, b)`, it is `(first + r) / a % b` for row `r`.

    (C1) `sizes` has two results.
  }];
  let arguments = (ins Kernel_Count:$first, AffineMapAttr:$sizes);
  let assemblyFormat = "`from` $first $sizes attr-dict";
  let hasVerifier = 1;
}

def Kernel_LoadOp : Kernel_Value<"load"> {
  let summary = "Reads a matrix and widens it";
  let description = [{
    Element `(r, c)` is at `offset + r * row_stride + c * column_stride`; a stride of 0 repeats.
    With a `column_map`, `c` is the column that it gives. With `sources`, `r` is the row that `gather`
    picks.

    (C1) `sources` are 32-bit integers, and come with `gather` and a `row_stride`. Such a load has no
    `column_map` and is not `grouped`.
    (C2) Only what is the same in every row has a `group_stride`.
    (C3) A `column_map` needs a `column_stride` of 1.
  }];
  let arguments = (ins Kernel_BufferType:$buffer, Kernel_Count:$offset, Kernel_Count:$row_stride,
                       Kernel_Count:$column_stride, OptionalAttr<Kernel_ColumnMapAttr>:$column_map,
                       UnitAttr:$grouped, Kernel_GroupStride:$group_stride,
                       Optional<Kernel_IndexBuffer>:$sources, OptionalAttr<Kernel_GatherAttr>:$gather);
  let builders = [
    OpBuilder<(ins "Value":$buffer, "uint64_t":$offset, "uint64_t":$rowStride,
                   "uint64_t":$columnStride, CArg<"ColumnMapAttr", "{}">:$columnMap), [{
      build($_builder, $_state, buffer, offset, rowStride, columnStride, columnMap, false, 0, {}, {});
    }]>
  ];
  let assemblyFormat = [{
    $buffer `at` $offset `strides` $row_stride `,` $column_stride (`columns` $column_map^)?
    (`gather` $sources^ $gather)? attr-dict `:` qualified(type($buffer))
  }];
  let hasVerifier = 1;
}

def Kernel_CompareOp : Kernel_Value<"compare"> {
  let summary = "Compares two tiles, and gives booleans";
  let description = [{
    `as` says how the bits are read. Each flag names an outcome for which the result is true.
  }];
  let arguments = (ins Kernel_TileType:$lhs, Kernel_TileType:$rhs,
                       TypeAttrOf<AnyTypeOf<[F32, SI32, UI32]>>:$as, UnitAttr:$less,
                       UnitAttr:$equal, UnitAttr:$greater, UnitAttr:$unordered);
  let assemblyFormat = "$lhs `,` $rhs `as` $as attr-dict `:` type(operands)";
}

def Kernel_ComputeOp : Kernel_Value<"compute"> {
  let summary = "An elementwise function";
  let description = [{
    `min` and `max` skip NaNs, and `minimum` and `maximum` keep them.
    `if_greater a, b, x, y` is `x` where `a > b` and `y` elsewhere.
    `power_of_two_quotient` and `ceil_to_power_of_two` round down and up to an E8M0 value, which is
    what `invert_power_of_two` takes. `round_at_random x, bits` gives an E2M1 value, as
    `te.block_quantize` defines it. `delayed_scale scale, newest, amax, limit` is `te.read_scale`.
    `nan_for_infinity` changes no other value.

    (C1) There are as many inputs as the function takes.
  }];
  let arguments = (ins Kernel_FunctionAttr:$function, Variadic<Kernel_TileType>:$inputs);
  let assemblyFormat = "$function $inputs attr-dict `:` type($inputs)";
  let hasVerifier = 1;
}

def Kernel_RoundOp : Kernel_Primitive<"round", [Pure, SameOperandsAndResultType]> {
  let summary = "The nearest value of a narrower format, as a store would give it";
  let arguments = (ins Kernel_TileType:$input,
                       TypeAttrOf<AnyTypeOf<[BF16, F16, F8E4M3FN, F8E5M2, F4E2M1FN]>>:$format);
  let results = (outs Kernel_TileType:$result);
  let assemblyFormat = "$input `to` $format attr-dict `:` type($input)";
}

def Kernel_RowReduceOp : Kernel_Primitive<"row_reduce", [Pure, InferTypeOpAdaptor]> {
  let summary = "The sum or the maximum of each segment";
  let description = [{
    Inputs that are reduced together share one exchange between threads. A `per_row` result is one
    value for each segment of each row.
  }];
  let arguments = (ins TE_ReductionAttr:$kind, Variadic<Kernel_TileType>:$inputs);
  let results = (outs Variadic<Kernel_TileType>:$outputs);
  let assemblyFormat = "$kind $inputs attr-dict `:` type($inputs)";
}

def Kernel_TileRotateHalfOp : Kernel_Value<"rotate_half"> {
  let summary = "Turns pairs of columns by a right angle";
  let description = [{
    The first `span` columns of each segment form groups of `2 * distance`, whose halves `[u | v]`
    become `[-v | u]`. The other columns stay.

    (C1) `2 * distance` divides `span`, which is no longer than the segment.
  }];
  let arguments = (ins Kernel_TileType:$input, ConfinedAttr<I64Attr, [IntPositive]>:$distance,
                       Kernel_Count:$span);
  let assemblyFormat = "$input `distance` $distance `span` $span attr-dict `:` type($input)";
  let hasVerifier = 1;
}

def Kernel_BlockAmaxOp : Kernel_Value<"block_amax"> {
  let summary = "The largest magnitude in each block, at each of its elements";
  let description = [{
    Blocks start at the tile program's corner. NaNs are skipped, unless `keeps_nan`.

    (C1) `rows` and `columns` are powers of two, `columns` from 8 to 256, or 1 if `rows` is more.
  }];
  let arguments = (ins Kernel_TileType:$input, Kernel_Count:$rows, Kernel_Count:$columns,
                       UnitAttr:$keeps_nan);
  let assemblyFormat = "$input `over` $rows `by` $columns attr-dict `:` type($input)";
  let hasVerifier = 1;
}

def Kernel_TransposedOp : Kernel_Op<"transposed",
    [HasParent<"TileProgramOp">, RecursiveMemoryEffects, SingleBlock, NoTerminator]> {
  let summary = "Runs a second tile program over the transpose of a value";
  let description = [{
    The argument of the body is `input`, rounded to `format` and transposed, with zeros after its
    last column up to a multiple of 8.

    (C1) The body has one full tile as its argument, and uses only uniform tiles from outside.
    (C2) It loads only uniform values, and does nothing that needs segments, sums or a transpose.
  }];
  let arguments = (ins Kernel_TileType:$input, TypeAttrOf<AnyTypeOf<[BF16, F16, F32]>>:$format);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$input `as` $format attr-dict `:` type($input) $region";
  let hasRegionVerifier = 1;
}

def Kernel_HadamardOp
    : Kernel_Op<"hadamard", [HasParent<"TransposedOp">, Pure, InferTypeOpAdaptor]> {
  let summary = "The transform of `te.block_quantize`, on each whole run of 16 columns";
  let arguments = (ins Kernel_TileType:$input);
  let results = (outs Kernel_TileType:$result);
  let assemblyFormat = "$input attr-dict `:` type($input)";
}

def Kernel_LoadScalesOp : Kernel_Value<"load_scales"> {
  let summary = "Gives each element the entry of its block";
  let description = [{
    With `restarts`, each group has a swizzled array of its own, as for `te_kernel.store_scales`.
  }];
  let arguments = (ins Kernel_BufferType:$buffer, Kernel_ScaleArrayAttr:$scale_array,
                       UnitAttr:$grouped, UnitAttr:$restarts);
  let assemblyFormat = "$buffer $scale_array attr-dict `:` qualified(type($buffer))";
}

def Kernel_StoreScalesOp : Kernel_Primitive<"store_scales"> {
  let summary = "Writes the value at each block's first row and column as its entry";
  let description = [{
    With `restarts`, the blocks lie down the columns and each group has a swizzled array of its own,
    one after the other. The first stride is then the number of entries for each tile of 128 rows.
  }];
  let arguments = (ins Kernel_TileType:$value, Kernel_Written:$buffer,
                       Kernel_ScaleArrayAttr:$scale_array, UnitAttr:$grouped, UnitAttr:$restarts);
  let assemblyFormat = [{
    $value `,` $buffer $scale_array attr-dict `:` type($value) `,` qualified(type($buffer))
  }];
}

def Kernel_RandomOp : Kernel_Value<"random"> {
  let summary = "Sixteen random bits for each element, as a number from 0 to 65535";
  let description = [{
    They are the bits that `te.dropout` defines, for a tile program that starts at `row` and
    `column` of the tensor.

    (C1) It is marked `transposed` when it is in a transposed body, which keeps it apart from its
    like outside.
  }];
  let arguments = (ins Kernel_BufferType:$seed, I64Attr:$stream, Kernel_Count:$row,
                       Kernel_Count:$column, UnitAttr:$transposed, UnitAttr:$grouped);
  let hasVerifier = 1;
  let assemblyFormat = [{
    $seed `stream` $stream `from` $row `,` $column attr-dict `:` qualified(type($seed))
  }];
}

def Kernel_StoreOp : Kernel_Primitive<"store"> {
  let summary = "Narrows a matrix and writes it";
  let description = [{
    Element `(r, c)` goes to `offset + r * pitch + c`, or when `transposed` to
    `offset + c * pitch + r`. FP8 and FP4 saturate. With `padded`, zeros follow each stored row up
    to a multiple of 16 bytes. Zeros also follow a group's last row to the end of its tile, in a
    `grouped` store that is `transposed` or `filled`.

    (C1) Only FP8 is stored transposed, and only FP8 and FP4 padded, with a pitch that 16 divides.
    (C2) A `filled` store is `grouped` FP8 that is not transposed.
  }];
  let arguments = (ins Kernel_TileType:$value, Kernel_Written:$buffer, Kernel_Count:$offset,
                       Kernel_Count:$pitch, UnitAttr:$transposed, UnitAttr:$padded,
                       UnitAttr:$grouped, UnitAttr:$filled);
  let assemblyFormat = [{
    $value `,` $buffer `at` $offset `pitch` $pitch oilist(`transposed` $transposed | `padded` $padded)
    attr-dict `:` type($value) `,` qualified(type($buffer))
  }];
  let hasVerifier = 1;
}

def Kernel_StorePerRowOp : Kernel_Primitive<"store_per_row"> {
  let summary = "Writes the value at the first column of each segment";
  let description = [{
    That of segment `s` of row `r` goes to `offset + r * pitch + s`.
  }];
  let arguments = (ins Kernel_TileType:$value, Kernel_Written:$buffer, Kernel_Count:$offset,
                       Kernel_Count:$pitch);
  let assemblyFormat = [{
    $value `,` $buffer `at` $offset `pitch` $pitch attr-dict `:` type($value) `,`
    qualified(type($buffer))
  }];
}

def Kernel_StoreScalarOp : Kernel_Primitive<"store_scalar"> {
  let summary = "Writes a uniform value once, or once for each group";
  let description = [{
    (C1) `value` is uniform.
  }];
  let arguments = (ins Kernel_TileType:$value, Kernel_Written:$buffer,
                       Kernel_GroupStride:$group_stride);
  let assemblyFormat = "$value `,` $buffer attr-dict `:` type($value) `,` qualified(type($buffer))";
  let hasVerifier = 1;
}

def Kernel_AtomicAmaxOp : Kernel_Primitive<"atomic_amax"> {
  let summary = "Raises one FP32 element to the largest magnitude in the tile program";
  let description = [{
    NaNs are skipped. Nothing is written if `enable` is given and false.
  }];
  let arguments = (ins Kernel_TileType:$value, Kernel_Written:$buffer, Kernel_Count:$offset,
                       Optional<I1>:$enable, Kernel_GroupStride:$group_stride);
  let assemblyFormat = [{
    $value `,` $buffer `at` $offset (`if` $enable^)? attr-dict `:` type($value) `,`
    qualified(type($buffer))
  }];
}

def Kernel_RehearseOp : Kernel_Op<"rehearse", [HasParent<"TileProgramOp">]> {
  let summary = "Finds the amax for a cold slot before the kernel's other work begins";
  let description = [{
    If the slot with this `scale` and `newest` amax is cold, as `te.read_scale` defines it, the
    kernel is first *rehearsed*: all its CTAs run with nothing but these ops and what they need.
    Element 8 of `buffer` then holds the largest magnitude of `value`, which any tile program may
    load. The CTAs count their progress in the elements before it. `buffer` need not be cleared.

    A kernel rehearses within its own launch. One with a mainloop is launched a second time for it.

    (C1) `scale` and `newest` are uniform loads.
  }];
  let arguments = (ins Kernel_TileType:$value, Kernel_Written:$buffer, Kernel_TileType:$scale,
                       Optional<Kernel_TileType>:$newest, Kernel_GroupStride:$group_stride);
  let assemblyFormat = [{
    $value `,` $buffer `if` `cold` $scale (`,` $newest^)? attr-dict `:` type(operands)
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    static constexpr int64_t kOffset = 8;
  }];
}

def Kernel_CountOp : Kernel_Primitive<"count"> {
  let summary = "Adds the number of elements that are not zero to one 64-bit integer";
  let arguments = (ins Kernel_TileType:$value, Kernel_Written:$buffer, Kernel_Count:$offset);
  let assemblyFormat = [{
    $value `,` $buffer `at` $offset attr-dict `:` type($value) `,` qualified(type($buffer))
  }];
}

def Kernel_ColumnReduceOp : Kernel_Primitive<"column_reduce"> {
  let summary = "Writes the sum or the maximum of each column";
  let description = [{
    Column `c` goes into element `offset + c % period`. A `partial` reduction instead writes a row
    for each row tile, which a later kernel folds in a fixed order. If it is a total, with a period
    of 1 and no groups, it writes one number for each CTA.

    (C1) Only a sum has a `group_stride`.
  }];
  let arguments = (ins Kernel_TileType:$value, TE_ReductionAttr:$kind, Kernel_Written:$buffer,
                       Kernel_Count:$offset, ConfinedAttr<I64Attr, [IntPositive]>:$period,
                       UnitAttr:$partial, Kernel_GroupStride:$group_stride);
  let assemblyFormat = [{
    $kind $value `,` $buffer `at` $offset `period` $period (`partial` $partial^)? attr-dict `:`
    type($value) `,` qualified(type($buffer))
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    bool isTotal() { return getPeriod() == 1 && getGroupStride() == 0; }
  }];
}

#endif // TE_KERNEL_PRIMITIVES_TD
