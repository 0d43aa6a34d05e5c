#include "te/Transforms/Segments.h"

#include "dialects/te/Ops.h"
#include "mlir/IR/IRMapping.h"
#include "te/Transforms/EntryValues.h"

using namespace mlir;
using namespace mlir::te;

namespace {
/// Copies the ops of one entry point into segments.
class Cutter {
public:
  Cutter(func::FuncOp entry, function_ref<bool(Operation *)> isCut, bool isolates)
      : entry(entry), isCut(isCut), isolates(isolates) {}

  void cut() {
    for (BlockArgument argument : entry.getArguments())
      names[argument] = getEntryValue(argument).name;
    chooseHomes();
    for (Operation &op : entry.front().without_terminator())
      place(op);
    for (OpOperand &result : entry.front().getTerminator()->getOpOperands()) {
      EntryValue entryValue = getReturnedValue(result);
      Segment &segment = getSegment(getFirstReader(result.get()));
      segment.entryValues->addResult(take(segment, result.get()), entryValue.name.getValue(),
                                     entryValue.role == Role::State ? Role::State : Role::Output);
    }
  }

private:
  struct Segment {
    func::FuncOp function;
    std::unique_ptr<NewEntryValues> entryValues;
    IRMapping values;
  };

  unsigned getHome(Value value) const { return homes.lookup(value.getDefiningOp()); }

  /// The first segment that may read `value`.
  unsigned getFirstReader(Value value) const {
    Operation *producer = value.getDefiningOp();
    return getHome(value) + (producer && isCut(producer) ? 1 : 0);
  }

  /// An op that is isolated lies in an odd segment, after that of its last operand.
  unsigned getDelay(Operation *op) const { return isolates && isCut(op) ? 1 : 0; }

  /// Each op goes as early as it can, so that it fuses with its producer. One that waits for no
  /// cut goes to its first user instead: a gather for backward then has a GEMM to run beside.
  void chooseHomes() {
    auto ops = entry.front().without_terminator();
    for (Operation &op : ops) {
      unsigned home = 0;
      for (Value operand : op.getOperands())
        home = std::max(home, getFirstReader(operand));
      homes[&op] = home + getDelay(&op);
    }
    for (Operation &op : llvm::reverse(ops)) {
      if (homes.at(&op) != 0 || isCut(&op) || op.use_empty())
        continue;
      // The return counts as a user in the first segment.
      unsigned home = std::numeric_limits<unsigned>::max();
      for (Operation *user : op.getUsers())
        home = std::min(home, homes.lookup(user) - getDelay(user));
      homes[&op] = home;
    }
  }

  void place(Operation &op) {
    Segment &segment = getSegment(homes.at(&op));
    for (Value operand : op.getOperands())
      take(segment, operand);
    OpBuilder(segment.function.front().getTerminator()).clone(op, segment.values);
  }

  Segment &getSegment(unsigned index) {
    while (segments.size() <= index) {
      OpBuilder builder(entry);
      auto program = ModuleOp::create(builder, entry.getLoc());
      program->setAttr(kSegmentAttr, entry.getSymNameAttr());
      func::FuncOp function = createEntry(program, kForwardEntry, entry.getLoc());
      segments.push_back({function, std::make_unique<NewEntryValues>(function)});
    }
    return segments[index];
  }

  /// What stands for `value` in `segment`, which takes it as an argument unless it computes it.
  Value take(Segment &segment, Value value) {
    if (Value known = segment.values.lookupOrNull(value))
      return known;
    if (!names.contains(value)) {
      names[value] = inventName(value);
      Segment &home = segments[getHome(value)];
      home.entryValues->addResult(home.values.lookup(value), names[value].getValue(), Role::Output);
    }
    auto argument = dyn_cast<BlockArgument>(value);
    Role role = argument && getEntryValue(argument).role == Role::State ? Role::State : Role::Input;
    Value taken = segment.entryValues->addArgument(value.getType(), names[value].getValue(), role);
    segment.values.map(value, taken);
    return taken;
  }

  StringAttr inventName(Value value) {
    std::string name = (entry.getName() + "." + Twine(invented++)).str();
    if (auto amax = value.getDefiningOp<AmaxOp>()) {
      name = "amax." + name;
      Value input = amax.getInput();
      if (auto convert = input.getDefiningOp<ConvertOp>())
        input = convert.getInput();
      if (auto argument = dyn_cast<BlockArgument>(input))
        name += ".of." + getEntryValue(argument).name.str();
    }
    return StringAttr::get(entry.getContext(), name);
  }

  func::FuncOp entry;
  function_ref<bool(Operation *)> isCut;
  bool isolates;
  SmallVector<Segment, 0> segments;
  /// The segment of each op.
  DenseMap<Operation *, unsigned> homes;
  /// The entry value that carries a value between segments.
  DenseMap<Value, StringAttr> names;
  unsigned invented = 0;
};
} // namespace

void te::cutIntoSegments(func::FuncOp entry, function_ref<bool(Operation *)> isCut, bool isolates) {
  Cutter(entry, isCut, isolates).cut();
  entry.erase();
}
