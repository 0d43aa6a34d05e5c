#include "PrimitivePrinter.h"

#include "Spelling.h"
#include "dialects/kernel/BulkStores.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::cuda;
using namespace mlir::te::kernel;
using llvm::formatv;

/// A transposed body has one tile, which is made from the padded one if there are groups.
static StringRef spellTile(Operation *op) {
  return isGrouped(op) && !isa<TransposedOp>(op->getParentOp()) ? "padded" : "tile";
}

/// The buffer of an op that may have a group stride.
template <class Op>
static std::string spellGroupsPart(Op op) {
  std::string buffer = spellArgument(op.getBuffer());
  if (op.getGroupStride() == 0)
    return buffer;
  return formatv("{0} + padded.group_offset({1})", buffer, op.getGroupStride());
}

static void add(std::string &place, const std::string &statement) { place += statement + ";\n"; }

static StringRef spellElement(TypedValue<BufferType> buffer) {
  return spellType(buffer.getType().getElementType());
}

std::string Phase::join() const {
  std::string start, wait, next;
  if (!asyncReaders.empty()) {
    std::string names = llvm::join(asyncReaders, ", ");
    start = formatv("te::request_first_steps<Tile>({0});\n", names);
    wait = "te::await_step<Tile>();\n";
    next = formatv("te::request(step + Tile::kPrefetch, {0});\n", names);
  }
  std::string text = readers + start + guard + prologue;
  if (!reads.empty() || !loop.empty())
    text += "TE_NO_UNROLL\nfor (int step = 0; step < tile.steps(); ++step) {\n" +
            indent(wait + reads + next + loop) + "}\n";
  return text + epilogue;
}

std::string PrimitivePrinter::declareSchedule(ScheduleAttr schedule) {
  text.headers.insert("tile/tile.cuh");
  std::string name = newName(formatv("Schedule{0}_", label).str());
  text.declarations +=
      formatv("struct {0} {{\n"
              "  static constexpr te::i64 kColumns = {1};\n"
              "  static constexpr int kTileRows = {2}, kSegmentColumns = {3};\n"
              "  static constexpr int kSegmentsPerCta = {4}, kThreadsPerRow = {5};\n"
              "  static constexpr int kRowTeams = {6}, kRowsPerThread = {7}, kPrefetch = {8};\n"
              "  static constexpr bool kReversed = {9};\n"
              "  static constexpr int kChunks = {10};\n"
              "};\n\n",
              name, tileProgram.getColumns(), schedule.getTileRows(), schedule.getSegmentColumns(),
              schedule.getSegmentsPerCta(), schedule.getThreadsPerRow(), schedule.getRowTeams(),
              schedule.getRowsPerThread(), schedule.getPrefetch(), schedule.getReversed(),
              schedule.getChunks());
  return name;
}

void PrimitivePrinter::printPrimitives(Block &body) {
  for (Operation *primitive : llvm::make_filter_range(llvm::make_pointer_range(body), wanted))
    printPrimitive(primitive);
}

void PrimitivePrinter::printPrimitive(Operation *primitive) {
  TypeSwitch<Operation *>(primitive)
      .Case<SplatOp, TableOp, ColumnIndexOp, RowIndexOp, LoadOp, LoadScalesOp, AccumulatorOp,
            CompareOp, ComputeOp, RoundOp, RowReduceOp, BlockAmaxOp, TileRotateHalfOp, HadamardOp,
            RandomOp, TransposedOp, StoreOp, StorePerRowOp, StoreScalesOp, StoreScalarOp,
            AtomicAmaxOp, RehearseOp, CountOp, ColumnReduceOp>([&](auto op) { print(op); });
}

std::string PrimitivePrinter::newName(StringRef stem) {
  return formatv("{0}{1}", stem, nextName++);
}

std::string PrimitivePrinter::listNames(ValueRange values) {
  return llvm::join(llvm::map_range(values, [&](Value value) { return names.at(value); }), ", ");
}

void PrimitivePrinter::define(Value result, const std::string &expression, std::string *place) {
  if (!place)
    place = cast<TileType>(result.getType()).variesByRow() ? &phase.loop : &phase.prologue;
  names[result] = newName("v");
  add(*place, formatv("const auto {0} = {1}", names[result], expression));
}

std::string PrimitivePrinter::takeSharedMemory(Operation *primitive) {
  int64_t bytes = getSharedBytes(primitive);
  return formatv("te::Shared<{0}, {1}>", std::exchange(sharedEnd, sharedEnd + bytes), bytes);
}

void PrimitivePrinter::feed(StringRef stem, const std::string &type, const std::string &arguments,
                            Value value, StringRef tile) {
  std::string name = newName(stem);
  add(phase.prologue, formatv("{0} {1}({2}, {3})", type, name, tile, arguments));
  add(phase.loop, formatv("{0}.add(step, {1})", name, names.at(value)));
  add(phase.epilogue, name + ".finish()");
}

void PrimitivePrinter::print(SplatOp op) {
  auto number = dyn_cast<FloatAttr>(op.getValue());
  define(op, number
                 ? formatv("te::constant({0})", spellFloat(float(number.getValueAsDouble()))).str()
                 : formatv("te::constant(te::widen(te::i32({0})))",
                           cast<IntegerAttr>(op.getValue()).getInt())
                       .str());
}

std::string PrimitivePrinter::spellColumnMap(ColumnMapAttr map) {
  text.headers.insert("tile/broadcast.cuh");
  return formatv("te::ColumnMap<{0}, {1}, {2}>", map.getFirst(), map.getRepeat(), map.getPeriod());
}

void PrimitivePrinter::print(TableOp op) {
  std::string name = newName(formatv("table{0}_", label).str());
  // As bits, since an infinity has no literal.
  auto spellBits = [](float value) { return std::to_string(llvm::bit_cast<int32_t>(value)); };
  text.declarations += formatv("alignas(16) TE_CONSTANT te::i32 {0}[] = {{{1}};\n\n", name,
                               llvm::join(llvm::map_range(op.getValues(), spellBits), ", "));
  define(op, formatv("te::load_mapped<0, 0, {0}>(tile, 0, {1})", spellColumnMap(op.getColumnMap()),
                     name));
}

void PrimitivePrinter::print(ColumnIndexOp op) {
  define(op, formatv("te::column_index<{0}>(tile)", spellColumnMap(op.getColumnMap())));
}

void PrimitivePrinter::print(RowIndexOp op) {
  text.headers.insert("tile/broadcast.cuh");
  define(op, formatv("te::row_index<{0}>(tile, step, {1}, {2})", op.getFirst(),
                     spellSize(op.getSizes().getResult(0)), spellSize(op.getSizes().getResult(1))));
}

static bool picksOneScale(Operation *op) {
  auto compute = dyn_cast<ComputeOp>(op);
  return compute && compute.getFunction() == Function::DelayedScale &&
         compute.getType().getVariation() == Variation::Uniform;
}

/// Whether it is loaded where it is used, and only for a slot that may be cold.
static bool isOnlyForColdSlots(LoadOp load) {
  return !load->use_empty() && llvm::all_of(load->getUses(), [](OpOperand &use) {
    Operation *user = use.getOwner();
    auto rehearse = dyn_cast<RehearseOp>(user);
    return rehearse ? use.get() == rehearse.getNewest()
                    : picksOneScale(user) && use.getOperandNumber() > 0;
  });
}

void PrimitivePrinter::print(LoadOp op) {
  LoadMethod method = getLoadMethod(op);
  if (method == LoadMethod::Mapped)
    return define(op, formatv("te::load_mapped<{0}, {1}, {2}>(tile, {3}, {4})", op.getOffset(),
                              op.getRowStride(), spellColumnMap(op.getColumnMapAttr()),
                              op.getRowStride() ? "step" : "0", spellGroupsPart(op)));
  text.headers.insert(method == LoadMethod::Transposed ? "tile/transposed_codes.cuh"
                                                       : "tile/load.cuh");
  std::string strides = formatv("te::Strides<{0}, {1}, {2}>", op.getOffset(), op.getRowStride(),
                                op.getColumnStride());
  std::string buffer = spellGroupsPart(op);
  if (method == LoadMethod::Once) {
    names[op] = formatv("te::load<{0}>(tile, {1})", strides, buffer);
    if (!isOnlyForColdSlots(op))
      define(op, listNames(op.getResult()));
    return;
  }
  if (GatherAttr gather = op.getGatherAttr()) {
    strides = formatv("te::Gather<{0}, {1}>", strides, gather.getCopies());
    buffer += formatv(", {{{0} + {1}, {2}}", spellArgument(op.getSources()), gather.getRow(),
                      spellSize(gather.getRows().getValue().getResult(0)));
  }

  std::string reader = newName("reader");
  StringRef kind = method == LoadMethod::Async        ? "Async"
                   : method == LoadMethod::Transposed ? "Transposed"
                                                      : "";
  if (method != LoadMethod::Direct)
    strides += ", " + takeSharedMemory(op);
  if (method == LoadMethod::Async)
    phase.asyncReaders.push_back(reader);
  add(phase.readers, formatv("te::{0}Reader<Tile, {1}, {2}> {3}({4}, {5})", kind, strides,
                             spellElement(op.getBuffer()), reader, spellTile(op), buffer));
  define(op, reader + ".read(step)", &phase.reads);
}

template <class Op>
std::string PrimitivePrinter::declareScaleArray(Op op) {
  ScaleArrayAttr array = op.getScaleArray();
  text.headers.insert("tile/block_scales.cuh");
  std::string name = newName("scales");
  AffineMap strides = array.getStrides().getValue();
  add(phase.readers,
      formatv("const te::ScaleArray<{0}, {1}, {2}, {3}, te::Order::{4}> {5}{{{6}, {7}, {8}}",
              array.getRows(), array.getColumns(), array.getRow(), array.getColumn(),
              stringifyOrder(array.getOrder()), name, array.getOffset(),
              spellSize(strides.getResult(0)), spellSize(strides.getResult(1))));
  if (!op.getRestarts())
    return name;
  add(phase.readers,
      formatv("const auto {0}_of_group = {0}.restarted(groups.group(padded.group_offset(1)))",
              name));
  return name + "_of_group";
}

void PrimitivePrinter::print(LoadScalesOp op) {
  std::string array = declareScaleArray(op), reader = newName("reader");
  add(phase.readers, formatv("te::ScaleReader {0}({1}, {2}, {3})", reader, spellTile(op),
                             spellArgument(op.getBuffer()), array));
  define(op, reader + ".read(step)", &phase.reads);
}

void PrimitivePrinter::print(StoreScalesOp op) {
  add(phase.loop,
      formatv("te::store_scales({0}, step, {1}, {2}, {3})", spellTile(op),
              spellArgument(op.getBuffer()), declareScaleArray(op), names.at(op.getValue())));
}

void PrimitivePrinter::print(BlockAmaxOp op) {
  text.headers.insert("tile/block_scales.cuh");
  if (op.getColumns() == 1)
    return define(op, formatv("te::column_amax<{0}, {1}, {2}>(tile, step, {3})", op.getRows(),
                              op.getKeepsNan(), takeSharedMemory(op), names.at(op.getInput())));
  define(op,
         formatv("te::block_amax<{0}, {1}, {2}, {3}>(tile, step, {4})", op.getRows(),
                 op.getColumns(), op.getKeepsNan(), takeSharedMemory(op), names.at(op.getInput())));
}

void PrimitivePrinter::print(HadamardOp op) {
  define(op, formatv("te::hadamard(tile, {0})", names.at(op.getInput())));
}

void PrimitivePrinter::print(TransposedOp op) {
  if (op.getBody()->empty())
    return;
  text.headers.insert("tile/transposed.cuh");
  std::string name = newName("transposer");
  add(phase.prologue,
      formatv("te::Transposer<Tile, {0}, {1}, {2}> {3}({4})",
              declareSchedule(getSchedule(&op.getBody()->front())), takeSharedMemory(op),
              spellType(op.getFormat()), name, tileProgram.getGroups() ? "padded" : "tile"));
  add(phase.loop, formatv("{0}.add(step, {1})", name, names.at(op.getInput())));

  Phase outer = std::exchange(phase, {});
  add(phase.readers, formatv("using Tile = decltype({0})::Tile", name));
  add(phase.readers, formatv("const Tile tile = {0}.finish()", name));
  define(op.getBody()->getArgument(0), name + ".read(tile, step)", &phase.reads);
  printPrimitives(*op.getBody());
  outer.epilogue += "{\n" + indent(phase.join()) + "}\n";
  phase = std::move(outer);
}

void PrimitivePrinter::print(CountOp op) {
  text.headers.insert("tile/amax.cuh");
  feed("counter", "te::Counter<Tile>",
       formatv("{0} + {1}", spellArgument(op.getBuffer()), op.getOffset()), op.getValue());
}

int PrimitivePrinter::getPart(AccumulatorOp op) {
  return int64_t(op.getColumn()) != getAccumulatorColumns(tileProgram).front();
}

void PrimitivePrinter::print(AccumulatorOp op) {
  define(op, formatv("te::read_accumulator<{0}>(accumulator, tile, step)", getPart(op)),
         &phase.reads);
}

void PrimitivePrinter::print(ComputeOp op) {
  text.headers.insert("core/math.cuh");
  if (op.getFunction() == Function::NanForInfinity)
    return define(op, formatv("te::nan_for_infinity({0})", listNames(op.getInputs())));
  std::string result = formatv("te::map<te::math::{0}>({1})", stringifyFunction(op.getFunction()),
                               listNames(op.getInputs()));
  if (picksOneScale(op)) {
    text.headers.insert("tile/rehearsal.cuh");
    result = formatv("te::scale_if_warm({0}, [&] {{\n  return {1};\n})",
                     names.at(op.getInputs().front()), result);
  }
  define(op, result);
}

void PrimitivePrinter::print(RoundOp op) {
  define(op, formatv("te::round_to<{0}>({1})", spellType(op.getFormat()), names.at(op.getInput())));
}

void PrimitivePrinter::print(CompareOp op) {
  text.headers.insert("core/math.cuh");
  StringRef type = op.getAs().isF32()             ? "float"
                   : op.getAs().isSignedInteger() ? "te::i32"
                                                  : "te::u32";
  define(op,
         formatv("te::map<te::math::compare<{0}, {1}, {2}, {3}, {4}>>({5})", type, op.getLess(),
                 op.getEqual(), op.getGreater(), op.getUnordered(), listNames(op.getOperands())));
}

StringRef PrimitivePrinter::spellReduction(Reduction kind) {
  text.headers.insert("tile/reduce.cuh");
  return kind == Reduction::Sum ? "te::Sum" : "te::Max";
}

void PrimitivePrinter::finishRows(RowReduceOp op, ArrayRef<std::string> partials) {
  std::string name = newName("rows");
  add(phase.loop,
      formatv("const auto {0} = te::reduce_rows<{1}, {2}>(tile, step, {3})", name,
              spellReduction(op.getKind()), takeSharedMemory(op), llvm::join(partials, ", ")));
  for (auto [position, result] : llvm::enumerate(op.getOutputs()))
    names[result] = formatv("{0}.of[{1}]", name, position);
}

void PrimitivePrinter::print(RowReduceOp op) {
  finishRows(op, llvm::map_to_vector(op.getInputs(), [&](Value input) -> std::string {
               return formatv("te::reduce_in_thread<{0}>(tile, {1})", spellReduction(op.getKind()),
                              names.at(input));
             }));
}

void PrimitivePrinter::print(TileRotateHalfOp op) {
  text.headers.insert("tile/rotate_half.cuh");
  define(op,
         formatv("te::rotate_half<{0}, {1}, {2}, {3}>(tile, {4})", op.getDistance(), op.getSpan(),
                 *tileProgram.getSegment(), takeSharedMemory(op), names.at(op.getInput())));
}

void PrimitivePrinter::print(RandomOp op) {
  text.headers.insert("tile/draw.cuh");
  std::string bits = newName("bits");
  add(phase.prologue, formatv("const te::RandomBits {0}({1}, {2}ull)", bits,
                              spellArgument(op.getSeed()), op.getStream()));
  define(op, formatv("te::draw<{0}, {1}>({2}, step, {3})", op.getRow(), op.getColumn(),
                     spellTile(op), bits));
}

void PrimitivePrinter::print(StoreOp op) {
  text.headers.insert(op.getTransposed() ? "tile/transposed_codes.cuh" : "tile/store.cuh");
  std::string destination = formatv("te::Destination<{0}, {1}{2}>", op.getOffset(), op.getPitch(),
                                    op.getPadded() ? ", true" : "");
  std::string buffer = spellArgument(op.getBuffer());
  if (AccumulatorOp accumulator = findCopiedAccumulator(op))
    return add(phase.prologue, formatv("te::store_accumulator<{0}, {1}>(accumulator, tile, {2})",
                                       getPart(accumulator), destination, buffer));
  if (std::optional<BulkAddition> addition = BulkAddition::find(tileProgram))
    return add(phase.prologue,
               formatv("te::add_accumulator_if<{0}, {1}>({2}, accumulator, tile, {3})",
                       getPart(addition->product), destination, names.at(addition->adds), buffer));
  if (op.getTransposed())
    return feed("writer",
                formatv("te::TransposedWriter<Tile, {0}, {1}, {2}>", destination,
                        takeSharedMemory(op), spellElement(op.getBuffer())),
                buffer, op.getValue(), spellTile(op));
  add(phase.loop, formatv("te::store<{0}>({1}, step, {2}, {3})", destination, spellTile(op), buffer,
                          names.at(op.getValue())));
  if (op.getFilled())
    add(phase.epilogue, formatv("te::fill_tile<{0}>(padded, {1})", destination, buffer));
}

void PrimitivePrinter::print(StorePerRowOp op) {
  text.headers.insert("tile/store.cuh");
  add(phase.loop,
      formatv("te::store_per_row<te::Destination<{0}, {1}>>(tile, step, {2}, {3})", op.getOffset(),
              op.getPitch(), spellArgument(op.getBuffer()), names.at(op.getValue())));
}

void PrimitivePrinter::print(StoreScalarOp op) {
  text.headers.insert("tile/store.cuh");
  add(phase.prologue,
      formatv("te::store_scalar(tile, {0}, {1})", spellGroupsPart(op), names.at(op.getValue())));
}

void PrimitivePrinter::print(AtomicAmaxOp op) {
  printMax(op, op.getOffset(), op.getEnable() ? spellArgument(op.getEnable()) : "true");
}

void PrimitivePrinter::print(RehearseOp op) {
  text.headers.insert("tile/rehearsal.cuh");
  printMax(op, RehearseOp::kOffset, "true");
}

template <class Op>
void PrimitivePrinter::printMax(Op op, uint64_t offset, const std::string &enable) {
  text.headers.insert("tile/amax.cuh");
  std::string arguments = formatv("{0} + {1}, {2}", spellGroupsPart(op), offset, enable);
  if (op.getGroupStride() != 0)
    arguments += " && padded.has_group()";
  // No other CTA hides such an epilogue's barriers. In a rehearsal only thread 0 may raise an amax.
  bool byWarps = std::is_same_v<Op, AtomicAmaxOp> && runsBesideProducts(tileProgram);
  feed("amax",
       formatv("te::AtomicAmax<Tile, {0}{1}>", takeSharedMemory(op), byWarps ? ", true" : ""),
       arguments, op.getValue());
}

void PrimitivePrinter::print(ColumnReduceOp op) {
  feed("reducer",
       formatv("te::{0}Reducer<{1}, Tile, {2}, {3}>", op.isTotal() ? "Total" : "Column",
               spellReduction(op.getKind()), takeSharedMemory(op), spellElement(op.getBuffer())),
       formatv("{0} + {1}", spellArgument(op.getBuffer()), op.getOffset()), op.getValue());
}
