// A file of tokens, cut into the batches of a whole model.

#ifndef TE_LIB_RUNNER_BATCHES_H
#define TE_LIB_RUNNER_BATCHES_H

#include "TokenFile.h"
#include "WholeModel.h"

namespace mlir::te::runner {

/// After the last whole batch, the file starts again.
class Batches {
public:
  /// Checks the `count` batches from `first` on, so that a bad token does not end a run late.
  static llvm::Expected<Batches> open(StringRef path, const WholeModel &model,
                                      const LiveSizes &sizes, int64_t first, int64_t count);

  /// In one batch.
  int64_t getTokens() const { return interpreter::getElementCount(shape); }
  /// The label of a batch's last token lies after it.
  int64_t getCount() const { return (file.size() - 1) / getTokens(); }

  /// Appends the commands that write the tokens and the labels of a batch.
  void write(int64_t batch, std::vector<Command> &commands) const;

private:
  Batches(TokenFile file, const WholeModel &model, const LiveSizes &sizes)
      : file(std::move(file)), model(model), shape(getSpec(*model.tokens, sizes).shape) {}

  int64_t getStart(int64_t batch) const { return batch % getCount() * getTokens(); }

  TokenFile file;
  WholeModel model;
  interpreter::Extents shape;
};

} // namespace mlir::te::runner

#endif // TE_LIB_RUNNER_BATCHES_H
