// Products of tiles of 64 tokens in FP32, without tensor cores.
//
// A CTA owns the tokens of one tile, and meets those on the other side of attention, its partners,
// a tile at a time. Each of its 16 x 16 threads has 4 x 4 pairs of an owner and a partner. Operands
// pass through shared memory in chunks, so a head may have any size.

#pragma once

#include "attention/sequences.cuh"
#include "core/warp.cuh"

namespace te::attention::generic {

constexpr int kTile = 64, kSide = 16, kThreads = kSide * kSide, kChunk = 32;
// The channels that a CTA sums at once. A wider head takes several sweeps over its partners.
constexpr int kSweep = 128;

struct alignas(16) Four {
  float at[4];
};

// A thread's owners by its partners.
using Product = float[4][4];

TE_DEVICE int first_row() { return thread_index() / kSide * 4; }
TE_DEVICE int first_column() { return thread_index() % kSide * 4; }

// lib/Kernel/Attention/FormAttentionKernels.cpp grants its bytes.
struct Shared {
  // The extra column spreads the rows over the banks.
  using Transposed = Four[kTile / 4 + 1];
  union {
    Transposed operands[2][kChunk];
    Four partners[kChunk][kSweep / 4];
  };
  Transposed weights[kTile];
  u32 votes[kThreads / kWarp];
};

static_assert(sizeof(Shared) == 2 * 64 * 68 * 4 + 32);

TE_DEVICE Shared &shared() { return *reinterpret_cast<Shared *>(shared_memory()); }

// One head of up to 64 consecutive tokens. What lies beyond reads as zero.
template <class T, i64 Size, i64 Pitch>
struct Tokens {
  const T *data;
  int count;

  TE_DEVICE Tokens(const T *tensor, const Span<i64> &span, i64 head, i64 first, i64 end)
      : data(tensor + (span.first + first) * Pitch + head * Size),
        count(int(least<i64>(end - first, kTile))) {}

  TE_DEVICE float at(int token, i64 channel) const {
    return token < count && channel < Size ? widen(data[token * Pitch + channel]) : 0.0f;
  }

  TE_DEVICE void stage_transposed(Shared::Transposed (&target)[kChunk], i64 first) const {
    const int channel = thread_index() % kChunk;
    TE_UNROLL
    for (int part = 0; part < kTile; part += 4 * kThreads / kChunk) {
      const int token = part + thread_index() / kChunk * 4;
      Four four;
      TE_UNROLL
      for (int index = 0; index < 4; ++index)
        four.at[index] = at(token + index, first + channel);
      target[channel][token / 4] = four;
    }
  }
};

TE_DEVICE bool any_in_cta(bool condition) {
  const u32 lanes = ballot(condition);
  sync_cta();
  if (lane_index() == 0)
    shared().votes[thread_index() / kWarp] = lanes;
  sync_cta();
  u32 any = 0;
  TE_UNROLL
  for (int warp = 0; warp < kThreads / kWarp; ++warp)
    any |= shared().votes[warp];
  return any != 0;
}

// Calls `visit` with the row and the column of each element of a product.
template <class Visit>
TE_DEVICE void for_each_pair(Visit visit) {
  TE_UNROLL
  for (int index = 0; index < 16; ++index)
    visit(index / 4, index % 4);
}

template <class T, i64 Size, i64 OwnPitch, i64 Pitch>
TE_DEVICE void take_dots(Product &dots, Tokens<T, Size, OwnPitch> owners,
                         Tokens<T, Size, Pitch> partners) {
  constexpr int kChannels = Size < kChunk ? int(Size) : kChunk;
  for_each_pair([&](int row, int column) { dots[row][column] = 0; });
  TE_NO_UNROLL
  for (i64 first = 0; first < Size; first += kChunk) {
    sync_cta();
    owners.stage_transposed(shared().operands[0], first);
    partners.stage_transposed(shared().operands[1], first);
    sync_cta();
    if (first_row() >= owners.count)
      continue;
    TE_UNROLL_BY(8)
    for (int channel = 0; channel < kChannels; ++channel) {
      const Four left = shared().operands[0][channel][first_row() / 4];
      const Four right = shared().operands[1][channel][first_column() / 4];
      for_each_pair([&](int row, int column) {
        dots[row][column] = fmaf(left.at[row], right.at[column], dots[row][column]);
      });
    }
  }
}

// One sweep's channels of a thread's owners, in heads of `Size`.
template <i64 Size>
class Sums {
public:
  TE_DEVICE explicit Sums(i64 sweep) : sweep(sweep) {}

  // Adds the partners under `weights`.
  template <class Partners>
  TE_DEVICE void add(const Product &weights, Partners partners) {
    sync_cta();
    TE_UNROLL
    for (int column = 0; column < 4; ++column)
      shared().weights[first_column() + column][first_row() / 4] = {
          weights[0][column], weights[1][column], weights[2][column], weights[3][column]};
    TE_NO_UNROLL
    for (int first = 0; first < partners.count; first += kChunk) {
      if (first > 0)
        sync_cta();
      TE_UNROLL_BY(8)
      for (int part = 0; part < kChunk * kChannels; part += kThreads) {
        const int token = (part + thread_index()) / kChannels, channel = thread_index() % kChannels;
        shared().partners[token][channel / 4].at[channel % 4] =
            partners.at(first + token, sweep + channel);
      }
      sync_cta();
      const int count = least(partners.count - first, kChunk);
      TE_UNROLL_BY(4)
      for (int token = 0; token < count; ++token) {
        const Four weight = shared().weights[first + token][first_row() / 4];
        TE_UNROLL
        for (int part = 0; part < kParts; ++part) {
          const Four partner = shared().partners[token][part * kSide + first_column() / 4];
          for_each_pair([&](int row, int column) {
            float &sum = sums[part][row][column];
            sum = fmaf(weight.at[row], partner.at[column], sum);
          });
        }
      }
    }
  }

  TE_DEVICE void multiply(int row, float factor) {
    TE_UNROLL
    for (int index = 0; index < 4 * kParts; ++index)
      sums[index / 4][row][index % 4] *= factor;
  }

  // Stores the tile from token `first` on, of a dense tensor. Padding gets zeros.
  template <i64 Heads, class T>
  TE_DEVICE void store(T *tensor, const Span<i64> &span, i64 head, i64 first, float factor) const {
    TE_UNROLL
    for (int part = 0; part < kParts; ++part)
      for_each_pair([&](int row, int column) {
        const i64 token = first + first_row() + row;
        const i64 channel = sweep + part * kTile + first_column() + column;
        if (token < span.room && channel < Size)
          tensor[((span.first + token) * Heads + head) * Size + channel] =
              narrow<T>(token < span.length ? sums[part][row][column] * factor : 0.0f);
      });
  }

private:
  static constexpr int kParts = Size > kTile ? kSweep / kTile : 1, kChannels = kParts * kTile;
  i64 sweep;
  Product sums[kParts] = {};
};

} // namespace te::attention::generic
