// Where the saved values lie in their arena, for one choice of a program's dimensions.

#ifndef TE_RUNTIME_CORE_SAVEDLAYOUT_H
#define TE_RUNTIME_CORE_SAVEDLAYOUT_H

#include "runtime/core/Sizes.h"

namespace te::runtime {

/// The values keep their order and alignment, and move up as those before them shrink.
class SavedLayout {
public:
  struct Range {
    int64_t offset, bytes;
  };

  /// `program` has been validated.
  SavedLayout(const format::Program &program, const Sizes &sizes);

  /// Allocates nothing.
  void assign(const Sizes &sizes);

  int64_t getBytes() const { return bytes; }
  Range locate(const format::Buffer &buffer) const;

private:
  const format::Program *program;
  /// For each of Program.saved_values.
  std::vector<Range> ranges;
  int64_t bytes;
};

/// The index of the first saved value that does not lie before `place` at the bounds.
uint32_t findSavedValue(const format::Program &program, int64_t place);

} // namespace te::runtime

#endif // TE_RUNTIME_CORE_SAVEDLAYOUT_H
