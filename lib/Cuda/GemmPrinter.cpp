// Prints a kernel with a te_kernel.mainloop as a call of te::gemm, with its sections as the
// epilogue.

#include "GemmPrinter.h"

#include "Spelling.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::cuda;
using namespace mlir::te::kernel;
using llvm::formatv;

static std::string declareGemm(MainloopOp gemm, ArrayRef<std::string> panels) {
  TilingAttr tiling = gemm.getTiling();
  return formatv("struct Gemm {{\n"
                 "  using A = {0};\n  using B = {1};\n  using Result = {2};\n"
                 "  static constexpr te::Scaling kScaling = te::Scaling::{3};\n"
                 "  static constexpr bool kSplit = {4}, kHasBias = {5};\n"
                 "  static constexpr int kTileColumns = {6}, kStages = {7}, kCluster = {8}, "
                 "kStripe = {9};\n"
                 "  static constexpr int kEpilogueThreads = {10}, kMathRegisters = {11};\n"
                 "  static constexpr int kEpilogueBytes = {12}, kSharedBytes = {13};\n"
                 "  using Panels = te::Panels<kTileColumns, {14}>;\n"
                 "};\n\n",
                 spellType(gemm.getA().getType().getElementType()),
                 spellType(gemm.getB().getType().getElementType()), spellType(gemm.getFormat()),
                 stringifyScaling(gemm.getScaling()), gemm.getSplit(), bool(gemm.getBias()),
                 tiling.getColumns(), tiling.getStages(), tiling.getCluster(), tiling.getStripe(),
                 tiling.getThreads(), tiling.getRegisters(), gemm.getEpilogueBytes(),
                 gemm.getSharedBytes(), llvm::join(panels, ", "));
}

/// The fields of te::Problem.
static std::string spellProblem(MainloopOp gemm) {
  auto spellInt = [](AffineExpr size) { return "int(" + spellSize(size) + ")"; };
  auto spellStart = [&](unsigned operand) {
    return formatv("{0} + {1}", spellArgument(gemm->getOperand(operand)),
                   gemm.getOffsets()[operand])
        .str();
  };
  auto fields = llvm::map_to_vector(gemm.getSizes().getResults(), spellInt);
  for (unsigned operand : {2, 3}) {
    std::string pitch =
        gemm.hasBlockScales() ? spellInt(gemm.getPitches().getResult(operand)) : "0";
    fields.push_back(gemm.getScales().empty() ? "{}"
                                              : "{" + spellStart(operand) + ", " + pitch + "}");
  }
  fields.push_back(gemm.getBias() ? spellStart(gemm.getNumOperands() - 1) : "nullptr");
  return llvm::join(fields, ", ");
}

std::string cuda::printGemmKernel(MainloopOp gemm, StringRef parameters) {
  KernelText text;
  std::string prologue, epilogue;
  SmallVector<std::string> panels;
  for (auto [index, section] : llvm::enumerate(gemm.getKernel().getOps<SectionOp>())) {
    std::string schedule = printSection(section, index, text);
    std::string body = "[&](te::u32 block) {\n" + std::exchange(text.body, {}) + "  });\n";
    SmallVector<int64_t, 2> columns = getProductColumns(section);
    if (columns.empty()) {
      prologue += formatv("  te::for_each_block({0}, {1}", spellSize(section.getBlocks()), body);
      continue;
    }
    epilogue += formatv("  product.for_each_block<{0}, te::Tile<{1}>>({2}, {3}", panels.size(),
                        schedule, spellSize(section.getRowCount()), body);
    panels.push_back(formatv("te::Panel<{0}, {1:$[, ]}>", section.getColumns(),
                             llvm::make_range(columns.begin(), columns.end())));
  }

  TilingAttr tiling = gemm.getTiling();
  std::string source = formatv("#define TE_EPILOGUE_THREADS {0}\n\n", tiling.getThreads());
  text.headers.insert("gemm");
  for (const std::string &header : text.headers)
    source += formatv("#include \"{0}.cuh\"\n", header);
  source += formatv("\nnamespace {{\n\n{0}{1}} // namespace\n\n"
                    "TE_GEMM_KERNEL({2}, {3}) {4}(\n    {5},\n"
                    "    TE_TENSOR_MAP a,\n    TE_TENSOR_MAP b) {{\n"
                    "  const te::Problem<Gemm> problem = {{{6}};\n"
                    "  te::gemm(a, b, problem, [&] {{\n{7}"
                    "  }, [&](const te::Product<Gemm> &product) {{\n{8}  });\n}\n\n"
                    "#undef TE_EPILOGUE_THREADS\n",
                    declareGemm(gemm, panels), text.declarations, tiling.getBlockThreads(),
                    tiling.getCluster(), gemm.getKernel().getSymName(), parameters,
                    spellProblem(gemm), prologue, epilogue);
  return source;
}
