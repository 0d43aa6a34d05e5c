// Values for the tensors that no file gives.

#ifndef TE_LIB_RUNNER_DEFAULTS_H
#define TE_LIB_RUNNER_DEFAULTS_H

#include "te/Runner/Backend.h"

namespace mlir::te::runner {

/// What the ops of a program take a tensor for.
struct Usage {
  enum Kind : uint8_t {
    Data,
    Gamma,
    Scale,
    Positions,
    Seed,
    RoundingSeed,
    Lengths,
    /// Of packed sequences.
    Offsets,
    GroupSizes,
    GroupOffsets,
    Experts,
    Rows,
    /// Of the rows of a table.
    Indices,
    /// Integers that only maps read, such as labels or the number of a step.
    Numbers,
    StackedWeights
  };
  Kind kind = Data;
  /// For lengths: the tokens that each sequence has room for. For offsets: all tokens. For groups:
  /// an equal share of the rows. For experts and indices: how many there are to choose from.
  int64_t longest = 0;
};

Usage findUsage(ModuleOp module, const ProgramTensor &tensor, const LiveSizes &sizes);

/// The initial state, the positions from 0 on, or a seed. Nothing else has a default.
std::optional<Tensor> getDefaultValue(const ProgramTensor &tensor, Usage usage,
                                      const LiveSizes &sizes, uint64_t seed);

/// Random values on a scale that suits the tensor's role and usage.
Tensor drawValue(const ProgramTensor &tensor, Usage usage, const LiveSizes &sizes, uint64_t seed);

/// Normally distributed values that depend on nothing but these arguments.
interpreter::Floats drawNormal(StringRef name, uint64_t seed, int64_t count, float mean = 0,
                               float deviation = 1);

} // namespace mlir::te::runner

#endif // TE_LIB_RUNNER_DEFAULTS_H
