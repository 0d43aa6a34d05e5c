#include "Tables.h"

#include "Check.h"
#include "Errors.h"
#include "te/Interpreter/Scaling.h"
#include "te/Shard/Passes.h"
#include "llvm/Support/Format.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using namespace mlir::te::runner;

namespace {
/// A name, and what follows it on its line.
using Row = std::pair<std::string, std::string>;
} // namespace

static void print(ArrayRef<Row> rows) {
  size_t width = 0;
  for (const auto &[name, text] : rows)
    width = std::max(width, name.size());
  for (const auto &[name, text] : rows)
    llvm::outs() << llvm::left_justify(name, width) << text << '\n';
}

void runner::printSummary(const Schedule &schedule, const TensorMap &outputs) {
  SmallVector<Row> rows;
  for (const ProgramTensor *output : schedule.outputs) {
    if (output->entryValue.role == Role::Statistic)
      continue;
    Tensor tensor = unpack(*output, outputs.at(output->name));
    double squares = 0;
    for (float value : tensor.toFloats())
      squares += double(value) * value;
    double rms = std::sqrt(squares / double(std::max<int64_t>(tensor.getElements(), 1)));
    rows.emplace_back(
        output->name,
        llvm::formatv("  {0,-22} rms {1:e3}", describe(tensor.getType(), tensor.getShape()), rms));
  }
  llvm::sort(rows);
  print(rows);
}

static void noteDroppedRows(const Schedule &schedule, const TensorMap &outputs) {
  int64_t dropped = 0;
  for (const ProgramTensor *output : schedule.outputs)
    if (output->entryValue.role == Role::Statistic &&
        StringRef(output->name).starts_with(kDroppedRows) &&
        isInteger(outputs.at(output->name).getType()))
      dropped += llvm::sum_of(outputs.at(output->name).toIntegers());
  if (dropped > 0)
    note(Twine(dropped) + " rows found no room with their experts in the last step, and were "
                          "dropped; raise --expert-capacity");
}

void runner::printStatistics(const Schedule &schedule, const TensorMap &outputs) {
  noteDroppedRows(schedule, outputs);
  SmallVector<Row> rows = {{"cast", "        amax     clipped     flushed  non-finite"}};
  for (const ProgramTensor *output : schedule.outputs) {
    StringRef stem = output->name;
    if (output->entryValue.role != Role::Statistic || !stem.consume_back(".amax"))
      continue;
    // IR that was written by hand may give the role to other tensors.
    const Tensor &amax = outputs.at(output->name);
    auto counts = outputs.find((stem + ".counts").str());
    if (amax.getShape().size() > 1 || counts == outputs.end() ||
        !isInteger(counts->second.getType()))
      continue;
    std::string text = llvm::formatv("{0,12:e3}", computeAmax(amax.toFloats()));
    for (int64_t count : counts->second.toIntegers())
      text += llvm::formatv("{0,12}", count);
    stem.consume_front("stats.");
    rows.emplace_back(stem, text);
  }
  if (rows.size() > 1)
    print(rows);
}

void runner::printComparison(ArrayRef<std::pair<RecipeKind, TensorMap>> runs) {
  const auto &[baseline, expected] = runs.front();
  SmallVector<Row> rows = {{("error against " + stringifyRecipeKind(baseline)).str(), ""}};
  for (const auto &[recipe, outputs] : runs.drop_front())
    rows.back().second += llvm::formatv("{0,10}", stringifyRecipeKind(recipe));
  for (const auto &[name, tensor] : expected) {
    rows.emplace_back(name, "");
    for (const auto &[recipe, outputs] : runs.drop_front())
      rows.back().second += llvm::formatv("{0,10:e2}", getRelativeError(outputs.at(name), tensor));
  }
  print(rows);
}
