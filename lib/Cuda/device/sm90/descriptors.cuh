// How wgmma finds an operand in shared memory, where TMA leaves boxes of swizzled 128-byte rows.

#pragma once

#include "core/formats.cuh"

namespace te::hopper {

constexpr int kWarpGroup = 128;
constexpr int kRowBytes = 128;

// A descriptor's lower word, for rows along the sum. Adding `bytes / 16` to it moves it.
TE_DEVICE u32 describe_rows(u32 shared_address) { return (shared_address & 0x3FFFF) >> 4; }

// Adding this turns it into rows across the sum, in boxes of `Rows` rows that lie side by side.
template <int Rows>
constexpr u32 kTransposedBoxes = Rows * kRowBytes / 16 << 16;

// A descriptor's upper word: the swizzle, and the distance between groups of eight rows.
constexpr u64 kRowLayout = 1ull << 62 | u64(8 * kRowBytes / 16) << 32;

// Where a byte of a row lies in its box.
TE_DEVICE u32 swizzle(u32 row, u32 byte) { return row * kRowBytes + (byte ^ row % 8 * 16); }

} // namespace te::hopper
