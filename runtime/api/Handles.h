// What the files that implement te/runtime.h share.

#ifndef TE_RUNTIME_API_HANDLES_H
#define TE_RUNTIME_API_HANDLES_H

#include "runtime/core/Artifact.h"
#include "runtime/core/Error.h"

struct te_artifact {
  explicit te_artifact(std::shared_ptr<const te::runtime::Artifact> source);

  std::shared_ptr<const te::runtime::Artifact> artifact;
  te_artifact_info info;
  std::vector<te_dimension_info> dimensions;
  std::vector<te_tensor_info> tensors;
  std::vector<te_entry_info> entries;
  std::vector<te_group_info> groups;
  /// The lists that `tensors` points to.
  std::vector<std::vector<int64_t>> axes;
};

namespace te::runtime {
class Communicator;
} // namespace te::runtime

struct te_communicator {
  std::shared_ptr<te::runtime::Communicator> shared;
};

namespace te::runtime {

/// The status for the exception that is being handled.
te_status *captureException() noexcept;

template <typename Body>
te_status *toStatus(const Body &body) noexcept {
  try {
    body();
    return nullptr;
  } catch (...) {
    return captureException();
  }
}

/// `*pointer`, which the caller of the C API knows as `name`.
template <typename Pointee>
Pointee &require(Pointee *pointer, const char *name) {
  if (!pointer)
    fail(TE_INVALID_ARGUMENT, name, " is NULL");
  return *pointer;
}

template <typename Element>
std::span<const Element> requireList(const Element *data, size_t size, const char *name) {
  if (size > 0)
    require(data, name);
  return {data, size};
}

} // namespace te::runtime

#endif // TE_RUNTIME_API_HANDLES_H
