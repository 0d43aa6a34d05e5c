#include "Checkpoint.h"

#include "Errors.h"
#include "WholeModel.h"
#include "te/Import/ModelNames.h"
#include "te/Runner/Safetensors.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using namespace mlir::te::runner;

/// torch.compile puts `_orig_mod.` before the names below each module that it wraps.
static std::string unwrap(StringRef name) {
  SmallVector<StringRef> parts;
  name.split(parts, '.');
  llvm::erase(parts, "_orig_mod");
  return llvm::join(parts, ".");
}

/// The names under which a checkpoint may have the tensor `name`, starting with that.
static SmallVector<std::string> getSpellings(StringRef name, bool isWholeModel) {
  SmallVector<std::string> spellings = {unwrap(name)};
  // In memory, Mixtral's experts lie where those of other models do.
  if (auto [before, after] = name.split("block_sparse_moe."); !after.empty())
    spellings.push_back((before + "mlp." + after).str());
  // A model that was saved without its output layer has no prefix.
  if (isWholeModel && (name.consume_front("model.") || name.consume_front("transformer.")))
    llvm::append_range(spellings, getSpellings(name, /*isWholeModel=*/false));
  return spellings;
}

/// The linear layers of one expert that a stacked parameter joins, or none for another parameter.
static SmallVector<StringRef> getExpertParts(StringRef name, size_t rank, bool isNumbered) {
  if (rank == 3 && name.ends_with(".experts.down_proj"))
    return {isNumbered ? "w2" : "down_proj"};
  if (rank == 3 && name.ends_with(".experts.gate_up_proj"))
    return {isNumbered ? "w1" : "gate_proj", isNumbered ? "w3" : "up_proj"};
  return {};
}

static std::string getExpertWeight(StringRef module, int64_t expert, StringRef part) {
  return llvm::formatv("{0}.{1}.{2}.weight", module, expert, part);
}

void runner::addAsInCheckpoints(StringRef name, const Tensor &value, TensorMap &tensors) {
  ArrayRef<int64_t> shape = value.getShape();
  SmallVector<StringRef> parts =
      getExpertParts(name, shape.size(), /*isNumbered=*/name.contains(".block_sparse_moe."));
  if (parts.empty()) {
    tensors.emplace(name, value);
    return;
  }
  int64_t rows = shape[1] / std::ssize(parts), first = 0;
  Tensor matrix = value.reshape({value.getRows(), value.getColumns()});
  for (int64_t expert : llvm::seq(shape[0]))
    for (StringRef part : parts) {
      tensors.emplace(getExpertWeight(name.rsplit('.').first, expert, part),
                      matrix.slice(0, first, rows));
      first += rows;
    }
}

namespace {

/// The tensors of a checkpoint, or those of one block by their names below its prefix.
class Checkpoint {
public:
  Checkpoint(std::vector<SafetensorsFile> shards, std::optional<int64_t> index, bool isWholeModel)
      : shards(std::move(shards)), index(index), isWholeModel(isWholeModel) {
    if (!index)
      prefixes.emplace_back();
    else
      for (StringRef blocks : {"model.layers", "layers", "transformer.h", "h"})
        prefixes.push_back(llvm::formatv("{0}.{1}.", blocks, *index));
    for (const std::string &prefix : prefixes)
      for (const SafetensorsFile &shard : this->shards)
        for (const std::string &name : shard.getNames())
          if (std::string plain = unwrap(name); plain.starts_with(prefix))
            entries.try_emplace(plain.substr(prefix.size()), &shard, name);
  }

  /// Reads an embedding that is the output layer's weight too, and may be stored as either or both.
  llvm::Expected<Tensor> readTied(const std::string &embedding) {
    std::string head = model::kHeadWeight.str();
    if (!contains(head) || !contains(embedding))
      return read(contains(head) ? head : embedding);
    llvm::Expected<Tensor> own = read(embedding);
    if (!own)
      return own;
    llvm::Expected<Tensor> other = read(head);
    if (other && other->getBytes() != own->getBytes())
      return fail("the model ties '{0}' to '{1}', but they differ in --weights; set "
                  "tie_word_embeddings to false in the config",
                  head, embedding);
    return other;
  }

  llvm::Expected<Tensor> readParameter(const ProgramTensor &parameter) {
    StringRef module = StringRef(parameter.name).rsplit('.').first;
    ArrayRef<Dim> shape = parameter.storage.shape;
    SmallVector<StringRef> parts = getExpertParts(
        parameter.name, shape.size(), /*isNumbered=*/contains(getExpertWeight(module, 0, "w1")));
    if (parts.empty() || contains(parameter.name))
      return read(parameter.name);
    return stackExperts(module, shape[0].bound, parts);
  }

  /// A config of another model may fit every shape, and yet leave out the block's biases or norms.
  void noteUnusedParameters() const {
    SmallVector<StringRef> unused;
    for (StringRef name : llvm::make_first_range(entries)) {
      // What has no weight beside it is a buffer, such as the causal mask `attn.bias` of GPT-2.
      std::string weight = name.take_front(name.rfind('.') + 1).str() + "weight";
      // A file of --outputs also has each parameter's gradient and moments, under a prefix.
      bool isDerived = isWholeModel && used.contains(name.split('.').second);
      if (!used.contains(name) && entries.contains(weight) && !isDerived)
        unused.push_back(name);
    }
    if ((index || isWholeModel) && !unused.empty())
      note("the program does not use these parameters of " +
           (index ? "layer " + std::to_string(*index) : "the checkpoint") + ": " +
           llvm::join(unused, ", "));
  }

private:
  /// Each has its file, and its whole name there.
  using Entries = std::map<std::string, std::pair<const SafetensorsFile *, std::string>>;

  Entries::const_iterator find(StringRef name) const {
    for (const std::string &spelling : getSpellings(name, isWholeModel))
      if (auto entry = entries.find(spelling); entry != entries.end())
        return entry;
    return entries.end();
  }

  bool contains(StringRef name) const { return find(name) != entries.end(); }

  llvm::Expected<Tensor> read(const std::string &name) {
    if (auto entry = find(name); entry != entries.end()) {
      used.insert(entry->first);
      return entry->second.first->read(entry->second.second);
    }
    if (isWholeModel)
      return fail("--weights has no tensor '{0}'; give every shard of a checkpoint of this model",
                  name);
    if (!index)
      return fail("--weights has no tensor '{0}'; choose a block of the checkpoint with --layer, "
                  "or all of a config's model with --whole-model",
                  name);
    return fail("--weights has no '{0}' for layer {1}; looked for {2}", name, *index,
                llvm::join(prefixes, name + ", ") + name);
  }

  /// Checkpoints have the linear layers `parts` of each expert apart.
  llvm::Expected<Tensor> stackExperts(StringRef module, int64_t experts,
                                      ArrayRef<StringRef> parts) {
    std::vector<Tensor> weights;
    for (int64_t expert : llvm::seq(experts)) {
      for (StringRef part : parts) {
        std::string name = getExpertWeight(module, expert, part);
        llvm::Expected<Tensor> weight = read(name);
        if (!weight)
          return weight;
        weights.push_back(*weight);
        if (weight->getShape().size() != 2 || weight->getShape() != weights.front().getShape() ||
            weight->getType() != weights.front().getType())
          return fail("'{0}' is {1}, but the experts' weights must be matrices of one type", name,
                      describe(weight->getType(), weight->getShape()));
      }
    }
    const Tensor &first = weights.front();
    return Tensor::concat(weights, 0)
        .reshape({experts, std::ssize(parts) * first.getRows(), first.getColumns()});
  }

  std::vector<SafetensorsFile> shards;
  std::optional<int64_t> index;
  bool isWholeModel;
  SmallVector<std::string> prefixes;
  Entries entries;
  llvm::StringSet<> used;
};

} // namespace

static bool isHighPrecision(DataType type) {
  return type == DataType::F32 || type == DataType::F16 || type == DataType::BF16;
}

/// FP8 weights mean nothing without their scales, so they are left to fail the check of types.
static Tensor convert(const Tensor &value, const ProgramTensor &tensor) {
  DataType type = getDataType(tensor.storage.elementType);
  if (!isHighPrecision(value.getType()) || !isHighPrecision(type))
    return value;
  return Tensor::fromFloats(type, value.getShape(), value.toFloats());
}

llvm::Error runner::readCheckpoint(const Program &program, const RunOptions &options,
                                   TensorMap &given) {
  std::vector<SafetensorsFile> shards;
  for (const std::string &path : options.weights) {
    llvm::Expected<SafetensorsFile> shard = SafetensorsFile::open(path);
    if (!shard)
      return shard.takeError();
    shards.push_back(std::move(*shard));
  }
  auto parameters = llvm::make_filter_range(program.tensors, [](const ProgramTensor &tensor) {
    return tensor.entryValue.role == Role::Parameter;
  });
  if (parameters.empty())
    return fail("--weights has no effect: the program has no parameters");
  std::optional<WholeModel> model = WholeModel::find(program);
  if (model && options.compile.layer)
    return fail("--layer has no effect on a whole model, which has every block");
  auto findParameter = [&](const Twine &name) -> const ProgramTensor * {
    auto found = llvm::find_if(
        parameters, [name = name.str()](const ProgramTensor &each) { return each.name == name; });
    return found == parameters.end() ? nullptr : &*found;
  };
  const ProgramTensor *tied =
      model && !findParameter(model::kHeadWeight) ? model->embedding : nullptr;

  Checkpoint checkpoint(std::move(shards), options.compile.layer, model.has_value());
  bool readsAll = true;
  for (const ProgramTensor &parameter : parameters) {
    if (model && parameter.name.starts_with(model::kMasterPrefix))
      continue;
    if (given.contains(parameter.name)) {
      if (!options.weightsAreImplied)
        return fail("both --inputs and --weights give '{0}'", parameter.name);
      readsAll = false;
      continue;
    }
    llvm::Expected<Tensor> value = &parameter == tied ? checkpoint.readTied(parameter.name)
                                                      : checkpoint.readParameter(parameter);
    if (!value)
      return value.takeError();
    const Tensor &weight = given.emplace(parameter.name, convert(*value, parameter)).first->second;
    const ProgramTensor *master =
        model ? findParameter(model::kMasterPrefix + parameter.name) : nullptr;
    if (!master)
      continue;
    // A master copy keeps the bits that BF16 has no room for.
    auto [copy, isNew] = given.emplace(master->name, convert(*value, *master));
    if (!isNew && convert(copy->second, parameter).getBytes() != weight.getBytes())
      return fail("'{0}' of --inputs is not a copy of the checkpoint's '{1}', and would replace it "
                  "in the first step; take the state and the weights from one checkpoint",
                  master->name, parameter.name);
  }
  if (readsAll)
    checkpoint.noteUnusedParameters();
  return llvm::Error::success();
}
