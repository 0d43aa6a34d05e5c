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

    - (C1) Codes are `f8E4M3FN`, `f8E5M2` or `f4E2M1FN`, and have at least one dimension.
    - (C2) A block has two positive sizes: its rows and its columns.
    - (C3) A block is square, or a line along `direction`.
    - (C4) Block scales are `f32`, `f8E8M0FNU` or `f8E4M3FN`; a tensor's single scale is `f32`.
    - (C5) 4-bit codes, and no others, have `f8E4M3FN` block scales.
    - (C6) Blocks are 128 long under `f32` scales, 16 under `f8E4M3FN`, and 32 under `f8E8M0FNU`.
    - (C7) Only 8-bit scales are swizzled.

    ```mlir
    !te.quantized<tensor<256x768xf8E4M3FN>, rowwise>
    !te.quantized<tensor<256x768xf8E4M3FN>, rowwise, 128x128xf32>
    !te.quantized<tensor<256x768xf8E4M3FN>, columnwise, 32x1xf8E8M0FNU>
    !te.quantized<tensor<256x768xf4E2M1FN>, rowwise, 1x16xf8E4M3FN, swizzled>
    ```
  }];
  let parameters = (ins "::mlir::RankedTensorType":$codes,
                        EnumParameter<TE_Direction>:$direction,
                        OptionalArrayRefParameter<"int64_t">:$block,
                        "::mlir::Type":$scale_type,
                        "bool":$swizzled);
  let builders = [
    TypeBuilderWithInferredContext<(ins "::mlir::RankedTensorType":$codes,
                                        "::mlir::te::Direction":$direction), [{
      return $_get(codes.getContext(), codes, direction, ::llvm::ArrayRef<int64_t>(),
                   ::mlir::Float32Type::get(codes.getContext()), false);
    }]>,
    TypeBuilderWithInferredContext<(ins "::mlir::RankedTensorType":$codes,
                                        "::mlir::te::Direction":$direction,
                                        "::llvm::ArrayRef<int64_t>":$block,
                                        "::mlir::Type":$scaleType), [{
      return $_get(codes.getContext(), codes, direction, block, scaleType, false);
    }]>
  ];
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    bool isPerTensor() const { return getBlock().empty(); }
    bool isColumnwise() const { return getDirection() == Direction::Columnwise; }
    bool isFp4() const { return ::llvm::isa<Float4E2M1FNType>(getCodes().getElementType()); }

    /// These four need block scales. The length is that along the direction.
    int64_t getBlockRows() const { return getBlock()[0]; }
    int64_t getBlockColumns() const { return getBlock()[1]; }
    int64_t getBlockLength() const { return getBlock()[isColumnwise() ? 0 : 1]; }
    bool hasSquareBlocks() const { return getBlockRows() == getBlockColumns(); }

    QuantizedType withCodes(RankedTensorType codes) const {
      return get(getContext(), codes, getDirection(), getBlock(), getScaleType(), getSwizzled());
    }
    QuantizedType withSwizzled(bool swizzled) const {
      return get(getContext(), getCodes(), getDirection(), getBlock(), getScaleType(), swizzled);
    }
  }];
}

def TE_FloatTensor : RankedTensorOf<[BF16, F16, F32]>;
def TE_Scalar : 0DTensorOf<[F32]>;
def TE_IndexTensor : RankedTensorOf<[I32]>;
def TE_Seed : 1DTensorOf<[I64]>;
def TE_Counts : 1DTensorOf<[I64]>;
def TE_Scales : 1DTensorOf<[F32]>;
def TE_History : 2DTensorOf<[F32]>;
def TE_FloatOrQuantized : AnyTypeOf<[TE_FloatTensor, TE_QuantizedType]>;

#endif // TE_TYPES_TD
