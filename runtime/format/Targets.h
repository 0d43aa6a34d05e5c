// Which GPUs an artifact's target runs on.

#ifndef TE_RUNTIME_FORMAT_TARGETS_H
#define TE_RUNTIME_FORMAT_TARGETS_H

#include <optional>
#include <string_view>

namespace te::format {

/// 90 for "sm_90a". Nothing if `target` is not of that form.
std::optional<int> parseComputeCapability(std::string_view target);

/// Whether cubins for `target` run on a GPU.
bool runsOn(std::string_view target, int computeCapability);

/// The best of the compiler's targets for a GPU, if any runs on it.
std::optional<std::string_view> chooseTarget(int computeCapability);

} // namespace te::format

#endif // TE_RUNTIME_FORMAT_TARGETS_H
