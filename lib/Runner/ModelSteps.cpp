#include "ModelSteps.h"

#include "Errors.h"
#include "TokenFile.h"
#include "te/Import/ModelNames.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using namespace mlir::te::runner;

namespace {

/// Cuts a file into batches, and starts again after the last whole one.
struct Batches {
  int64_t getTokens() const { return getElementCount(shape); }
  /// The label of a batch's last token lies after it.
  int64_t getCount() const { return (file.size() - 1) / getTokens(); }
  int64_t getStart(int64_t batch) const { return batch % getCount() * getTokens(); }

  Tensor read(int64_t batch, int64_t shift) const {
    return Tensor::fromIntegers(DataType::I32, shape,
                                file.read(getStart(batch) + shift, getTokens()));
  }

  TokenFile file;
  Extents shape;
};

} // namespace

/// Checks all that the run will read, so that a bad token does not end it late.
static llvm::Expected<Batches> openBatches(const WholeModel &model, const Inputs &inputs,
                                           const RunOptions &options, int64_t first) {
  llvm::Expected<TokenFile> file = TokenFile::open(options.data);
  if (!file)
    return file.takeError();
  Batches batches{std::move(*file), getSpec(*model.tokens, inputs.sizes).shape};
  int64_t tokens = batches.getTokens();
  if (tokens == 0)
    return fail("--data needs a batch with at least one token");
  if (batches.file.size() <= tokens)
    return fail("{0} has {1} tokens, but a batch with its labels takes {2}", options.data,
                batches.file.size(), tokens + 1);
  for (int64_t step : llvm::seq(std::min(options.steps, batches.getCount()))) {
    int64_t start = batches.getStart(first + step);
    for (auto [index, token] : llvm::enumerate(batches.file.read(start, tokens + 1)))
      if (token >= model.vocabulary)
        return fail("token {0} of {1} is {2}, but the vocabulary has the tokens 0 to {3}; was it "
                    "made with this model's tokenizer?",
                    start + int64_t(index), options.data, token, model.vocabulary - 1);
  }
  return batches;
}

static llvm::Error printStep(const WholeModel &model, const Schedule &schedule, int64_t step,
                             Backend &backend) {
  llvm::Expected<Tensor> loss = backend.read(*model.loss);
  if (!loss)
    return loss.takeError();
  std::string line = llvm::formatv("step {0}: loss {1:f4}", step, loss->toFloats().front());
  if (model.gradientNorm && schedule.calls(model::kOptimizerEntry)) {
    llvm::Expected<Tensor> read = backend.read(*model.gradientNorm);
    if (!read)
      return read.takeError();
    float norm = read->toFloats().front();
    line += std::isfinite(norm) ? llvm::formatv(", gradient norm {0:f4}", norm).str()
                                : ", skipped since the gradient norm is not finite";
  }
  llvm::outs() << line << '\n';
  llvm::outs().flush();
  return llvm::Error::success();
}

llvm::Error runner::runModelSteps(const WholeModel &model, const Schedule &schedule,
                                  const Inputs &inputs, const RunOptions &options,
                                  Backend &backend) {
  if (!schedule.calls(kForwardEntry))
    return fail("--data has no effect unless --entries has forward");
  // A resumed run goes on where its optimizer has got to.
  auto updates = inputs.tensors.find(model::kUpdates);
  int64_t first = updates == inputs.tensors.end() ? 0 : updates->second.toIntegers().front();
  std::optional<Batches> batches;
  if (!options.data.empty())
    if (llvm::Error error = openBatches(model, inputs, options, first).moveInto(batches))
      return error;

  for (int64_t done : llvm::seq(options.steps)) {
    int64_t step = first + done;
    if (batches)
      for (auto [tensor, shift] : {std::pair(model.tokens, 0), std::pair(model.labels, 1)})
        if (llvm::Error error = backend.write(*tensor, batches->read(step, shift)))
          return error;
    if (llvm::Error error = advanceSeeds(inputs, step, backend))
      return error;
    if (llvm::Error error = runEntries(backend, schedule.step, options.record))
      return error;
    if (llvm::Error error = printStep(model, schedule, step + 1, backend))
      return error;
  }
  return llvm::Error::success();
}
