#ifndef TE_DATA_OPS_TD
#define TE_DATA_OPS_TD

include "dialects/te/OpBase.td"

def TE_ConvertOp : TE_Op<"convert", [TE_Composite<>, TE_Mapped<>, TE_MovesData, TE_BitExact]> {
  let summary = "Rounds to another element type, to nearest even";
  let description = [{
    - (C1) `result` has the shape of `input`.

    ```mlir
    %y = te.convert %x : (tensor<8x64xf32>) -> tensor<8x64xbf16>
    ```
  }];
  let arguments = (ins TE_FloatTensor:$input);
  let results = (outs TE_FloatTensor:$result);
  let hasFolder = 1;
}

def TE_CopyOp : TE_Op<"copy", [TE_Composite<>, TE_Mapped<>, TE_MovesData, TE_BitExact]> {
  let summary = "The same values, in dense memory of their own";
  let description = [{
    - (C1) `result` has the type of `input`.

    ```mlir
    %y = te.copy %x : (tensor<8x64xbf16>) -> tensor<8x64xbf16>
    ```
  }];
  let arguments = (ins TE_FloatTensor:$input);
  let results = (outs TE_FloatTensor:$result);
}

def TE_ZerosOp : TE_Op<"zeros", [TE_Composite<>, TE_MovesData, TE_BitExact, TE_NoGradient]> {
  let summary = "A tensor of zeros";
  let description = [{
    Its run-time dimensions are among those of the entry points.

    ```mlir
    %zeros = te.zeros : tensor<8x64xbf16>
    ```
  }];
  let results = (outs TE_FloatTensor:$result);
  let assemblyFormat = "attr-dict `:` type($result)";
}

def TE_SliceOp : TE_Op<"slice", [TE_ViewLike, TE_MovesData, TE_BitExact, TE_OpaqueDimensions]> {
  let summary = "A range of one dimension";
  let description = [{
    `axis` is the last dimension, or the first of a tensor whose sizes are all fixed. The result's
    type gives the length. A quantized tensor is sliced only across its direction.

    - (C1) `axis` is one of those two.
    - (C2) `result` differs from `input` only in the size of `axis`.
    - (C3) The range lies inside `input`.
    - (C4) A rowwise tensor keeps its columns, and a columnwise one its rows. Neither is grouped.
    - (C5) The range starts where a block of scales does.

    ```mlir
    %right_half = te.slice %x axis 1 from 32 : (tensor<8x64xbf16>) -> tensor<8x32xbf16>
    ```
  }];
  let arguments = (ins TE_FloatOrQuantized:$input, I64Attr:$axis, I64Attr:$offset);
  let results = (outs TE_FloatOrQuantized:$result);
  let assemblyFormat = "$input `axis` $axis `from` $offset" # types;
  let hasFolder = 1;
}

def TE_ConcatOp : TE_Op<"concat", [TE_Mapped<>, TE_MovesData, TE_BitExact]> {
  let summary = "Joins tensors along one dimension";
  let description = [{
    `axis` is the last dimension, or the first of tensors whose sizes are all fixed.

    - (C1) There is at least one input.
    - (C2) `axis` is one of those two.
    - (C3) Each input differs from `result` only in the size of `axis`.
    - (C4) Their sizes along `axis` add up to that of `result`.

    ```mlir
    %joined = te.concat %gate, %up axis 1
        : (tensor<8x64xbf16>, tensor<8x64xbf16>) -> tensor<8x128xbf16>
    ```
  }];
  let arguments = (ins Variadic<TE_FloatTensor>:$inputs, I64Attr:$axis);
  let results = (outs TE_FloatTensor:$result);
  let assemblyFormat = "$inputs `axis` $axis" # types;
  let hasFolder = 1;
}

def TE_ReshapeOp : TE_Op<"reshape", [TE_ViewLike, TE_MovesData, TE_BitExact, TE_OpaqueDimensions]> {
  let summary = "The same elements in the same order, under another shape";
  let description = [{
    - (C1) `result` has the element type of `input`.
    - (C2) It has the same run-time dimensions, and the same product of fixed sizes.

    ```mlir
    %heads = te.reshape %x : (tensor<8x64xbf16>) -> tensor<8x4x16xbf16>
    ```
  }];
  let arguments = (ins TE_PlainTensor:$input);
  let results = (outs TE_PlainTensor:$result);
  let hasFolder = 1;
}

def TE_TransposeOp : TE_Op<"transpose", [TE_MovesData, TE_BitExact, TE_OpaqueDimensions]> {
  let summary = "Reorders dimensions";
  let description = [{
    Dimension `i` of the result is dimension `permutation[i]` of the input.

    - (C1) `permutation` lists each dimension of `input` once.
    - (C2) `result` has the permuted shape and the element type of `input`.

    ```mlir
    %y = te.transpose %x [1, 0] : (tensor<8x64xbf16>) -> tensor<64x8xbf16>
    ```
  }];
  let arguments = (ins TE_FloatTensor:$input, DenseI64ArrayAttr:$permutation);
  let results = (outs TE_FloatTensor:$result);
  let assemblyFormat = "$input $permutation" # types;
  let hasFolder = 1;
}

#endif // TE_DATA_OPS_TD
