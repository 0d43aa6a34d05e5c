// What a Gemm command becomes at its live sizes.
//
// It is one call of cuBLASLt, except under FP32 block scales. There the library wants rows in
// multiples of 8, and takes no pitch for the scales. So the last few rows get a call of their own
// into the staging memory, and scales whose pitch is not the call's are copied there first.

#ifndef TE_RUNTIME_CORE_GEMMSTEPS_H
#define TE_RUNTIME_CORE_GEMMSTEPS_H

#include "runtime/core/Sizes.h"

#include <array>
#include <optional>
#include <variant>

namespace te::runtime {

/// A product that cuBLASLt takes as it is. Types, pitches and all else are the command's.
struct GemmCall {
  const format::Gemm *command;
  /// Its first row in the command's result.
  int64_t firstRow;
  /// `k` takes in the zeros that follow each row of codes.
  int64_t m, n, k;
  format::Address a, b, result;
  std::optional<format::Address> aScale, bScale;
};

/// A copy between two pitched ranges of device memory. Lengths are in bytes.
struct RowCopy {
  format::Address from;
  int64_t fromPitch;
  format::Address to;
  int64_t toPitch;
  int64_t rows;
  int64_t rowBytes;
};

class GemmSteps {
public:
  using Step = std::variant<GemmCall, RowCopy>;

  /// The command's sizes must be positive. Allocates nothing.
  GemmSteps(const format::Gemm &gemm, const Sizes &sizes);

  const Step *begin() const { return steps.data(); }
  const Step *end() const { return steps.data() + count; }

private:
  void addRows(GemmCall call, int64_t firstRow, int64_t rows, format::Address scaleStaging);
  /// Where a call finds the scales of `rows` rows of `matrix`, from `firstRow` on.
  std::optional<format::Address> placeScales(const format::Matrix &matrix, int64_t firstRow,
                                             int64_t rows, format::Address staging);

  const format::Gemm &gemm;
  const Sizes &sizes;
  /// Two calls, three copies of scales and one of the result.
  std::array<Step, 6> steps{};
  size_t count = 0;
};

} // namespace te::runtime

#endif // TE_RUNTIME_CORE_GEMMSTEPS_H
