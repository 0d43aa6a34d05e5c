// Attention by cuDNN. Its frontend is slow to compile, so only Attention.cpp includes it.

#ifndef TE_RUNTIME_CUDA_ATTENTION_H
#define TE_RUNTIME_CUDA_ATTENTION_H

#include "runtime/core/Executor.h"
#include "runtime/cuda/Driver.h"

#include <variant>

struct cudnnContext;

namespace te::runtime {

/// One attention command, built for one choice of sizes.
class AttentionPlan {
public:
  virtual ~AttentionPlan() = default;

  /// cuDNN may leave the rows of padding tokens unwritten.
  virtual void run(const Frame &frame) const = 0;
};

class Cudnn {
public:
  /// For the current context.
  explicit Cudnn(const Driver &driver);

  /// A plan that must not outlive this object, or cuDNN's reason for refusing the positive `sizes`.
  std::variant<std::unique_ptr<AttentionPlan>, std::string> plan(const format::Attention &attention,
                                                                 const Sizes &sizes) const;

private:
  const Driver &driver;
  /// The handle's stream while it plans: the caller may have destroyed that of the last run.
  Owned<CUstream> idleStream;
  Owned<cudnnContext *> handle;
};

} // namespace te::runtime

#endif // TE_RUNTIME_CUDA_ATTENTION_H
