// The values of a program's size expressions for one choice of its dimensions.

#ifndef TE_RUNTIME_CORE_SIZES_H
#define TE_RUNTIME_CORE_SIZES_H

#include "runtime/format/Format.h"

namespace te::runtime {

class Sizes {
public:
  /// At the bounds. Throws if an expression is malformed or overflows there.
  explicit Sizes(const format::Program &program);

  /// Allocates nothing. Throws, and changes nothing, if a dimension is out of its bounds.
  void assign(std::span<const int64_t> live);

  int64_t operator[](uint32_t size) const { return values[size]; }
  std::span<const int64_t> getDimensions() const { return dimensions; }

private:
  void evaluate();

  const format::Program *program;
  std::vector<int64_t> dimensions;
  std::vector<int64_t> values;
};

} // namespace te::runtime

#endif // TE_RUNTIME_CORE_SIZES_H
