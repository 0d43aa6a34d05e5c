#include "runtime/core/SavedLayout.h"
#include "te/runtime.h"

#include <algorithm>
#include <ranges>

namespace te::runtime {

uint32_t findSavedValue(const format::Program &program, int64_t place) {
  const auto indices = std::views::iota(0U, uint32_t(format::getSize(program.saved_values())));
  const auto found = std::ranges::partition_point(
      indices, [&](uint32_t index) { return program.saved_values()->Get(index)->place() < place; });
  return found - indices.begin();
}

SavedLayout::SavedLayout(const format::Program &program, const Sizes &sizes)
    : program(&program), ranges(format::getSize(program.saved_values())),
      bytes(program.saved_bytes()) {
  assign(sizes);
}

void SavedLayout::assign(const Sizes &sizes) {
  constexpr int64_t kAlignment = TE_ARENA_ALIGNMENT;
  int64_t end = 0;
  for (uint32_t index = 0; index < ranges.size(); ++index) {
    const int64_t offset = (end + kAlignment - 1) / kAlignment * kAlignment;
    ranges[index] = {offset, sizes[program->saved_values()->Get(index)->bytes()]};
    bytes = end = offset + ranges[index].bytes;
  }
}

SavedLayout::Range SavedLayout::locate(const format::Buffer &buffer) const {
  if (ranges.empty())
    return {buffer.place(), buffer.bytes()};
  // An empty buffer is not listed, and may be the last.
  const uint32_t index = findSavedValue(*program, buffer.place());
  if (index == ranges.size())
    return {bytes, 0};
  return {ranges[index].offset, std::min(ranges[index].bytes, buffer.bytes())};
}

} // namespace te::runtime
