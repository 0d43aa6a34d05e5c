#include "Checkpoint.h"

#include "Errors.h"
#include "te/Runner/Safetensors.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using namespace mlir::te::runner;

namespace {

/// The tensors of one block of a checkpoint, by their names below its prefix.
class Layer {
public:
  Layer(std::vector<SafetensorsFile> shards, std::optional<int64_t> index)
      : shards(std::move(shards)), index(index) {
    if (!index)
      prefixes.emplace_back();
    else
      for (StringRef blocks : {"model.layers", "layers", "transformer.h", "h"})
        prefixes.push_back(llvm::formatv("{0}.{1}.", blocks, *index));
    for (const std::string &prefix : prefixes)
      for (const SafetensorsFile &shard : this->shards)
        for (const std::string &name : shard.getNames())
          if (name.starts_with(prefix))
            entries.try_emplace(name.substr(prefix.size()), &shard, name);
  }

  llvm::Expected<Tensor> readParameter(const ProgramTensor &parameter) {
    auto [module, projection] = StringRef(parameter.name).rsplit('.');
    ArrayRef<Dim> shape = parameter.storage.shape;
    if (entries.contains(parameter.name) || !module.ends_with(".experts") || shape.size() != 3)
      return read(parameter.name);
    bool isNumbered = entries.contains((module + ".0.w1.weight").str());
    if (projection == "down_proj")
      return stackExperts(module, shape[0].bound, {isNumbered ? "w2" : "down_proj"});
    if (projection == "gate_up_proj")
      return stackExperts(module, shape[0].bound,
                          {isNumbered ? "w1" : "gate_proj", isNumbered ? "w3" : "up_proj"});
    return read(parameter.name);
  }

  /// A config of another model may fit every shape, and yet leave out the block's biases or norms.
  void noteUnusedParameters() const {
    SmallVector<StringRef> unused;
    for (StringRef name : llvm::make_first_range(entries)) {
      // What has no weight beside it is a buffer, such as the causal mask `attn.bias` of GPT-2.
      std::string weight = name.take_front(name.rfind('.') + 1).str() + "weight";
      if (!used.contains(name) && entries.contains(weight))
        unused.push_back(name);
    }
    if (index && !unused.empty())
      note("the program does not use these parameters of layer " + Twine(*index) + ": " +
           llvm::join(unused, ", "));
  }

private:
  llvm::Expected<Tensor> read(const std::string &name) {
    used.insert(name);
    if (auto entry = entries.find(name); entry != entries.end())
      return entry->second.first->read(entry->second.second);
    if (!index)
      return fail("--weights has no tensor '{0}'; choose a block of the checkpoint with --layer",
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
        std::string name = llvm::formatv("{0}.{1}.{2}.weight", module, expert, part);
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
  SmallVector<std::string> prefixes;
  /// Each with its file, and its whole name there.
  std::map<std::string, std::pair<const SafetensorsFile *, std::string>> entries;
  llvm::StringSet<> used;
};

} // namespace

static bool isHighPrecision(DataType type) {
  return type == DataType::F32 || type == DataType::F16 || type == DataType::BF16;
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
  Layer layer(std::move(shards), options.compile.layer);
  for (const ProgramTensor &parameter : parameters) {
    if (given.contains(parameter.name))
      return fail("both --inputs and --weights give '{0}'", parameter.name);
    llvm::Expected<Tensor> value = layer.readParameter(parameter);
    if (!value)
      return value.takeError();
    // FP8 weights mean nothing without their scales, so they are left to fail the check of types.
    DataType type = getDataType(parameter.storage.elementType);
    if (isHighPrecision(value->getType()) && isHighPrecision(type))
      *value = Tensor::fromFloats(type, value->getShape(), value->toFloats());
    given.emplace(parameter.name, *value);
  }
  layer.noteUnusedParameters();
  return llvm::Error::success();
}
