#ifndef TE_DIALECT_TD
#define TE_DIALECT_TD

include "mlir/IR/OpBase.td"

def TE_Dialect : Dialect {
  let name = "te";
  let cppNamespace = "::mlir::te";
  let summary = "Transformer layers, their gradients and their low-precision casts";
  let description = [{
    Most ops see a tensor as a matrix: its last dimension gives the columns, and all the others
    together the rows. Heads lie side by side along the columns. Arithmetic is FP32, rounded once
    to the element type of the result, so every rounding of a program can be read off its types.

    Besides its own constraints, every op has these:

    - (G1) Each `?` has a name and a bound in the tensor's `#te.dims`, its only possible encoding.
    - (G2) Fixed sizes are positive, and a tensor at its bounds is within the [limits](../limits.md) on
      elements, sizes and rank.
    - (G3) A tensor of floats or codes has a last dimension, of fixed size. Scalars are exempt
      where an op names them and in `te.convert`, `te.add` and `te.zeros`. So is `log_sum_exp`, and so
      are the tensors of `te.map`, `te.constant`, `te.copy`, `te.reshape`, `te.stop_gradient` and a
      `scalar` `te.reduce`.
    - (G4) An op that makes or takes a quantized value with `groups G` has a `groups` operand, and a
      `groups` operand fits the rows and the number of groups of what it cuts.
    - (G5) An amax or a scale is a scalar, or for a grouped tensor has an element for each group.
    - (G6) An attribute is the op's own, or has the prefix of another dialect. Any op may also
      have a `te.label = "softmax"`, by which reports and the names of kernels call it.

    The *primitives* are `te.map`, `te.reduce`, `te.constant`, `te.iota`, `te.random_bits`,
    `te.rotate_half`, `te.gather_rows` and `te.scatter_add_rows`. Norms, activations and the like are
    *composites*, which `te-decompose` lowers to primitives.

    A function is an [entry point](../compiling.md#entry-points) if it is `@forward`, `@backward`,
    `@update_scales` or `@quantize_weights`, or has the attribute `te.entry`. Any other is private,
    and its calls are inlined. The arguments and results of entry points take these attributes:

    | Attribute | On | Meaning |
    | --- | --- | --- |
    | `te.name = "x"` | any | The caller's name for it; `argN` or `resultN` by default. |
    | `te.role = #te.role<parameter>` | any | What it is to the caller; `input` or `output` by default. |
    | `te.frozen` | an input or parameter | No gradient is wanted. |
    | `te.initial = 1.0 : f32` | a state argument | The value it starts from; zero by default. |
    | `te.slots = ["a", "b"]` | a state argument | A name for each index of its first dimension. |
    | `te.sharding = [#te.split<...>]` | a tensor | How a rank's part is cut from the whole, outermost first. |
    | `te.fp8_result = "fc"` | a result or input | It, or its gradient, is returned quantized, as that layer casts. |

    Values of one name are one tensor, with one role and type. A result with the name of an argument
    updates it in place; its role is `state`, `parameter` or `gradient`. Only an entry point with
    `te.entry` takes a `gradient`.

    Programs that each compute a part of a block can share its state of delayed scaling. Each module
    then lists the block's layers, as in `te.slot_layers = ["qkv", "proj"]`. Those layers get the first
    slots, in that order. One that is not a delayed layer of the program has the recipe of the first
    that is.

    A module that `te-cut-at-amaxes` has made has `te.segment_of`, and a step between `te-autodiff` and
    `te-split-step` has `te.backward` and `te.repeated`. These are internal. Any other attribute with
    this prefix is an error.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect", "::mlir::math::MathDialect"];
  let hasOperationAttrVerify = 1;
  let hasRegionArgAttrVerify = 1;
  let hasRegionResultAttrVerify = 1;
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
  let extraClassDeclaration = [{
    void registerAttributesAndTypes();
  }];
}

#endif // TE_DIALECT_TD
