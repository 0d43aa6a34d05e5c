#ifndef TE_DATA_OPS_TD
#define TE_DATA_OPS_TD

include "dialects/te/OpBase.td"

def TE_ConvertOp : TE_Op<"convert"> {
  let summary = "Rounds to another element type, to nearest even";
  let arguments = (ins TE_FloatTensor:$input);
  let results = (outs TE_FloatTensor:$result);
}

def TE_CopyOp : TE_Op<"copy"> {
  let summary = "The same values, in dense memory of their own";
  let arguments = (ins TE_FloatTensor:$input);
  let results = (outs TE_FloatTensor:$result);
}

def TE_ZerosOp : TE_Op<"zeros"> {
  let summary = "A tensor of zeros";
  let results = (outs TE_FloatTensor:$result);
  let assemblyFormat = "attr-dict `:` type($result)";
}

def TE_SliceOp : TE_Op<"slice"> {
  let summary = "A range of one dimension";
  let description = [{
    `axis` is the last dimension, or the first of a tensor whose sizes are all fixed. The result's
    type gives the length. A quantized tensor is sliced only across its direction.
  }];
  let arguments = (ins TE_FloatOrQuantized:$input, I64Attr:$axis, I64Attr:$offset);
  let results = (outs TE_FloatOrQuantized:$result);
  let assemblyFormat = "$input `axis` $axis `from` $offset" # types;
}

def TE_ConcatOp : TE_Op<"concat"> {
  let summary = "Joins tensors along one dimension";
  let description = [{
    `axis` is the last dimension, or the first of tensors whose sizes are all fixed.
  }];
  let arguments = (ins Variadic<TE_FloatTensor>:$inputs, I64Attr:$axis);
  let results = (outs TE_FloatTensor:$result);
  let assemblyFormat = "$inputs `axis` $axis" # types;
}

def TE_ReshapeOp : TE_Op<"reshape"> {
  let summary = "The same elements in the same order, under another shape";
  let arguments = (ins TE_FloatTensor:$input);
  let results = (outs TE_FloatTensor:$result);
}

def TE_TransposeOp : TE_Op<"transpose"> {
  let summary = "Reorders dimensions";
  let description = [{
    Dimension `i` of the result is dimension `permutation[i]` of the input.
  }];
  let arguments = (ins TE_FloatTensor:$input, DenseI64ArrayAttr:$permutation);
  let results = (outs TE_FloatTensor:$result);
  let assemblyFormat = "$input $permutation" # types;
}

#endif // TE_DATA_OPS_TD
