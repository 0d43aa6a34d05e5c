// Prints the skeleton of a tile program: its tile, and its loop over steps or over chunks.

#include "TileProgramPrinter.h"

#include "ChunkPasses.h"
#include "PrimitivePrinter.h"
#include "Spelling.h"
#include "dialects/kernel/BulkStores.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::cuda;
using namespace mlir::te::kernel;
using llvm::formatv;

/// In an epilogue, the GEMM sets the order of the CTAs.
static std::string spellCta(TileProgramOp tileProgram) {
  bool gathers = llvm::any_of(tileProgram.getOps<LoadOp>(),
                              [](LoadOp load) { return bool(load.getSources()); });
  if (!gathers || !getAccumulatorColumns(tileProgram).empty())
    return "cta";
  return formatv("te::order_by_raster_groups<Tile>(cta, {0})",
                 spellSize(tileProgram.getNumRowTiles()));
}

static std::string declareTile(TileProgramOp tileProgram, const std::string &schedule,
                               KernelText &text) {
  if (!tileProgram.getGroups())
    return formatv("using Tile = te::Tile<{0}>;\nconst Tile tile({1}, {2});\n", schedule,
                   spellCta(tileProgram), spellSize(tileProgram.getRowCount()));
  text.headers.insert("tile/groups.cuh");
  return formatv("using Tile = te::GroupedTile<{0}, {1}>;\nconst auto groups = {2};\n"
                 "const Tile tile({3}, groups);\nif (tile.is_idle)\n  return;\n"
                 "const auto padded = tile.in_padded_rows();\n",
                 schedule, tileProgram.getGaps(),
                 spellGroups(int64_t(*tileProgram.getGroups()), tileProgram.getTable(),
                             tileProgram.getRowCount()),
                 spellCta(tileProgram));
}

static std::string printInChunks(TileProgramOp tileProgram, PrimitivePrinter &printer) {
  auto print = [&](ArrayRef<Operation *> primitives) {
    for (Operation *primitive : primitives)
      printer.printPrimitive(primitive);
    return std::exchange(printer.phase, {}).joinWithoutLoop();
  };
  std::string code = "constexpr int step = 0;\nconst Tile &whole = tile;\n";
  for (const ChunkPass &pass : planChunkPasses(tileProgram)) {
    code += print(pass.before);
    if (pass.inLoop.empty() && pass.reductions.empty())
      continue;
    std::string loop = "const Tile tile = whole.at_chunk(chunk);\n" + print(pass.inLoop);
    for (RowReduceOp op : pass.reductions) {
      SmallVector<std::string> partials;
      for (Value input : op.getInputs()) {
        partials.push_back(printer.newName("partial"));
        code += formatv("te::ChunkReducer<{0}, Tile> {1};\n", printer.spellReduction(op.getKind()),
                        partials.back());
        loop += formatv("{0}.add(tile, {1});\n", partials.back(), printer.listNames(input));
      }
      printer.finishRows(op, partials);
    }
    code += "TE_NO_UNROLL\nfor (int chunk = 0; chunk < Tile::kChunks; ++chunk) {\n" + indent(loop) +
            "}\n" + print({});
  }
  return code;
}

static std::string printWanted(TileProgramOp tileProgram, std::string label,
                               function_ref<bool(Operation *)> wanted, KernelText &text) {
  PrimitivePrinter printer(tileProgram, std::move(label), wanted, text);
  std::string schedule = printer.declareSchedule(tileProgram.getScheduleAttr());
  std::string code = declareTile(tileProgram, schedule, text);
  if (tileProgram.getScheduleAttr().getChunks() > 1) {
    code += text.guard + printInChunks(tileProgram, printer);
  } else {
    printer.phase.guard =
        runsBesideProducts(tileProgram) ? "accumulator.start_reading();\n" : text.guard;
    printer.printPrimitives(*tileProgram.getBody());
    if (!printer.phase.epilogue.empty() && runsBesideProducts(tileProgram))
      printer.phase.epilogue.insert(0, "accumulator.finish_reading();\n");
    code += printer.phase.join();
  }
  text.body += indent(indent(code));
  return schedule;
}

std::string cuda::spellPreamble(const KernelText &text) {
  std::string includes;
  for (const std::string &header : text.headers)
    includes += formatv("#include \"{0}\"\n", header);
  return formatv("{0}\nnamespace {{\n\n{1}} // namespace\n\n", includes, text.declarations);
}

bool cuda::runsBesideProducts(TileProgramOp tileProgram) {
  return !getAccumulatorColumns(tileProgram).empty() &&
         !tileProgram->getParentOfType<KernelOp>().getMainloop().getMmaSync();
}

std::string cuda::printTileProgram(TileProgramOp tileProgram, unsigned index, KernelText &text) {
  // The store of such an addition stands for all that would be computed in steps.
  bool addsInBulk = BulkAddition::find(tileProgram).has_value();
  auto variesByRow = [](Type type) { return cast<TileType>(type).variesByRow(); };
  auto wanted = [&](Operation *primitive) {
    return !isa<RehearseOp>(primitive) &&
           !(addsInBulk && llvm::any_of(primitive->getResultTypes(), variesByRow));
  };
  return printWanted(tileProgram, std::to_string(index), wanted, text);
}

void cuda::printRehearsal(TileProgramOp tileProgram, unsigned index, KernelText &text) {
  SetVector<Operation *> needed = tileProgram.getRehearsedOps();
  auto wanted = [&](Operation *primitive) { return needed.contains(primitive); };
  if (!needed.empty())
    printWanted(tileProgram, formatv("{0}_rehearsal", index), wanted, text);
}

std::string cuda::spellSlots(KernelOp kernel, StringRef separator) {
  auto spellAddress = [](LoadOp load) -> std::string {
    return load ? formatv("{0} + {1}", spellArgument(load.getBuffer()), load.getOffset()).str()
                : "nullptr";
  };
  SmallVector<std::string> casts;
  DenseSet<Value> buffers;
  for (RehearseOp op : kernel.getRehearsals()) {
    if (!buffers.insert(op.getBuffer()).second)
      continue;
    auto tileProgram = cast<TileProgramOp>(op->getParentOp());
    LoadOp newest = op.getNewest() ? op.getNewest().getDefiningOp<LoadOp>() : nullptr;
    bool isGrouped = op.getGroupStride() != 0;
    int64_t count = isGrouped ? int64_t(*tileProgram.getGroups()) : 1;
    std::string groups = isGrouped
                             ? spellGroups(count, tileProgram.getTable(), tileProgram.getRowCount())
                             : "te::EqualGroups<1>{1}";
    casts.push_back(formatv("\n      te::slots<{0}, {1}>({2}, {3}, {4}, {5})", count,
                            newest ? newest.getGroupStride() : 0,
                            spellAddress(op.getScale().getDefiningOp<LoadOp>()),
                            spellAddress(newest), spellArgument(op.getBuffer()), groups));
  }
  return llvm::join(casts, separator);
}
