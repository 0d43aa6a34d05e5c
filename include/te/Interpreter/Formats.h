// Element formats, and their conversions from and to FP32.

#ifndef TE_INTERPRETER_FORMATS_H
#define TE_INTERPRETER_FORMATS_H

#include <cstddef>
#include <cstdint>

namespace mlir::te::interpreter {

/// An element of F4E2M1 takes a byte of its own. Files and devices hold them in pairs, as U8.
enum class DataType : uint8_t {
  F32,
  F16,
  BF16,
  F8E4M3,
  F8E5M2,
  I32,
  I64,
  U8,
  F8E8M0,
  Bool,
  F4E2M1
};

int64_t getByteWidth(DataType type);

/// As MLIR spells it.
const char *getName(DataType type);

inline bool isInteger(DataType type) { return type == DataType::I32 || type == DataType::I64; }

/// Converts `count` elements to FP32, which is exact for the floating-point formats.
void widen(DataType type, const std::byte *source, float *result, int64_t count);

/// Rounds `count` values to a floating-point format, to nearest even. The FP8 formats saturate,
/// infinities included, and encode every NaN as 0x7F; the wider ones overflow to infinity. E2M1
/// saturates too, and encodes a NaN as 6. E8M0 rounds magnitudes up, as far as its largest value.
void narrow(DataType type, const float *source, std::byte *result, int64_t count);

} // namespace mlir::te::interpreter

#endif // TE_INTERPRETER_FORMATS_H
