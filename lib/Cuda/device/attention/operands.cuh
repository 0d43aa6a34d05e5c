// One head of some tokens: how it comes into shared memory, enters products, and leaves registers.

#pragma once

#include "attention/sequences.cuh"
#include "sm90/ring.cuh"
#include "sm90/wgmma.cuh"

namespace te::attention {

using namespace hopper;

// `Rows` tokens of a head of `Size` 16-bit elements, as boxes of 64 columns.
template <class T, int Rows, int Size>
struct Operand {
  static constexpr u32 kBoxBytes = Rows * kRowBytes, kBytes = Size / 64 * kBoxBytes;
  u32 address;

  // `map` slides: its layers start at each row. Tokens before the sequence's first then lie outside
  // the layer and arrive as zeros, so that no NaN of a neighbour or of padding is ever read.
  TE_DEVICE void load(TensorMapRef map, const Span<int> &span, int head, int first,
                      Barrier done) const {
    TE_UNROLL
    for (int box = 0; box < Size / 64; ++box)
      copy_box(address + box * kBoxBytes, map,
               {(head * Size + box * 64) * 2, least(first, 0), span.first + most(first, 0)}, done);
  }

  // Describe step `step` of a sum over the columns, or of a sum over the rows from a column on.
  TE_DEVICE u32 along(int step) const {
    return describe_rows(address) + (step / 4 * kBoxBytes + step % 4 * 32) / 16;
  }
  TE_DEVICE u32 down(int step, int column = 0) const {
    return describe_rows(address) + kTransposedBoxes<Rows> +
           (column / 64 * kBoxBytes + step * 16 * kRowBytes) / 16;
  }
};

// Starts the dot products of 64 tokens of `left`, from `row` on, with all tokens of `right`.
template <class T, int LeftRows, int Rows, int Size>
TE_DEVICE void start_dots(float (&dots)[Rows / 2], Operand<T, LeftRows, Size> left, int row,
                          Operand<T, Rows, Size> right) {
  // The descriptors of all steps would otherwise be kept in registers from one call to the next.
  left.address += row * kRowBytes;
  pin<1>(&left.address);
  wgmma_fence();
  TE_UNROLL
  for (int step = 0; step < Size / 16; ++step)
    wgmma<T, T, Rows, false, false>(dots, left.along(step), right.along(step), step > 0);
  wgmma_commit();
}

// Starts to add the tokens of `right`, under the weights that `pack` has made, to `sums`.
template <class T, int Rows, int Size>
TE_DEVICE void start_weighted_sums(float (&sums)[Size / 2], u32 (&weights)[Rows / 4],
                                   Operand<T, Rows, Size> right) {
  constexpr int kWidth = Size % 128 == 0 ? 128 : 64;
  pin<Rows / 4>(weights);
  pin<Size / 2>(sums);
  wgmma_fence();
  TE_UNROLL
  for (int step = 0; step < Rows / 16; ++step) {
    TE_UNROLL
    for (int column = 0; column < Size; column += kWidth)
      wgmma<T, kWidth, true>(sums + column / 2, weights + 4 * step, right.down(step, column), true);
  }
  wgmma_commit();
}

// The same with the weights in shared memory, in a row for each sum.
template <class T, int Rows, int Size>
TE_DEVICE void start_weighted_sums(float (&sums)[Size / 2], Operand<T, 64, Rows> weights,
                                   Operand<T, Rows, Size> right) {
  constexpr int kWidth = Size % 128 == 0 ? 128 : 64;
  pin<Size / 2>(sums);
  wgmma_fence();
  TE_UNROLL
  for (int step = 0; step < Rows / 16; ++step) {
    TE_UNROLL
    for (int column = 0; column < Size; column += kWidth)
      wgmma<T, T, kWidth, false, true>(sums + column / 2, weights.along(step),
                                       right.down(step, column), true);
  }
  wgmma_commit();
}

template <class T, int Count>
TE_DEVICE void pack(const float (&values)[Count], u32 (&pairs)[Count / 2]) {
  TE_UNROLL
  for (int index = 0; index < Count / 2; ++index)
    pairs[index] = pack_pair<T>(values[2 * index], values[2 * index + 1]);
}

// The first of the two rows, and of the two columns in each eight, that a thread has of a product.
TE_DEVICE int own_row() {
  return int(u32(thread_index()) % kWarpGroup / kWarp) * 16 + lane_index() / 4;
}
TE_DEVICE int own_column() { return lane_index() % 4 * 2; }

// Where an element of a thread's share lies in the warpgroup's product.
TE_DEVICE int row_of(int index) { return own_row() + index / 2 % 2 * 8; }
TE_DEVICE int column_of(int index) { return own_column() + index / 4 * 8 + index % 2; }

// Replaces the elements of one of a thread's two rows, before a column or from one on.
template <bool Before, class T, int Count>
TE_DEVICE void mask_row(T (&product)[Count], int row, int column, T replacement) {
  column -= own_column();
  TE_UNROLL
  for (int index = 0; index < Count / 2; ++index) {
    T &element = product[index / 2 * 4 + 2 * row + index % 2];
    element = (index / 2 * 8 + index % 2 < column) == Before ? replacement : element;
  }
}

// Replaces the elements of a warpgroup's product that lie outside a band, or before `first_column`.
// Row r keeps the columns from `Before` before `diagonal + r` to `After` after it, and -1 leaves a
// side open. Most tiles lie wholly inside, and pay two comparisons.
template <int Before, int After, class T, int Count>
TE_DEVICE void mask_band(T (&product)[Count], int diagonal, int first_column, T replacement) {
  if (first_column > 0 || (Before >= 0 && diagonal + 63 > Before)) {
    TE_UNROLL
    for (int row = 0; row < 2; ++row) {
      const int edge = diagonal + own_row() + 8 * row - Before;
      mask_row<true>(product, row, Before < 0 ? first_column : most(edge, first_column),
                     replacement);
    }
  }
  if (After >= 0 && diagonal + After < 2 * Count - 1) {
    TE_UNROLL
    for (int row = 0; row < 2; ++row)
      mask_row<false>(product, row, diagonal + own_row() + 8 * row + After + 1, replacement);
  }
}

// A bit for each of a thread's `Count` elements of a product for whose row and column `holds`.
template <int Count, class Condition>
TE_DEVICE u64 find_elements(Condition holds) {
  u64 found = 0;
  // Unrolled, it would hold what `holds` loads for all of them.
  TE_NO_UNROLL
  for (int first = 0; first < Count; first += 8) {
    u32 eight = 0;
    TE_UNROLL
    for (int index = 0; index < 8; ++index)
      eight |= u32(holds(row_of(index), 2 * first + column_of(index))) << index;
    found |= u64(eight) << first;
  }
  return found;
}

template <class T, int Count>
TE_DEVICE void keep_only(T (&product)[Count], u64 kept, T replacement) {
  TE_UNROLL
  for (int index = 0; index < Count; ++index)
    product[index] = kept >> index & 1 ? product[index] : replacement;
}

// Stores one of a thread's two rows, times `factor`. Neighbours trade halves, so that four lanes
// write a whole sector.
template <class T, int Count>
TE_DEVICE void store_row(T *target, bool exists, const float (&sums)[Count], int row,
                         float factor) {
  const bool is_odd = lane_index() % 2;
  target += lane_index() % 4 / 2 * 4 + (is_odd ? 8 : 0);
  TE_UNROLL
  for (int column = 0; column < 2 * Count; column += 16) {
    const float *own = sums + column / 2 + 2 * row;
    const u32 low = pack_pair<T>(own[0] * factor, own[1] * factor);
    const u32 high = pack_pair<T>(own[4] * factor, own[5] * factor);
    const u32 traded = to_bits(shuffle_xor(from_bits(is_odd ? low : high), 1));
    const u32 words[2] = {is_odd ? traded : low, is_odd ? high : traded};
    store_if<2>(exists, target + column, words);
  }
}

// The rows of padding that fall to a tile. No sequence has more of them than its tiles have rows.
template <int TileRows>
TE_DEVICE Range<int> padding_of(const Span<int> &span, int tile) {
  return {span.length + tile * TileRows, least(span.length + (tile + 1) * TileRows, span.room)};
}

// `Threads` threads clear a head of some tokens. `head` is that of the sequence's first.
template <int Threads, int Size, int Heads, class T>
TE_DEVICE void clear_rows(T *head, Range<int> tokens, int thread) {
  constexpr int kVectors = Size / kVector;
  TE_NO_UNROLL
  for (int index = thread; index < tokens.size() * kVectors; index += Threads)
    reinterpret_cast<Vector<T> *>(head + i64(tokens.begin + index / kVectors) * Heads *
                                             Size)[index % kVectors] = {};
}

} // namespace te::attention
