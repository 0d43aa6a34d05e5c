#ifndef TE_TYPES_TD
#define TE_TYPES_TD

include "dialects/te/Attributes.td"

def TE_QuantizedType : TypeDef<TE_Dialect, "Quantized"> {
  let mnemonic = "quantized";
  let summary = "Narrow codes together with the scales that decode them";
  let description = [{
    `codes` gives the element format and the shape of the tensor that was quantized. `direction`
    says which way a GEMM sums over it: `rowwise` along each row, `columnwise` down each column.
    Columnwise codes are stored transposed. One FP32 scale serves the whole tensor, unless a block
    shape, in the tensor's own rows and columns, and a scale format follow. Blocks at the edges may
    be partial. 4-bit codes also carry an FP32 amax for the whole tensor. `swizzled` scales are
    stored in the tiles that Blackwell's tensor cores read; the values are the same.

    With `groups G`, the rows are cut into that many groups by a `!te.groups`, which every op on the
    value is given. `stacked` makes a group of each index of the first dimension. Either way each
    group is quantized as a tensor of its own, and rows of no group have no codes. The value is
    stored as a matrix in which each group starts at a multiple of 128 rows. Grouped MXFP8 is never
    stored transposed, and its columnwise scales are swizzled group by group.

    - (C1) Codes are `f8E4M3FN`, `f8E5M2` or `f4E2M1FN`, and have at least one dimension.
    - (C2) A block has two positive sizes: its rows and its columns.
    - (C3) A block is square, or a line along `direction`.
    - (C4) Block scales are `f32`, `f8E8M0FNU` or `f8E4M3FN`; a tensor's single scale is `f32`.
    - (C5) 4-bit codes, and no others, have `f8E4M3FN` block scales.
    - (C6) Blocks are 128 long under `f32` scales, 16 under `f8E4M3FN`, and 32 under `f8E8M0FNU`.
    - (C7) Only 8-bit scales are swizzled.
    - (C8) The number of groups is positive. `stacked` needs three dimensions of fixed sizes.
    - (C9) Grouped 4-bit codes are not swizzled.

    ```mlir
    !te.quantized<tensor<256x768xf8E4M3FN>, rowwise>
    !te.quantized<tensor<256x768xf8E4M3FN>, rowwise, 128x128xf32>
    !te.quantized<tensor<256x768xf8E4M3FN>, columnwise, 32x1xf8E8M0FNU>
    !te.quantized<tensor<256x768xf4E2M1FN>, rowwise, 1x16xf8E4M3FN, swizzled>
    !te.quantized<tensor<256x768xf8E4M3FN>, rowwise, 1x128xf32, groups 8>
    !te.quantized<tensor<8x512x768xf8E4M3FN>, columnwise, stacked>
    ```
  }];
  let parameters = (ins "::mlir::RankedTensorType":$codes,
                        EnumParameter<TE_Direction>:$direction,
                        OptionalArrayRefParameter<"int64_t">:$block,
                        "::mlir::Type":$scale_type,
                        "bool":$swizzled,
                        "int64_t":$groups,
                        "bool":$stacked);
  let builders = [
    TypeBuilderWithInferredContext<(ins "::mlir::RankedTensorType":$codes,
                                        "::mlir::te::Direction":$direction), [{
      return $_get(codes.getContext(), codes, direction, ::llvm::ArrayRef<int64_t>(),
                   ::mlir::Float32Type::get(codes.getContext()), false, 0, false);
    }]>,
    TypeBuilderWithInferredContext<(ins "::mlir::RankedTensorType":$codes,
                                        "::mlir::te::Direction":$direction,
                                        "::llvm::ArrayRef<int64_t>":$block,
                                        "::mlir::Type":$scaleType), [{
      return $_get(codes.getContext(), codes, direction, block, scaleType, false, 0, false);
    }]>
  ];
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    bool isPerTensor() const { return getBlock().empty(); }
    bool isColumnwise() const { return getDirection() == Direction::Columnwise; }
    bool isFp4() const { return ::llvm::isa<Float4E2M1FNType>(getCodes().getElementType()); }

    bool isGrouped() const { return getGroups() != 0; }
    bool isStacked() const { return getStacked(); }
    /// Whether a table cuts the rows.
    bool isRagged() const { return isGrouped() && !isStacked(); }
    /// Whether the codes are stored with the columns first.
    bool isTransposed() const {
      return isColumnwise() && !(isGrouped() && ::llvm::isa<Float8E8M0FNUType>(getScaleType()));
    }

    /// These four need block scales. The length is that along the direction.
    int64_t getBlockRows() const { return getBlock()[0]; }
    int64_t getBlockColumns() const { return getBlock()[1]; }
    int64_t getBlockLength() const { return getBlock()[isColumnwise() ? 0 : 1]; }
    bool hasSquareBlocks() const { return getBlockRows() == getBlockColumns(); }

    QuantizedType withCodes(RankedTensorType codes) const {
      return get(getContext(), codes, getDirection(), getBlock(), getScaleType(), getSwizzled(),
                 getGroups(), getStacked());
    }
    QuantizedType withSwizzled(bool swizzled) const {
      return get(getContext(), getCodes(), getDirection(), getBlock(), getScaleType(), swizzled,
                 getGroups(), getStacked());
    }
    QuantizedType withGroups(int64_t groups, bool stacked) const {
      return get(getContext(), getCodes(), getDirection(), getBlock(), getScaleType(),
                 getSwizzled(), groups, stacked);
    }
  }];
}

def TE_GroupsType : TypeDef<TE_Dialect, "Groups"> {
  let mnemonic = "groups";
  let summary = "How the rows of a matrix are cut into groups";
  let description = [{
    The number of groups, and the shape of the rows that they lie in. Only `te.group_table` makes
    such a value, and it never leaves the program, so the groups always lie inside those rows.

    - (C1) The number of groups is positive.
    - (C2) The rows, with 128 more for each group, are fewer than 2^31.

    ```mlir
    !te.groups<8 of 4096>
    !te.groups<8 of ?x?x2, #te.dims<batch: 4, seq: 512>>
    ```
  }];
  // Only the shape of `rows` has a meaning.
  let parameters = (ins "int64_t":$count, "::mlir::RankedTensorType":$rows);
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    /// For the rows of `matrix`.
    static GroupsType forRowsOf(Type matrix, int64_t count);
    /// The number of tiles that the table has room for.
    int64_t getMaxTiles() const;
    /// The table as Groups.h lays it out.
    RankedTensorType getBufferType() const;
  }];
}

def TE_FloatTensor : RankedTensorOf<[BF16, F16, F32]>;
def TE_PlainTensor : RankedTensorOf<[BF16, F16, F32, I32, I1]>;
def TE_Scalar : 0DTensorOf<[F32]>;
// A scalar, or a vector with an element for each group.
def TE_PerGroup : TensorRankOf<[F32], [0, 1]>;
def TE_SwizzledScales : 2DTensorOf<[F8E8M0FNU]>;
def TE_ErrorFlags : 1DTensorOf<[I32]>;
def TE_IndexTensor : RankedTensorOf<[I32]>;
def TE_Seed : 1DTensorOf<[I64]>;
def TE_Counts : 1DTensorOf<[I64]>;
def TE_Scales : 1DTensorOf<[F32]>;
def TE_History : 2DTensorOf<[F32]>;
def TE_FloatOrQuantized : AnyTypeOf<[TE_FloatTensor, TE_QuantizedType]>;

#endif // TE_TYPES_TD
