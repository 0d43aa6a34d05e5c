#ifndef TE_KERNEL_BASE_TD
#define TE_KERNEL_BASE_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"

def Kernel_Dialect : Dialect {
  let name = "te_kernel";
  let cppNamespace = "::mlir::te::kernel";
  let summary = "Fused tile programs";
  let description = [{
    A kernel is one launch, made of tile programs that run side by side. A tile program's body says
    what is computed over a matrix of rows and columns, in FP32; its schedule says how threads share
    that work. Sizes that vary are affine maps whose symbols are the program's run-time dimensions.

    This dialect is the compiler's own, and may change in any release, as may the attributes with its
    prefix through which the passes leave notes for one another.
  }];
  let dependentDialects = ["::mlir::te::TEDialect"];
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
}

class Kernel_Op<string mnemonic, list<Trait> traits = []> : Op<Kernel_Dialect, mnemonic, traits>;

// Bit 0 is set for what varies from row to row, and bit 1 from column to column.
def Kernel_Variation : I32Enum<"Variation", "the directions in which a value varies", [
    I32EnumCase<"Uniform", 0, "uniform">, I32EnumCase<"PerRow", 1, "per_row">,
    I32EnumCase<"PerColumn", 2, "per_column">, I32EnumCase<"Full", 3, "full">]> {
  let cppNamespace = "::mlir::te::kernel";
}

// Each is the function of that name in the device library's math.cuh.
def Kernel_Function : I32Enum<"Function", "elementwise function", [
    I32EnumCase<"Add", 0, "add">, I32EnumCase<"Sub", 1, "sub">, I32EnumCase<"Mul", 2, "mul">,
    I32EnumCase<"Div", 3, "div">, I32EnumCase<"Fma", 4, "fma">, I32EnumCase<"Min", 5, "min">,
    I32EnumCase<"Max", 6, "max">, I32EnumCase<"Abs", 7, "abs">, I32EnumCase<"Exp", 8, "exp">,
    I32EnumCase<"Sigmoid", 9, "sigmoid">, I32EnumCase<"Tanh", 10, "tanh">,
    I32EnumCase<"Erf", 11, "erf">, I32EnumCase<"Rsqrt", 12, "rsqrt">,
    I32EnumCase<"Sin", 13, "sin">, I32EnumCase<"Cos", 14, "cos">,
    I32EnumCase<"IfGreater", 15, "if_greater">,
    I32EnumCase<"PowerOfTwoQuotient", 16, "power_of_two_quotient">,
    I32EnumCase<"CeilToPowerOfTwo", 17, "ceil_to_power_of_two">,
    I32EnumCase<"RoundAtRandom", 18, "round_at_random">,
    I32EnumCase<"InvertPowerOfTwo", 19, "invert_power_of_two">,
    I32EnumCase<"DelayedScale", 20, "delayed_scale">,
    I32EnumCase<"NanForInfinity", 21, "nan_for_infinity">,
    I32EnumCase<"Neg", 22, "neg">, I32EnumCase<"Minimum", 23, "minimum">,
    I32EnumCase<"Maximum", 24, "maximum">, I32EnumCase<"Sqrt", 25, "sqrt">,
    I32EnumCase<"Log", 26, "log">, I32EnumCase<"Log1p", 27, "log1p">, I32EnumCase<"Pow", 28, "pow">,
    I32EnumCase<"QuickDiv", 29, "quick_div">, I32EnumCase<"QuickTanh", 30, "quick_tanh">,
    I32EnumCase<"Select", 31, "select">, I32EnumCase<"AddI", 32, "add_i32">,
    I32EnumCase<"SubI", 33, "sub_i32">, I32EnumCase<"MulI", 34, "mul_i32">,
    I32EnumCase<"MinI", 35, "min_i32">, I32EnumCase<"MaxI", 36, "max_i32">,
    I32EnumCase<"And", 37, "and_bits">, I32EnumCase<"Or", 38, "or_bits">,
    I32EnumCase<"Xor", 39, "xor_bits">, I32EnumCase<"FromI32", 40, "from_i32">,
    I32EnumCase<"FromU32", 41, "from_u32">, I32EnumCase<"QuickSin", 42, "quick_sin">,
    I32EnumCase<"QuickCos", 43, "quick_cos">]> {
  let cppNamespace = "::mlir::te::kernel";
}
def Kernel_FunctionAttr : EnumAttr<Kernel_Dialect, Kernel_Function, "function">;

// Each is the enumerator of that name in the device library's block_scales.cuh.
def Kernel_Order : I32Enum<"Order", "order of an array with one entry for each block", [
    I32EnumCase<"Compact", 0, "compact">, I32EnumCase<"Swizzled", 1, "swizzled">,
    I32EnumCase<"SwizzledTransposed", 2, "swizzled_transposed">]> {
  let cppNamespace = "::mlir::te::kernel";
}

// Each is the enumerator of that name in the device library's problem.cuh.
def Kernel_Scaling : I32Enum<"Scaling", "the scales of a product's operands", [
    I32EnumCase<"None", 0, "none">, I32EnumCase<"Tensor", 1, "tensor">,
    I32EnumCase<"RowsByBlocks", 2, "rows_by_blocks">,
    I32EnumCase<"RowsByRows", 3, "rows_by_rows">, I32EnumCase<"Mxfp8", 4, "mxfp8">,
    I32EnumCase<"Nvfp4", 5, "nvfp4">]> {
  let cppNamespace = "::mlir::te::kernel";
}
def Kernel_ScalingAttr : EnumAttr<Kernel_Dialect, Kernel_Scaling, "scaling">;

def Kernel_Grouping : I32Enum<"Grouping", "the dimension of a product that groups divide", [
    I32EnumCase<"None", 0, "none">, I32EnumCase<"Rows", 1, "rows">,
    I32EnumCase<"K", 2, "k">]> {
  let cppNamespace = "::mlir::te::kernel";
}
def Kernel_GroupingAttr : EnumAttr<Kernel_Dialect, Kernel_Grouping, "grouping">;

def Kernel_ScaleArrayAttr : AttrDef<Kernel_Dialect, "ScaleArray"> {
  let mnemonic = "scale_array";
  let summary = "An array with one entry for each block of a tensor";
  let description = [{
    Blocks have `rows` by `columns` elements, and the tile program starts at `row` and `column` of
    the tensor. With `strides` `(a, b)`, the entry of block `(i, j)` is at `offset + i * a + j * b`
    in `compact` order. In `swizzled` order it is in the tile at `offset + i / 128 * a + j / 4 * b`,
    where `swizzled_transposed` exchanges `i` and `j`.
  }];
  let parameters = (ins EnumParameter<Kernel_Order>:$order, "int64_t":$rows, "int64_t":$columns,
                        "::mlir::AffineMapAttr":$strides, DefaultValuedParameter<"int64_t", "0">:$row,
                        DefaultValuedParameter<"int64_t", "0">:$column,
                        DefaultValuedParameter<"int64_t", "0">:$offset);
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    /// The same array, as seen from the transposed tensor.
    ScaleArrayAttr transpose() const;
  }];
}

def Kernel_ColumnMapAttr : AttrDef<Kernel_Dialect, "ColumnMap"> {
  let mnemonic = "column_map";
  let summary = "Which column of a narrower value each column of a tile program reads";
  let description = [{
    Column `c` reads column `(first + c) / repeat`, modulo `period` unless that is 0.
  }];
  let parameters = (ins "int64_t":$first, "int64_t":$repeat, "int64_t":$period);
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
}

def Kernel_GatherAttr : AttrDef<Kernel_Dialect, "Gather"> {
  let mnemonic = "gather";
  let summary = "How a list of sources picks the rows of a matrix";
  let description = [{
    Row `r` of the tile program is row `sources[row + r] / copies` of the matrix, which has `rows`
    rows. A source that names none of them gives the last.
  }];
  let parameters = (ins "::mlir::AffineMapAttr":$rows, "int64_t":$copies,
                        DefaultValuedParameter<"int64_t", "0">:$row);
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
}

def Kernel_BufferType : TypeDef<Kernel_Dialect, "Buffer"> {
  let mnemonic = "buffer";
  let summary = "A pointer to device memory, aligned to 16 bytes";
  let parameters = (ins "::mlir::Type":$element_type);
  let builders = [
    TypeBuilderWithInferredContext<(ins "::mlir::Type":$elementType), [{
      return $_get(elementType.getContext(), elementType);
    }]>
  ];
  let assemblyFormat = "`<` $element_type `>`";
}

def Kernel_IndexBuffer
    : Type<And<[Kernel_BufferType.predicate,
                CPred<"::llvm::cast<BufferType>($_self).getElementType().isInteger(32)">]>,
           "a buffer of 32-bit integers", "::mlir::te::kernel::BufferType">,
      BuildableType<"BufferType::get($_builder.getI32Type())">;

def Kernel_TileType : TypeDef<Kernel_Dialect, "Tile"> {
  let mnemonic = "tile";
  let summary = "An FP32 value at each row and column of a tile program";
  let description = [{
    An integer is held as its 32 bits, and a boolean as the integer 0 or 1.
  }];
  let parameters = (ins EnumParameter<Kernel_Variation>:$variation);
  let assemblyFormat = "`<` $variation `>`";
  let extraClassDeclaration = [{
    static TileType getVarying(::mlir::MLIRContext *context, bool byRow, bool byColumn) {
      return get(context, Variation(unsigned(byRow) | unsigned(byColumn) << 1));
    }
    bool variesByRow() const { return unsigned(getVariation()) & 1; }
    bool variesByColumn() const { return unsigned(getVariation()) & 2; }
  }];
}

def Kernel_TensorMapAttr : AttrDef<Kernel_Dialect, "TensorMap"> {
  let mnemonic = "tensor_map";
  let summary = "How TMA sees a buffer";
  let description = [{
    The matrix starts `offset` elements into the buffer, and has `rows` rows of `columns` elements
    that are `pitch` apart. It is copied in swizzled boxes of `box_rows` rows of 128 bytes. A
    `sliding` map has a layer of one box's height at each row, so that TMA can fill in zeros
    before any of them. A kernel can add to a map of FP32 numbers.
  }];
  let parameters = (ins "int64_t":$offset, "::mlir::AffineMapAttr":$rows, "int64_t":$columns,
                        "int64_t":$pitch, "int64_t":$box_rows,
                        DefaultValuedParameter<"bool", "false">:$sliding);
  let assemblyFormat = "`<` struct(params) `>`";
}

def Kernel_ScheduleAttr : AttrDef<Kernel_Dialect, "Schedule"> {
  let mnemonic = "schedule";
  let summary = "How a tile program's matrix is shared out among CTAs and threads";
  let description = [{
    A CTA takes `tile_rows` rows, or all of them if that is 0, and `segments_per_cta` segments of
    `segment_columns` columns. `threads_per_row` threads share a segment of a row, each holding
    vectors of eight columns, and `row_teams` such teams stand one below the other. A thread holds
    `rows_per_thread` rows at a time and steps down the tile, loading `prefetch` steps ahead: one
    into registers, more into shared memory. `occupancy` CTAs are to fit on a multiprocessor, which
    limits their registers. With `reversed`, the last rows go first.

    With more than one of `chunks`, the threads hold only that part of a segment at a time. They loop
    over the chunks once for each reduction that needs the one before it, and load them again.
  }];
  let parameters = (ins "int64_t":$tile_rows, "int64_t":$segment_columns,
                        "int64_t":$segments_per_cta, "int64_t":$threads_per_row,
                        "int64_t":$row_teams, "int64_t":$rows_per_thread, "int64_t":$prefetch,
                        "int64_t":$occupancy, DefaultValuedParameter<"bool", "false">:$reversed,
                        DefaultValuedParameter<"int64_t", "1">:$chunks);
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    static constexpr int64_t kVectorColumns = 8;
    int64_t getThreads() const { return getThreadsPerRow() * getSegmentsPerCta() * getRowTeams(); }
    int64_t getVectors() const {
      return llvm::divideCeil(getSegmentColumns(), getChunks() * getThreadsPerRow() * kVectorColumns);
    }
    ScheduleAttr withResources(int64_t prefetch, int64_t occupancy) const {
      return get(getContext(), getTileRows(), getSegmentColumns(), getSegmentsPerCta(),
                 getThreadsPerRow(), getRowTeams(), getRowsPerThread(), prefetch, occupancy,
                 getReversed(), getChunks());
    }
    int64_t getStepRows() const { return getRowTeams() * getRowsPerThread(); }
    /// The columns that a CTA's threads hold, used or not.
    int64_t getSlots() const {
      return getSegmentsPerCta() * getThreadsPerRow() * getVectors() * kVectorColumns;
    }
  }];
}

#endif // TE_KERNEL_BASE_TD
