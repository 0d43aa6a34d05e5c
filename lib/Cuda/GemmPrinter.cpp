// Prints a kernel with a te_kernel.mainloop as a call of te::gemm or te::mma_sync::gemm, with its
// tile programs as the epilogue.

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
  std::string members;
  auto addType = [&](StringRef name, Type type) {
    members += formatv("  using {0} = {1};\n", name, spellType(type));
  };
  auto add = [&](StringRef name, auto value) {
    members += formatv("  static constexpr auto {0} = {1};\n", name, value);
  };
  addType("A", gemm.getA().getType().getElementType());
  addType("B", gemm.getB().getType().getElementType());
  addType("Bias", gemm.getBias() ? gemm.getBias().getType().getElementType() : gemm.getFormat());
  addType("Result", gemm.getFormat());
  add("kScaling", "te::Scaling::" + stringifyScaling(gemm.getScaling()).str());
  add("kGrouping", "te::Grouping::" + stringifyGrouping(gemm.getGrouping()).str());
  add("kGroups", gemm.getGroups());
  add("kATransposed", gemm.getATransposed());
  add("kBTransposed", gemm.getBTransposed());
  add("kSplit", gemm.getSplit());
  add("kHasBias", bool(gemm.getBias()));
  add("kHasAlpha", bool(gemm.getAlpha()));
  TilingAttr tiling = gemm.getTiling();
  add("kTileColumns", tiling.getColumns());
  add("kStages", tiling.getStages());
  add("kCluster", tiling.getCluster());
  add("kRasterGroup", tiling.getRasterGroup());
  add("kEpilogueThreads", tiling.getThreads());
  if (gemm.getMmaSync()) {
    auto toBytes = [&](int64_t count) {
      return getPackedBytes(gemm.getA().getType().getElementType(), count);
    };
    for (auto [name, pitch] :
         llvm::zip(std::array{"kAPitchBytes", "kBPitchBytes"}, gemm.getPitches().getResults()))
      add(name, toBytes(cast<AffineConstantExpr>(pitch).getValue()));
    add("kBGroupBytes",
        std::to_string(toBytes(gemm.getGroupStrides() ? gemm.getGroupStrides()->front() : 0)) +
            "ll");
    add("kAUngrouped", gemm.getAUngrouped());
  } else {
    add("kMathRegisters", tiling.getRegisters());
  }
  add("kEpilogueBytes", gemm.getEpilogueBytes());
  add("kSharedBytes", gemm.getSharedBytes());
  return formatv("struct Gemm {{\n{0}  using Panels = te::Panels<kTileColumns, {1}>;\n};\n\n",
                 members, llvm::join(panels, ", "));
}

/// Of the only cast that `gemm` rehearses, if that has a slot for each group of rows.
static LoadOp findScalesOfGroups(MainloopOp gemm) {
  auto rehearsals = gemm.getKernel().getRehearsals();
  auto buffers = llvm::map_range(rehearsals, [](RehearseOp op) { return op.getBuffer(); });
  if (gemm.getGrouping() != Grouping::Rows || rehearsals.empty() || !llvm::all_equal(buffers) ||
      rehearsals.front().getGroupStride() == 0)
    return nullptr;
  return rehearsals.front().getScale().getDefiningOp<LoadOp>();
}

/// The fields of te::Problem.
static std::string spellProblem(MainloopOp gemm) {
  auto spellInt = [](AffineExpr size) { return "int(" + spellSize(size) + ")"; };
  // The operands after `a` and `b`, and after any 8-bit scales, are taken in their order.
  unsigned next = gemm.hasByteScales() ? 4 : 2;
  bool hasFloatScales = gemm.getScales().size() > next - 2;
  auto spellNext = [&](bool exists) -> std::string {
    if (!exists)
      return "nullptr";
    unsigned operand = next++;
    return formatv("{0} + {1}", spellArgument(gemm->getOperand(operand)),
                   gemm.getOffsets()[operand]);
  };
  auto fields = llvm::map_to_vector(gemm.getSizes().getResults(), spellInt);
  for (unsigned operand : {2, 3}) {
    std::string pitch =
        gemm.hasBlockScales() ? spellInt(gemm.getPitches().getResult(operand)) : "0";
    int64_t stride = operand == 3 && gemm.getGroupStrides() ? gemm.getGroupStrides()->back() : 0;
    fields.push_back(formatv("{{{0}, {1}, {2}}", spellNext(hasFloatScales), pitch, stride));
  }
  for (Value operand : std::array<Value, 3>{gemm.getBias(), gemm.getAlpha(), gemm.getTable()})
    fields.push_back(spellNext(bool(operand)));
  fields.push_back(gemm.getCounter() ? spellArgument(gemm.getCounter()) : "nullptr");
  if (LoadOp scales = findScalesOfGroups(gemm))
    fields.push_back(formatv("is_rehearsal ? {0} + {1} : nullptr",
                             spellArgument(scales.getBuffer()), scales.getOffset()));
  return llvm::join(fields, ", ");
}

/// The te::mma_sync::Source of `a` or `b`.
static std::string spellSource(MainloopOp gemm, unsigned operand) {
  auto spell = [&](unsigned index) -> std::string {
    return formatv("te::locate({0}, {1})", spellArgument(gemm->getOperand(index)),
                   gemm.getOffsets()[index]);
  };
  return formatv("{{{0}, {1}}", spell(operand),
                 gemm.hasBlockScales() ? spell(2 + operand) : "nullptr");
}

std::string cuda::printGemmKernel(MainloopOp gemm, StringRef parameters) {
  KernelText text;
  std::string prologue, epilogue, slots = spellSlots(gemm.getKernel());
  SmallVector<std::string> panels;
  for (auto [index, tileProgram] : llvm::enumerate(gemm.getKernel().getOps<TileProgramOp>())) {
    if (!slots.empty()) {
      text.body += "  if (is_rehearsal) {\n";
      printRehearsal(tileProgram, index, text);
      text.body += "    return;\n  }\n";
    }
    std::string schedule = printTileProgram(tileProgram, index, text);
    std::string body = "[&](te::u32 cta) {\n" + std::exchange(text.body, {}) + "  });\n";
    SmallVector<int64_t, 2> columns = getAccumulatorColumns(tileProgram);
    if (columns.empty()) {
      prologue += formatv("  te::for_each_cta({0}, {1}", spellSize(tileProgram.getCtas()), body);
      continue;
    }
    epilogue += formatv("  accumulator.for_each_cta<{0}, te::Tile<{1}>, {2}>({3}", panels.size(),
                        schedule, tileProgram.getGroups().has_value(), body);
    panels.push_back(formatv("te::Panel<{0}, {1:$[, ]}>", tileProgram.getColumns(),
                             llvm::make_range(columns.begin(), columns.end())));
  }

  std::string mode, hasWork = "true";
  if (Value marked = gemm.getKernel().getRehearsalMark()) {
    mode = formatv("  const bool is_rehearsal = mark != {0};\n", spellArgument(marked));
    hasWork = "!is_rehearsal || te::start_rehearsal(" + slots + ")";
  }
  std::string lambdas = formatv("[&] {{ return {0}; }, [&] {{\n{1}"
                                "  }, [&](const te::Accumulator<Gemm> &accumulator) {{\n{2}  });\n",
                                hasWork, prologue, epilogue);
  text.headers.insert(gemm.getMmaSync() ? "gemm/mma_sync.cuh" : "gemm/gemm.cuh");
  text.declarations.insert(0, declareGemm(gemm, panels));
  std::string problem =
      formatv("{0}  const te::Problem<Gemm> problem = {{{1}};\n", mode, spellProblem(gemm));
  StringRef name = gemm.getKernel().getSymName();
  if (gemm.getMmaSync())
    return formatv("{0}TE_KERNEL({1}, {2}) {3}(\n    {4}) {{\n"
                   "  const te::mma_sync::Source a = {5}, b = {6};\n"
                   "{7}  te::mma_sync::gemm(a, b, problem, {8}}\n",
                   spellPreamble(text), gemm.getThreads(), gemm.getKernel().getOccupancy(), name,
                   parameters, spellSource(gemm, 0), spellSource(gemm, 1), problem, lambdas);
  TilingAttr tiling = gemm.getTiling();
  return formatv("#define TE_EPILOGUE_THREADS {0}\n\n"
                 "{1}TE_GEMM_KERNEL({2}, {3}) {4}(\n    {5},\n"
                 "    TE_TENSOR_MAP a,\n    TE_TENSOR_MAP b) {{\n"
                 "{6}  te::gemm(a, b, problem, {7}}\n\n"
                 "#undef TE_EPILOGUE_THREADS\n",
                 tiling.getThreads(), spellPreamble(text), tiling.getCtaThreads(),
                 tiling.getCluster(), name, parameters, problem, lambdas);
}
