#include "runtime/format/Targets.h"

#include <charconv>
#include <memory>

namespace te::format {

std::optional<int> parseComputeCapability(std::string_view target) {
  if (!target.starts_with("sm_"))
    return std::nullopt;
  target.remove_prefix(3);
  if (target.ends_with('a') || target.ends_with('f'))
    target.remove_suffix(1);
  int capability = 0;
  const char *end = std::to_address(target.end());
  auto [stop, error] = std::from_chars(std::to_address(target.begin()), end, capability);
  if (error != std::errc() || stop != end || capability < 10)
    return std::nullopt;
  return capability;
}

bool runsOn(std::string_view target, int computeCapability) {
  const int wanted = parseComputeCapability(target).value_or(0);
  // A cubin runs on later minor versions too, unless it uses one version's own instructions.
  if (target.ends_with('a'))
    return computeCapability == wanted;
  return computeCapability / 10 == wanted / 10 && computeCapability >= wanted;
}

std::optional<std::string_view> chooseTarget(int computeCapability) {
  for (std::string_view target : {"sm_121a", "sm_120a", "sm_120f", "sm_103a", "sm_100a", "sm_100f",
                                  "sm_90a", "sm_89", "sm_80"})
    if (runsOn(target, computeCapability))
      return target;
  return std::nullopt;
}

} // namespace te::format
