#include "Schedule.h"

#include "Errors.h"
#include "WholeModel.h"
#include "dialects/te/EntryPoints.h"
#include "te/Import/ModelNames.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::runner;

bool Schedule::calls(StringRef entry) const {
  return llvm::any_of(step, [&](func::FuncOp each) { return each.getName() == entry; });
}

SetVector<StringAttr> Schedule::getUpdatedParameters() const {
  SetVector<StringAttr> names;
  for (func::FuncOp entry : step)
    for (unsigned index : llvm::seq(entry.getNumResults()))
      if (EntryValue result = getEntryResult(entry, index); result.role == Role::Parameter)
        names.insert(result.name);
  return names;
}

static bool takesAny(func::FuncOp entry, function_ref<bool(const EntryValue &)> matches) {
  return llvm::any_of(entry.getArguments(),
                      [&](BlockArgument argument) { return matches(getEntryValue(argument)); });
}

static llvm::Error chooseEntries(const Program &program, const RunOptions &options,
                                 bool withBackward, Schedule &schedule) {
  ModuleOp module = program.module;
  for (const std::string &name : options.entries) {
    auto entry = module.lookupSymbol<func::FuncOp>(name);
    if (!entry) {
      auto names = llvm::map_range(module.getOps<func::FuncOp>(),
                                   [](func::FuncOp each) { return each.getName(); });
      return fail("the program has no entry point '{0}'; it has {1}", name,
                  llvm::join(names, ", "));
    }
    schedule.step.push_back(entry);
  }
  if (!options.entries.empty())
    return llvm::Error::success();
  for (StringRef name : {kForwardEntry, kBackwardEntry, kUpdateScalesEntry})
    if (auto entry = module.lookupSymbol<func::FuncOp>(name))
      if (withBackward || name != kBackwardEntry)
        schedule.step.push_back(entry);
  auto isGradient = [](const EntryValue &argument) { return argument.role == Role::Gradient; };
  bool isModel = WholeModel::find(program).has_value();
  for (auto entry : module.getOps<func::FuncOp>())
    if (isDeclaredEntryPoint(entry) && (withBackward || !takesAny(entry, isGradient)) &&
        !(isModel && entry.getName() == model::kEvaluateEntry))
      schedule.step.push_back(entry);
  return llvm::Error::success();
}

static bool hasPreparedWeights(const Program &program, func::FuncOp preparation,
                               const interpreter::TensorMap &given) {
  for (unsigned index : llvm::seq(preparation.getNumArguments()))
    if (EntryValue entryValue = getEntryArgument(preparation, index);
        entryValue.role == Role::Parameter && given.contains(getPartName(entryValue, 0)))
      return false;
  return llvm::any_of(program.tensors, [&](const ProgramTensor &tensor) {
    return tensor.entryValue.role == Role::PreparedWeight && given.contains(tensor.name);
  });
}

/// Whether a step ends with prepared weights that are older than their parameters.
static bool leavesWeightsStale(const Schedule &schedule, func::FuncOp preparation) {
  bool isStale = false;
  for (func::FuncOp entry : schedule.step) {
    DenseSet<StringAttr> written;
    for (unsigned index : llvm::seq(entry.getNumResults()))
      written.insert(getEntryResult(entry, index).name);
    auto isUpdated = [&](const EntryValue &argument) {
      return argument.role == Role::Parameter && written.contains(argument.name);
    };
    auto isRenewed = [&](unsigned index) {
      return written.contains(getEntryResult(preparation, index).name);
    };
    isStale = (isStale || takesAny(preparation, isUpdated)) &&
              !llvm::all_of(llvm::seq(preparation.getNumResults()), isRenewed);
  }
  return isStale;
}

llvm::Expected<Schedule> runner::makeSchedule(const Program &program, const RunOptions &options,
                                              const interpreter::TensorMap &given,
                                              bool withBackward) {
  Schedule schedule;
  if (llvm::Error error = chooseEntries(program, options, withBackward, schedule))
    return error;
  auto preparation = ModuleOp(program.module).lookupSymbol<func::FuncOp>(kQuantizeWeightsEntry);
  if (preparation && !schedule.calls(kQuantizeWeightsEntry) &&
      !hasPreparedWeights(program, preparation, given)) {
    if (leavesWeightsStale(schedule, preparation))
      schedule.step.insert(schedule.step.begin(), preparation);
    else
      schedule.setup.push_back(preparation);
  }

  DenseSet<StringAttr> needed;
  DenseSet<StringAttr> written;
  for (func::FuncOp entry : llvm::concat<func::FuncOp>(schedule.setup, schedule.step)) {
    for (unsigned index : llvm::seq(entry.getNumArguments())) {
      EntryValue entryValue = getEntryArgument(entry, index);
      if (written.contains(entryValue.name))
        continue;
      if (entryValue.role == Role::Saved)
        return fail("@{0} needs the saved value {1}, which no entry point before it computes",
                    entry.getName(), entryValue.name);
      needed.insert(entryValue.name);
    }
    for (unsigned index : llvm::seq(entry.getNumResults()))
      written.insert(getEntryResult(entry, index).name);
  }

  for (const ProgramTensor &tensor : program.tensors) {
    bool isInput = needed.contains(tensor.entryValue.name);
    if (isInput)
      schedule.inputs.push_back(&tensor);
    if (written.contains(tensor.entryValue.name) ||
        (isInput && tensor.entryValue.role == Role::State))
      schedule.outputs.push_back(&tensor);
  }
  return schedule;
}

llvm::Error runner::runEntries(Backend &backend, ArrayRef<func::FuncOp> entries, bool record) {
  for (func::FuncOp entry : entries)
    if (llvm::Error error = backend.run(entry.getName(), record))
      return error;
  return llvm::Error::success();
}

llvm::Error runner::readTensors(Backend &backend, ArrayRef<const ProgramTensor *> tensors,
                                interpreter::TensorMap &values) {
  for (const ProgramTensor *tensor : tensors) {
    llvm::Expected<Tensor> value = backend.read(*tensor);
    if (!value)
      return value.takeError();
    values.insert_or_assign(tensor->name, *value);
  }
  return llvm::Error::success();
}
