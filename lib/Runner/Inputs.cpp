#include "Inputs.h"

#include "Checkpoint.h"
#include "Defaults.h"
#include "Errors.h"
#include "SavedRun.h"
#include "WholeModel.h"
#include "dialects/te/DelayedNames.h"
#include "dialects/te/Microbatches.h"
#include "te/Import/ModelNames.h"
#include "te/Runner/Safetensors.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using namespace mlir::te::runner;

/// Another recipe can take the optimizer's state of a run, but its scales have to start cold.
static void dropForeignScales(const Program &program, StringRef path, TensorMap &state) {
  auto history = state.find(kAmaxHistoryName);
  if (history == state.end())
    return;
  const ProgramTensor *own = program.findTensor(history->first);
  if (own && getSpec(*own, LiveSizes()).shape == history->second.getShape())
    return;
  note("the scales of " + path + " are for another recipe or other layers, and are left out");
  state.erase(history);
  state.erase(kScaleName.str());
}

static llvm::Error readInputFile(const Program &program, StringRef path, TensorMap &given) {
  llvm::Expected<SafetensorsFile> file = SafetensorsFile::open(path);
  if (!file)
    return file.takeError();
  bool isSavedState = !file->getMetadata(kTokensReadKey).empty();
  auto names = llvm::map_range(program.tensors, std::mem_fn(&ProgramTensor::name));
  TensorMap tensors;
  for (const std::string &name : file->getNames()) {
    bool mayBeForeign = isSavedState && (name == kAmaxHistoryName || name == kScaleName);
    if (!mayBeForeign && !program.findTensor(name))
      return isSavedState ? fail("{0} has a tensor '{1}' that this run lacks; keep the model, "
                                 "--optimizer and --optimizer-state of the run that saved it",
                                 path, name)
                          : fail("{0} has a tensor '{1}', but the program has only {2}", path, name,
                                 llvm::join(names, ", "));
    llvm::Expected<Tensor> tensor = file->read(name);
    if (!tensor)
      return tensor.takeError();
    tensors.emplace(name, *tensor);
  }
  if (isSavedState)
    dropForeignScales(program, path, tensors);
  tensors.merge(given);
  given = std::move(tensors);
  return llvm::Error::success();
}

llvm::Expected<TensorMap> runner::readGivenTensors(const Program &program,
                                                   const RunOptions &options) {
  TensorMap given;
  for (const std::string &path : options.inputs)
    if (llvm::Error error = readInputFile(program, path, given))
      return error;
  if (!options.weights.empty())
    if (llvm::Error error = readCheckpoint(program, options, given))
      return error;
  return given;
}

namespace {

/// Collects live sizes, and remembers who set each.
class SizeSolver {
public:
  explicit SizeSolver(ModuleOp module) : dims(ProgramDims(module).getDims()) {}

  llvm::Error addFlag(StringRef name, int64_t size) {
    auto *dim = llvm::find_if(dims, [&](Dim each) { return each.name == name; });
    if (dim != dims.end())
      return add(*dim, size, "--size");
    auto names = llvm::map_range(dims, [](Dim each) { return each.name.getValue(); });
    return fail("--size names '{0}', but the program's run-time sizes are: {1}", name,
                dims.empty() ? "none" : llvm::join(names, ", "));
  }

  llvm::Error addTensor(const ProgramTensor &tensor, const Tensor &value) {
    ArrayRef<Dim> shape = tensor.storage.shape;
    DataType type = getDataType(tensor.storage.elementType);
    auto fits = [](Dim dim, int64_t size) { return !dim.isFixed() || dim.bound == size; };
    if (value.getType() != type || !llvm::all_of_zip(shape, value.getShape(), fits)) {
      auto sizes = llvm::map_range(shape, [](Dim dim) {
        return dim.isFixed() ? std::to_string(dim.bound) : dim.name.str();
      });
      return fail("'{0}' is {1}, but the program takes {2}[{3}]", tensor.name,
                  describe(value.getType(), value.getShape()), getName(type),
                  llvm::join(sizes, ", "));
    }
    for (auto [dim, size] : llvm::zip_equal(shape, value.getShape()))
      if (!dim.isFixed())
        if (llvm::Error error = add(dim, size, "'" + tensor.name + "'"))
          return error;
    return llvm::Error::success();
  }

  /// A size that nobody set is at its bound.
  LiveSizes finish() {
    for (Dim dim : dims)
      sizes.try_emplace(dim.name, dim.bound);
    return sizes;
  }

private:
  llvm::Error add(Dim dim, int64_t size, const std::string &source) {
    StringRef name = dim.name.getValue();
    if (size < 0 || size > dim.bound)
      return fail("{0} has {1} = {2}, but the program was compiled for 0 to {3}", source, name,
                  size, dim.bound);
    int64_t known = sizes.try_emplace(dim.name, size).first->second;
    const std::string &firstSource = sources.try_emplace(dim.name, source).first->second;
    if (known != size)
      return fail("{0} has {1} = {2}, but {3} has {1} = {4}", source, name, size, firstSource,
                  known);
    return llvm::Error::success();
  }

  Shape dims;
  LiveSizes sizes;
  DenseMap<StringAttr, std::string> sources;
};

} // namespace

/// Block scales and packed codes have sizes that are rounded up, so no live size follows from them.
static bool showsSizes(const ProgramTensor &tensor) {
  auto type = dyn_cast<QuantizedType>(tensor.entryValue.type);
  return !type || (tensor.part == kCodesPart && !type.isFp4());
}

static llvm::Expected<LiveSizes> solveSizes(const Program &program, const Schedule &schedule,
                                            const RunOptions &options, const TensorMap &given) {
  SizeSolver solver(program.module);
  for (const auto &[name, size] : options.sizes)
    if (llvm::Error error = solver.addFlag(name, size))
      return error;
  for (const ProgramTensor *tensor : schedule.inputs)
    if (auto found = given.find(tensor->name); found != given.end() && showsSizes(*tensor))
      if (llvm::Error error = solver.addTensor(*tensor, found->second))
        return error;
  return solver.finish();
}

static llvm::Error checkSpec(StringRef name, const Tensor &value, const TensorSpec &spec) {
  if (value.getType() == spec.type && value.getShape() == ArrayRef(spec.shape))
    return llvm::Error::success();
  return fail("'{0}' is {1}, but at these live sizes the program takes {2}", name,
              describe(value.getType(), value.getShape()), describe(spec.type, spec.shape));
}

/// A device cannot refuse lengths that lie in its own memory.
static llvm::Error checkLengths(StringRef name, const Tensor &lengths, int64_t longest) {
  for (int64_t length : lengths.toIntegers())
    if (length < 0 || length > longest)
      return fail("'{0}' holds the length {1}, but sequences have 0 to {2} tokens", name, length,
                  longest);
  return llvm::Error::success();
}

/// Whether the steps write `tensor` themselves. It must then not be given.
static llvm::Expected<bool> isWrittenBySteps(const ProgramTensor &tensor,
                                             const std::optional<WholeModel> &model,
                                             const RunOptions &options, bool isGiven) {
  if (!model && options.learningRate && tensor.entryValue.role == Role::OutputGradient) {
    if (isGiven)
      return fail("--inputs gives '{0}', which --learning-rate derives from the loss", tensor.name);
    return true;
  }
  if (model && &tensor == model->microbatch && options.training.microbatches > 1) {
    if (isGiven)
      return fail("both --inputs and --microbatches give '{0}'", tensor.name);
    return true;
  }
  if (!model || options.data.empty() || (&tensor != model->tokens && &tensor != model->labels))
    return false;
  if (isGiven)
    return fail("both --inputs and --data give '{0}'", tensor.name);
  return true;
}

/// A random rate would be of no use, so it has to come from the flag or from a file.
static llvm::Error addLearningRate(const ProgramTensor &rate, const RunOptions &options,
                                   TensorMap &given) {
  if (given.contains(rate.name) && options.learningRate)
    return fail("both --inputs and --learning-rate give '{0}'", rate.name);
  if (options.learningRate)
    given.emplace(rate.name, Tensor::fromFloats(DataType::F32, {}, *options.learningRate));
  if (!given.contains(rate.name))
    return fail("the optimizer needs --learning-rate, or '{0}' in --inputs", rate.name);
  return llvm::Error::success();
}

/// The gradients that the step's backward pass adds to, and their count. These start from zero.
static llvm::StringSet<> findSums(const Schedule &schedule) {
  llvm::StringSet<> names;
  for (func::FuncOp entry : schedule.step)
    for (EntryValue argument : llvm::map_range(entry.getArguments(), getEntryValue))
      if (argument.role == Role::Gradient && entry.getName() == kBackwardEntry) {
        names.insert(argument.name.getValue());
        names.insert(kMicrobatchName);
      }
  return names;
}

llvm::Expected<Inputs> runner::completeInputs(const Program &program, const Schedule &schedule,
                                              const RunOptions &options, TensorMap given) {
  Inputs inputs;
  if (llvm::Error error = solveSizes(program, schedule, options, given).moveInto(inputs.sizes))
    return error;
  std::optional<WholeModel> model = WholeModel::find(program);
  if (model && llvm::is_contained(schedule.inputs, model->learningRate))
    if (llvm::Error error = addLearningRate(*model->learningRate, options, given))
      return error;
  llvm::StringSet<> sums = findSums(schedule);
  for (const ProgramTensor *tensor : schedule.inputs) {
    const std::string &name = tensor->name;
    llvm::Expected<bool> isWritten =
        isWrittenBySteps(*tensor, model, options, given.contains(name));
    if (!isWritten)
      return isWritten.takeError();
    if (*isWritten)
      continue;
    Usage usage = model && tensor == model->labels
                      ? Usage{Usage::Indices, model->vocabulary}
                      : findUsage(program.module, *tensor, inputs.sizes);
    if (usage.kind == Usage::Offsets && !options.data.empty())
      return fail("--data knows no documents; compile the model without --documents");
    TensorSpec spec = getSpec(*tensor, inputs.sizes);
    if (tensor->entryValue.role == Role::PreparedWeight && program.shards.getRanks() > 1)
      return fail("each rank has its own '{0}'; give the weight that it is cast from", name);
    if (auto node = given.extract(name)) {
      if (llvm::Error error = checkSpec(name, node.mapped(), spec))
        return error;
      if (usage.kind == Usage::Lengths)
        if (llvm::Error error = checkLengths(name, node.mapped(), usage.longest))
          return error;
      if (model)
        if (llvm::Error error = model->checkValue(*tensor, node.mapped()))
          return error;
      inputs.tensors.insert(std::move(node));
    } else if (sums.contains(name)) {
      Bytes zeros(getElementCount(spec.shape) * getByteWidth(spec.type), std::byte{0});
      inputs.tensors.emplace(name, Tensor(spec.type, spec.shape, std::move(zeros)));
    } else if (auto own = model ? WholeModel::getDefault(*tensor, inputs.tensors) : std::nullopt) {
      inputs.tensors.emplace(name, *own);
    } else if (auto value = getDefaultValue(*tensor, usage, inputs.sizes, options.seed)) {
      inputs.tensors.emplace(name, *value);
    } else if (options.fillMissing) {
      inputs.tensors.emplace(name, drawValue(*tensor, usage, inputs.sizes, options.seed));
    } else {
      return fail("--inputs lacks '{0}', a {1}; add it, or draw it at random with --fill-missing",
                  name, describe(spec.type, spec.shape));
    }
    bool rounds = usage.kind == Usage::RoundingSeed ||
                  (usage.kind == Usage::Seed && name == model::kOptimizerSeed);
    if (rounds || (usage.kind == Usage::Seed && !options.data.empty()))
      inputs.advancingSeeds.push_back(tensor);
  }
  return inputs;
}

Tensor runner::getAdvancedSeed(const Inputs &inputs, const ProgramTensor &seed, int64_t step) {
  std::vector<int64_t> words = inputs.tensors.at(seed.name).toIntegers();
  words.back() = int64_t(uint64_t(words.back()) + step);
  return Tensor::fromIntegers(DataType::I64, {2}, words);
}

llvm::Error runner::advanceSeeds(const Inputs &inputs, int64_t step, Backend &backend) {
  for (const ProgramTensor *seed : inputs.advancingSeeds)
    if (llvm::Error error = backend.write(*seed, getAdvancedSeed(inputs, *seed, step)))
      return error;
  return llvm::Error::success();
}
