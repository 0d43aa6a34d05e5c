#ifndef TE_PRIMITIVES_TD
#define TE_PRIMITIVES_TD

include "dialects/te/OpBase.td"
include "mlir/Interfaces/ControlFlowInterfaces.td"
include "mlir/Interfaces/InferTypeOpInterface.td"

// The inferred type is checked. Floats are inferred as FP32, and may be stated as any format.
defvar TE_InfersTypes = InferTypeOpAdaptorWithIsCompatible;

def TE_MapOp : TE_Op<"map", [
    IsolatedFromAbove, SingleBlock, TE_InfersTypes, TE_Rematerializable,
    TE_Mapped<["getResultMapping"]>, TE_BitExactIf]> {
  let summary = "Computes each element of its results from the matching elements of its operands";
  let description = [{
    The body takes one element of each operand, and yields one of each result. Floats are widened to
    `f32` on the way in, and rounded once on the way out. Smaller operands are broadcast:

    | Operand | Shape, for results of `[rows..., C]` | Column `c` reads |
    | --- | --- | --- |
    | full | `[rows..., C]` | column `c` |
    | per row | `[rows..., S]`, where `S` divides `C` | column `c / (C / S)` |
    | per column | `[P]`, where `P` divides `C` | element `c % P` |
    | scalar | `[]` | its only element |

    So `S` is 1 for a number that serves a whole row, and the number of heads for one that serves a
    head. Results of one dimension are a single row, so the first row of this table that fits
    applies. The results may also be larger than every operand.

    The body works on `f32`, `i32` and `i1`, with these upstream ops:

    | Dialect | Ops |
    | --- | --- |
    | `arith`, floats | `constant`, `addf`, `subf`, `mulf`, `divf`, `negf`, `maximumf`, `minimumf`, `maxnumf`, `minnumf`, `cmpf`, `select` |
    | `arith`, integers | `addi`, `subi`, `muli`, `maxsi`, `minsi`, `cmpi`, `andi`, `ori`, `xori`, `extui`, `sitofp`, `uitofp` |
    | `math` | `absf`, `fma`, `sqrt`, `rsqrt`, `exp`, `log`, `log1p`, `powf`, `tanh`, `erf`, `sin`, `cos` |

    The `arith` ops, `absf`, `fma` and `sqrt` give the same bits on every device. The others are
    good to about 2^-20. The error of `exp` grows beyond arguments of 10 in size, up to 2^-17, and it
    gives zero for results below 2^-126. With `fastmath<afn>`, a GPU takes its quickest `divf`, good to
    2^-22, and its quickest `tanh`, good to 2^-11. Its quickest `sin` and `cos` are off by 2^-20 at
    most, for angles of up to a million radians.

    - (C1) There is at least one result, and all results have one shape.
    - (C2) Each operand has one of the shapes above.
    - (C3) The body has an argument for each operand and yields a value for each result, of their
      element types, with `f32` for floats.
    - (C4) The body holds only the ops above. Of `i1` values it takes no sum, product, maximum,
      signed comparison or signed conversion.

    ```mlir
    %y = te.map (%a = %x, %b = %largest) : (tensor<8x64xbf16>, tensor<8x1xf32>) -> tensor<8x64xf32> {
      %shifted = arith.subf %a, %b : f32
      %power = math.exp %shifted : f32
      te.yield %power : f32
    }
    ```
  }];
  let arguments = (ins Variadic<TE_PlainTensor>:$inputs);
  let results = (outs Variadic<TE_PlainTensor>:$outputs);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = ?;
  let hasCustomAssemblyFormat = 1;
  let hasRegionVerifier = 1;
  let hasCanonicalizeMethod = 1;
  let extraClassDeclaration = [{
    /// What the body yields.
    OperandRange getYielded() { return getBody()->back().getOperands(); }
  }];
}

def TE_YieldOp : Op<TE_Dialect, "yield", [Pure, ReturnLike, Terminator]> {
  let summary = "Ends the body of a `te.map`, or a region of attention";
  let description = [{
    ```mlir
    %y:2 = te.map (%a = %x) : (tensor<64xf32>) -> (tensor<64xbf16>, tensor<64xi1>) {
      %is_nan = arith.cmpf uno, %a, %a : f32
      te.yield %a, %is_nan : f32, i1
    }
    ```
  }];
  let arguments = (ins Variadic<AnyTypeOf<[F32, I32, I1]>>:$values);
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
}

def TE_ReduceOp : TE_Op<"reduce", [
    TE_InfersTypes, TE_BitExactIf,
    TE_Mapped<["getDomain", "getResultMapping", "getSegmentColumns"]>]> {
  let summary = "The sum or the maximum of each row, of each column, or of everything";
  let description = [{
    It undoes one of the broadcasts of `te.map`. `width` defaults to the columns `C` of `input`.

    | `scope` | Result | Each element combines |
    | --- | --- | --- |
    | `per_row` | `[rows..., C / width]` | `width` neighbouring columns of one row |
    | `per_column` | `[width]` | every `width`-th column of all rows |
    | `scalar` | `[]` | all elements |

    A sum is taken in FP32, in an order that is the same in every run. A maximum is a NaN if any
    element is. Of no elements, the sum is 0 and the maximum is minus infinity. Elements that tie
    for a maximum share its gradient equally.

    - (C1) `width` divides the columns, and a `scalar` result has none.
    - (C2) `per_column` needs an input of at least two dimensions.
    - (C3) `result` has the shape given above.

    ```mlir
    %largest = te.reduce max %x per_row : (tensor<8x64xbf16>) -> tensor<8x1xf32>
    ```
  }];
  let arguments = (ins TE_ReductionAttr:$kind, TE_FloatTensor:$input, TE_ReductionScopeAttr:$scope,
                       OptionalAttr<I64Attr>:$width);
  let results = (outs TE_FloatTensor:$result);
  let assemblyFormat = "$kind $input $scope" # types;
}

def TE_ConstantOp : TE_Op<"constant", [
    TE_MovesData, TE_BitExact, TE_NoGradient, TE_Mapped<["getResultMapping"]>]> {
  let summary = "A tensor that the program holds";
  let description = [{
    `value` is one number for every element, or a list with a number for each column. Run-time
    dimensions are among those of the entry points.

    - (C1) A number is `f32` for a tensor of floats, and otherwise has the type of the elements.
    - (C2) A list is for a vector of floats of its length.

    ```mlir
    %eps = te.constant 1.0e-08 : f32 -> tensor<f32>
    %slopes = te.constant array<f32: 0.5, 0.25, 0.125> -> tensor<3xf32>
    ```
  }];
  let arguments = (ins AnyAttrOf<[F32Attr, I32Attr, BoolAttr, DenseF32ArrayAttr]>:$value);
  let results = (outs TE_PlainTensor:$result);
  let assemblyFormat = "$value attr-dict `->` type($result)";
}

def TE_IotaOp : TE_Op<"iota", [TE_MovesData, TE_BitExact, TE_NoGradient, TE_Mapped<>]> {
  let summary = "Each element's index along one dimension";
  let description = [{
    Run-time dimensions are among those of the entry points.

    - (C1) `axis` is a dimension of `result`.

    ```mlir
    %column = te.iota axis 0 : tensor<64xi32>
    ```
  }];
  let arguments = (ins I64Attr:$axis);
  let results = (outs TE_IndexTensor:$result);
  let assemblyFormat = "`axis` $axis attr-dict `:` type($result)";
}

def TE_RandomBitsOp : TE_Op<"random_bits", [
    TE_Rematerializable, TE_BitExact, TE_NoGradient, TE_Mapped<>]> {
  let summary = "Sixteen random bits for each element, as a number from 0 to 65535";
  let description = [{
    They are the bits that `te.dropout` defines. Run-time dimensions are among those of the entry
    points.

    - (C1) `seed` has two elements.

    ```mlir
    %bits = te.random_bits %seed {stream = 1} : (tensor<2xi64>) -> tensor<8x64xf32>
    ```
  }];
  let arguments = (ins TE_Seed:$seed, DefaultValuedAttr<I64Attr, "0">:$stream);
  let results = (outs RankedTensorOf<[F32]>:$result);
}

def TE_RotateHalfOp : TE_Op<"rotate_half", [
    TE_InfersTypes, TE_Rematerializable, TE_BitExact, TE_Mapped<["getSegmentColumns"]>]> {
  let summary = "Turns pairs of columns by a right angle";
  let description = [{
    The first `rotary_dim` columns of each head form runs of `2 * distance`, whose halves `[u | v]`
    become `[-v | u]`. The other columns stay as they are.

    - (C1) `head_dim` divides the columns.
    - (C2) `2 * distance` divides `rotary_dim`, which is from 2 to `head_dim`.
    - (C3) `result` has the shape of `input`.

    ```mlir
    %y = te.rotate_half %x {head_dim = 32, rotary_dim = 32, distance = 16}
        : (tensor<8x64xbf16>) -> tensor<8x64xbf16>
    ```
  }];
  let arguments = (ins TE_FloatTensor:$input, I64Attr:$head_dim, I64Attr:$rotary_dim,
                       I64Attr:$distance);
  let results = (outs TE_FloatTensor:$result);
}

def TE_GatherRowsOp : TE_Op<"gather_rows", [
    TE_InfersTypes, TE_Rematerializable, TE_BitExact, TE_Mapped<>]> {
  let summary = "The rows of a table that indices name, as in an embedding";
  let description = [{
    An index that names no row is an error at run time, as `te.check_indices` describes.

    - (C1) `table` has two dimensions of fixed sizes.
    - (C2) `result` has the shape of `indices`, followed by the columns of `table`.

    ```mlir
    %x = te.gather_rows %embedding, %tokens
        : (tensor<1000x64xbf16>, tensor<2x8xi32>) -> tensor<2x8x64xbf16>
    ```
  }];
  let arguments = (ins TE_FloatTensor:$table, TE_IndexTensor:$indices);
  let results = (outs TE_FloatTensor:$result);
}

def TE_ScatterAddRowsOp : TE_Op<"scatter_add_rows", [
    TE_InfersTypes, TE_BitExact, TE_OpaqueDimensions]> {
  let summary = "Adds each row to the row of a table that its index names";
  let description = [{
    The table has `rows` rows, and starts from zeros. Each sum is taken in FP32 in the order of the
    indices, so every run gives the same bits. This and `te.gather_rows` are each other's gradient,
    and ask the same of `indices`.

    - (C1) `updates` has the shape of `indices`, followed by its columns.
    - (C2) `result` has `rows` rows and those columns.

    ```mlir
    %table = te.scatter_add_rows %grad, %tokens {rows = 1000}
        : (tensor<2x8x64xbf16>, tensor<2x8xi32>) -> tensor<1000x64xf32>
    ```
  }];
  let arguments = (ins TE_FloatTensor:$updates, TE_IndexTensor:$indices, I64Attr:$rows);
  let results = (outs TE_FloatTensor:$result);
}

def TE_StopGradientOp : TE_Op<"stop_gradient", [
    SameOperandsAndResultType, TE_Composite<>, TE_MovesData, TE_BitExact, TE_Mapped<>]> {
  let summary = "The same values, through which no gradient passes";
  let description = [{
    ```mlir
    %shift = te.stop_gradient %largest : (tensor<8x1xf32>) -> tensor<8x1xf32>
    ```
  }];
  let arguments = (ins TE_FloatTensor:$input);
  let results = (outs TE_FloatTensor:$result);
}

#endif // TE_PRIMITIVES_TD
