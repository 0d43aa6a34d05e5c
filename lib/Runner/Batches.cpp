#include "Batches.h"

#include "Errors.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using namespace mlir::te::runner;

llvm::Expected<Batches> Batches::open(StringRef path, const WholeModel &model,
                                      const LiveSizes &sizes, int64_t first, int64_t count) {
  llvm::Expected<TokenFile> file = TokenFile::open(path);
  if (!file)
    return file.takeError();
  // Any bytes at all would pass for such a model's tokens.
  if (file->getBits() == 16 && model.vocabulary > (1 << 16))
    return fail("{0} has 16-bit tokens, which cannot hold a vocabulary of {1}; write 32-bit "
                "tokens after the header of llm.c, as examples/tokenize_text.py does",
                path, model.vocabulary);
  Batches batches(std::move(*file), model, sizes);
  int64_t tokens = batches.getTokens();
  if (tokens == 0)
    return fail("--data needs a batch with at least one token");
  if (batches.file.size() <= tokens)
    return fail("{0} has {1} tokens, but a batch with its labels takes {2}", path,
                batches.file.size(), tokens + 1);
  for (int64_t batch : llvm::seq(std::min(count, batches.getCount()))) {
    int64_t start = batches.getStart(first + batch);
    for (auto [index, token] : llvm::enumerate(batches.file.read(start, tokens + 1)))
      if (token >= model.vocabulary)
        return fail("token {0} of {1} is {2}, but the vocabulary has the tokens 0 to {3}; was it "
                    "made with this model's tokenizer?",
                    start + int64_t(index), path, token, model.vocabulary - 1);
  }
  return batches;
}

void Batches::write(int64_t batch, std::vector<Command> &commands) const {
  for (auto [tensor, shift] : {std::pair(model.tokens, 0), std::pair(model.labels, 1)})
    commands.emplace_back(WriteCommand{
        tensor, Tensor::fromIntegers(DataType::I32, shape,
                                     file.read(getStart(batch) + shift, getTokens()))});
}
