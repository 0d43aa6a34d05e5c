// Prints each primitive as a call of the device library. What is the same in every row goes before
// the loop over a band's steps, and what completes a reduction after it.

#include "SectionPrinter.h"

#include "Spelling.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::cuda;
using namespace mlir::te::kernel;
using llvm::formatv;

namespace {

class SectionPrinter {
public:
  SectionPrinter(SectionOp section, unsigned index, KernelText &text)
      : section(section), schedule(section.getScheduleAttr()), index(index), text(text) {}

  void print() {
    declareSchedule();
    for (Operation &primitive : *section.getBody())
      TypeSwitch<Operation *>(&primitive)
          .Case<ConstantOp, TableOp, LoadOp, ComputeOp, RoundOp, RowSumOp, PairOp, RandomOp,
                StoreOp, StoreScalarOp, RaiseMaxOp, SumColumnsOp>([&](auto op) { print(op); });

    write({formatv("using Tile = te::Tile<Schedule{0}>", index),
           formatv("const Tile tile(block, {0})", spellSize(section.getRowCount()))});
    write(readers);
    write(prologue);
    if (!reads.empty() || !loop.empty()) {
      text.body += "    TE_NO_UNROLL\n    for (int step = 0; step < tile.steps(); ++step) {\n";
      write(reads, "      ");
      write(loop, "      ");
      text.body += "    }\n";
    }
    write(epilogue);
  }

private:
  using Statements = SmallVector<std::string>;

  void write(ArrayRef<std::string> statements, StringRef indent = "    ") {
    for (const std::string &statement : statements)
      text.body += (indent + statement + ";\n").str();
  }

  void declareSchedule() {
    text.headers.insert("tile");
    text.declarations +=
        formatv("struct Schedule{0} {{\n"
                "  static constexpr te::i64 kColumns = {1};\n"
                "  static constexpr int kBand = {2}, kRun = {3}, kRuns = {4}, kLanes = {5};\n"
                "  static constexpr int kGroups = {6}, kRows = {7}, kPrefetch = {8};\n"
                "  static constexpr bool kReversed = {9};\n"
                "};\n\n",
                index, section.getColumns(), schedule.getBand(), schedule.getRun(),
                schedule.getRuns(), schedule.getLanes(), schedule.getGroups(), schedule.getRows(),
                schedule.getPrefetch(), schedule.getReversed());
  }

  std::string newName(StringRef stem) { return formatv("{0}{1}", stem, nextName++); }

  std::string listNames(ValueRange values) {
    return llvm::join(llvm::map_range(values, [&](Value value) { return names.at(value); }), ", ");
  }

  void define(Value result, const std::string &expression, Statements *place = nullptr) {
    if (!place)
      place = cast<TileType>(result.getType()).variesByRow() ? &loop : &prologue;
    names[result] = newName("v");
    place->push_back(formatv("const auto {0} = {1}", names[result], expression));
  }

  std::string takeSharedMemory(Operation *primitive) {
    int64_t bytes = getSharedBytes(primitive, schedule);
    return formatv("te::Shared<{0}, {1}>", std::exchange(sharedEnd, sharedEnd + bytes), bytes);
  }

  /// An object that is fed `value` at each step and finished after the last.
  void feed(StringRef stem, const std::string &type, const std::string &arguments, Value value) {
    std::string name = newName(stem);
    prologue.push_back(formatv("{0} {1}(tile, {2})", type, name, arguments));
    loop.push_back(formatv("{0}.add(step, {1})", name, names.at(value)));
    epilogue.push_back(name + ".finish()");
  }

  static StringRef spellElement(TypedValue<BufferType> buffer) {
    return spellType(buffer.getType().getElementType());
  }

  void print(ConstantOp op) {
    define(op, formatv("te::constant({0})", spellFloat(op.getValue().convertToFloat())));
  }

  void print(TableOp op) {
    text.headers.insert("load");
    std::string name = newName(formatv("table{0}_", index).str());
    text.declarations += formatv("alignas(16) TE_CONSTANT float {0}[] = {{{1}};\n\n", name,
                                 llvm::join(llvm::map_range(op.getValues(), spellFloat), ", "));
    define(op, formatv("te::load<te::Strides<0, 0, 1, true>>(tile, {0})", name));
  }

  void print(LoadOp op) {
    text.headers.insert("load");
    std::string strides =
        formatv("te::Strides<{0}, {1}, {2}{3}>", op.getOffset(), op.getRowStride(),
                op.getColumnStride(), op.getPeriodic() ? ", true" : "");
    std::string buffer = spellArgument(op.getBuffer());
    if (op.getRowStride() == 0)
      return define(op, formatv("te::load<{0}>(tile, {1})", strides, buffer));
    std::string reader = newName("reader");
    readers.push_back(formatv("te::Reader<Tile, {0}, {1}> {2}(tile, {3})", strides,
                              spellElement(op.getBuffer()), reader, buffer));
    define(op, reader + ".read(step)", &reads);
  }

  void print(ComputeOp op) {
    text.headers.insert("math");
    define(op, formatv("te::map<te::math::{0}>({1})", stringifyFunction(op.getFunction()),
                       listNames(op.getInputs())));
  }

  void print(RoundOp op) {
    define(op,
           formatv("te::round_to<{0}>({1})", spellType(op.getFormat()), names.at(op.getInput())));
  }

  void print(RowSumOp op) {
    text.headers.insert("reduce");
    std::string sums = newName("sums");
    loop.push_back(formatv("const auto {0} = te::row_sums<{1}>(tile, step, {2})", sums,
                           takeSharedMemory(op), listNames(op.getInputs())));
    for (auto [position, sum] : llvm::enumerate(op.getSums()))
      names[sum] = formatv("{0}.of[{1}]", sums, position);
  }

  void print(PairOp op) {
    text.headers.insert("pair");
    define(op, formatv("te::pair<{0}, {1}, {2}>(tile, {3})", op.getDistance(), op.getSpan(),
                       takeSharedMemory(op), names.at(op.getInput())));
  }

  void print(RandomOp op) {
    text.headers.insert("draw");
    std::string bits = newName("bits");
    prologue.push_back(formatv("const te::RandomBits {0}({1}, {2}ull)", bits,
                               spellArgument(op.getSeed()), op.getStream()));
    define(op, formatv("te::draw<{0}, {1}>(tile, step, {2})", op.getRow(), op.getColumn(), bits));
  }

  void print(StoreOp op) {
    text.headers.insert("store");
    std::string destination = formatv("te::Destination<{0}, {1}{2}>", op.getOffset(), op.getPitch(),
                                      op.getPadded() ? ", true" : "");
    std::string buffer = spellArgument(op.getBuffer());
    if (op.getTransposed())
      return feed("writer",
                  formatv("te::TransposedWriter<Tile, {0}, {1}, {2}>", destination,
                          takeSharedMemory(op), spellElement(op.getBuffer())),
                  buffer, op.getValue());
    loop.push_back(formatv("te::store<{0}>(tile, step, {1}, {2})", destination, buffer,
                           names.at(op.getValue())));
  }

  void print(StoreScalarOp op) {
    text.headers.insert("store");
    prologue.push_back(formatv("te::store_scalar(tile, {0}, {1})", spellArgument(op.getBuffer()),
                               names.at(op.getValue())));
  }

  void print(RaiseMaxOp op) {
    text.headers.insert("reduce");
    std::string arguments = formatv("{0} + {1}", spellArgument(op.getBuffer()), op.getOffset());
    if (op.getEnable())
      arguments += ", " + spellArgument(op.getEnable());
    feed("amax", formatv("te::MaxRaiser<Tile, {0}>", takeSharedMemory(op)), arguments,
         op.getValue());
  }

  void print(SumColumnsOp op) {
    text.headers.insert("reduce");
    feed("summer",
         formatv("te::ColumnSummer<Tile, {0}, {1}>", takeSharedMemory(op),
                 spellElement(op.getBuffer())),
         formatv("{0} + {1}", spellArgument(op.getBuffer()), op.getOffset()), op.getValue());
  }

  SectionOp section;
  ScheduleAttr schedule;
  unsigned index;
  KernelText &text;
  DenseMap<Value, std::string> names;
  unsigned nextName = 0;
  int64_t sharedEnd = 0;
  // Loads come first, before and in the loop, so that nothing delays them.
  Statements readers, prologue, reads, loop, epilogue;
};

} // namespace

void cuda::printSection(SectionOp section, unsigned index, KernelText &text) {
  SectionPrinter(section, index, text).print();
}
