#include "runtime/core/Sizes.h"
#include "runtime/core/Error.h"

#include <algorithm>

namespace te::runtime {

Sizes::Sizes(const format::Program &program) : program(&program), values(program.sizes()->size()) {
  for (const format::Dimension *dimension : *program.dimensions()) {
    if (dimension->bound() < 0)
      fail(TE_INVALID_ARTIFACT, "dimension '", dimension->name()->c_str(),
           "' has a negative bound");
    dimensions.push_back(dimension->bound());
  }
  evaluate();
}

void Sizes::assign(std::span<const int64_t> live) {
  if (live.size() != dimensions.size())
    fail(TE_INVALID_ARGUMENT, "got ", live.size(), " sizes for a program with ", dimensions.size(),
         " dimensions");
  for (uint32_t index = 0; index < live.size(); ++index) {
    const format::Dimension &dimension = *program->dimensions()->Get(index);
    if (live[index] < 0 || live[index] > dimension.bound())
      fail(TE_INVALID_ARGUMENT, "dimension '", dimension.name()->c_str(), "' is ", live[index],
           ", but the program was compiled for 0 to ", dimension.bound());
  }
  std::ranges::copy(live, dimensions.begin());
  evaluate();
}

void Sizes::evaluate() {
  for (uint32_t index = 0; index < values.size(); ++index) {
    const format::Size &size = *program->sizes()->Get(index);
    auto require = [&](bool condition, const char *problem) {
      if (!condition)
        fail(TE_INVALID_ARTIFACT, "size ", index, " ", problem);
    };
    auto operand = [&](int64_t node) {
      require(node >= 0 && node < index, "does not refer to an earlier size");
      return values[node];
    };
    int64_t &value = values[index];
    switch (size.op()) {
    case format::SizeOp::Constant:
      require(size.lhs() >= 0, "is negative");
      value = size.lhs();
      break;
    case format::SizeOp::Dimension:
      require(size.lhs() >= 0 && size.lhs() < std::ssize(dimensions), "refers to no dimension");
      value = dimensions[size.lhs()];
      break;
    case format::SizeOp::Add:
      require(!__builtin_add_overflow(operand(size.lhs()), operand(size.rhs()), &value),
              "overflows");
      break;
    case format::SizeOp::Multiply:
      require(!__builtin_mul_overflow(operand(size.lhs()), operand(size.rhs()), &value),
              "overflows");
      break;
    case format::SizeOp::CeilDivide: {
      // A constant divisor keeps sizes monotonic, so what holds at the bounds holds below them.
      const int64_t dividend = operand(size.lhs()), divisor = operand(size.rhs());
      require(divisor > 0 && program->sizes()->Get(size.rhs())->op() == format::SizeOp::Constant,
              "does not divide by a positive constant");
      value = dividend / divisor + (dividend % divisor != 0 ? 1 : 0);
      break;
    }
    default:
      require(false, "has an unknown operation");
    }
  }
}

} // namespace te::runtime
