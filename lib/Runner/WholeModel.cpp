#include "WholeModel.h"

#include "Errors.h"
#include "dialects/te/Microbatches.h"
#include "te/Import/ModelNames.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using namespace mlir::te::runner;

std::optional<WholeModel> WholeModel::find(const Program &program) {
  auto findTensor = [&](StringRef name, DataType type, size_t rank) -> const ProgramTensor * {
    const ProgramTensor *found = program.findTensor(name);
    bool fits = found && found->storage.shape.size() == rank &&
                getDataType(found->storage.elementType) == type;
    return fits ? found : nullptr;
  };
  using enum DataType;
  const ProgramTensor *embedding = findTensor(model::kLlamaEmbedding, BF16, 2);
  if (!embedding)
    embedding = findTensor(model::kGpt2Embedding, BF16, 2);
  const ProgramTensor *tokens = findTensor(model::kTokens, I32, 2);
  if (!embedding || !tokens)
    return std::nullopt;
  WholeModel found{.vocabulary = embedding->storage.shape.front().bound,
                   .embedding = embedding,
                   .tokens = tokens,
                   .labels = findTensor(model::kLabels, I32, 2),
                   .loss = findTensor(model::kLoss, F32, 0),
                   .learningRate = findTensor(model::kLearningRate, F32, 0),
                   .gradientNorm = findTensor(kGradientNormName, F32, 0),
                   .updates = findTensor(model::kUpdates, I32, 0),
                   .microbatch = findTensor(kMicrobatchName, I32, 0)};
  // A program of the user's own may share some of the names.
  bool hasEnd =
      found.labels ? found.loss != nullptr : findTensor(model::kLogits, BF16, 3) != nullptr;
  bool agrees = !found.learningRate == !found.gradientNorm &&
                !found.learningRate == !found.updates && (found.labels || !found.learningRate);
  return hasEnd && agrees ? std::optional(found) : std::nullopt;
}

llvm::Error WholeModel::checkFlags(const RunOptions &options) const {
  if (!labels && (options.learningRate || !options.data.empty()))
    return fail("--{0} needs a loss, and a model under --inference has none",
                options.learningRate ? "learning-rate" : "data");
  if (options.learningRate && !learningRate)
    return fail(
        "--learning-rate trains a whole model only if it is compiled with --optimizer adamw");
  return llvm::Error::success();
}

llvm::Error WholeModel::checkValue(const ProgramTensor &tensor, const Tensor &value) const {
  if (&tensor == updates && value.toIntegers().front() < 0)
    return fail("'{0}' counts the optimizer's updates, so it cannot be negative", tensor.name);
  bool isLabels = &tensor == labels;
  if (&tensor != tokens && !isLabels)
    return llvm::Error::success();
  for (auto [index, token] : llvm::enumerate(value.toIntegers()))
    if ((token < 0 || token >= vocabulary) && !(isLabels && token == model::kIgnoredLabel))
      return fail("'{0}' holds {1} at [{2}, {3}], but the vocabulary has the tokens 0 to {4}{5}",
                  tensor.name, token, int64_t(index) / value.getColumns(),
                  int64_t(index) % value.getColumns(), vocabulary - 1,
                  isLabels ? ", and only -100 is ignored" : "");
  return llvm::Error::success();
}

std::optional<Tensor> WholeModel::getDefault(const ProgramTensor &tensor, const TensorMap &known) {
  StringRef name = tensor.name;
  if (name.consume_front("grad.") && name == model::kLoss)
    return Tensor::fromFloats(DataType::F32, {}, 1.0F);
  name = tensor.name;
  if (auto parameter = name.consume_front(model::kMasterPrefix) ? known.find(name) : known.end();
      parameter != known.end())
    return Tensor::fromFloats(DataType::F32, parameter->second.getShape(),
                              parameter->second.toFloats());
  return std::nullopt;
}
