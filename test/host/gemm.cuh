// The device library's gemm.cuh, for a CPU: plain loops stand for the producer and the math warps,
// and the simulator starts only the epilogue's threads. Tiles, their order and all that tile
// programs do with them are the real ones.

#pragma once

#include "gemm/accumulator.cuh"
#include "sm90/hopper.cuh"

#define TE_GEMM_KERNEL(threads, cluster) TE_KERNEL(TE_EPILOGUE_THREADS, 1)

namespace te {

// The terms of one stage in one row of an operand, as TMA reads them: with zeros outside the map,
// and through a sliding map also past the group.
template <class Gemm, class T, bool Transposed>
void read_row(const host::TensorMap &map, const WorkTile &work, int layer, int row, int first,
              float *values) {
  for (int index = 0; index < kStageKBytes / int(sizeof(T)); ++index) {
    i64 k = work.first_k + first + index;
    i64 stored_row = Transposed ? k : row, byte = (Transposed ? row : k) * i64(sizeof(T));
    bool exists =
        stored_row < map.rows && byte < map.rowBytes && !(map.sliding && first + index >= work.k);
    const u8 *element = map.data + layer * map.layerPitch + stored_row * map.pitch + byte;
    values[index] = exists ? widen(*reinterpret_cast<const T *>(element)) : 0.0f;
  }
}

template <class Gemm>
float get_scale(const Problem<Gemm> &problem, const WorkTile &work, int row, int column,
                int k_block) {
  const Scales &a = problem.a_scales, &b = problem.b_scales;
  if (Gemm::kScaling == Scaling::none || Gemm::kScaling == Scaling::tensor)
    return 1;
  k_block += work.first_k / kStageKBytes;
  int entry = Gemm::kScaling == Scaling::rows_by_rows ? k_block * b.pitch + column
                                                      : column / 128 * b.pitch + k_block;
  return a.data[k_block * a.pitch + row] * b.data[work.group * b.group_stride + entry];
}

// Where a tile lies until the epilogue waits for it.
template <class Gemm>
u8 finished_tile[Accumulator<Gemm>::kBytes];

// What lies outside the product is NaN, since on the GPU it is anything.
template <class Gemm>
void multiply_tile(const host::TensorMap &a, const host::TensorMap &b, const Problem<Gemm> &problem,
                   const WorkTile &work) {
  using Result = typename Gemm::Result;
  constexpr int kStageK = kStageKBytes / int(sizeof(typename Gemm::A));
  constexpr int kHalf = Gemm::kTileColumns / 2;
  static float left[kGemmTileRows][kStageK], right[kStageK], acc[kGemmTileRows][Gemm::kTileColumns];
  const int height = work.height < kGemmTileRows ? work.height : kGemmTileRows;
  const int layer = Gemm::kGrouping == Grouping::rows ? work.group : 0;
  auto column_at = [&](int index) { return work.halves[index / kHalf] + index % kHalf; };

  __builtin_memset(acc, 0, sizeof(acc));
  for (int k_block = 0; k_block * kStageK < work.k && height > 0; ++k_block) {
    for (int row = 0; row < height; ++row)
      read_row<Gemm, typename Gemm::A, Gemm::kATransposed>(a, work, 0, work.a_row + row,
                                                           k_block * kStageK, left[row]);
    for (int index = 0; index < Gemm::kTileColumns; ++index) {
      if (column_at(index) >= problem.columns)
        continue;
      read_row<Gemm, typename Gemm::B, Gemm::kBTransposed>(b, work, layer, column_at(index),
                                                           k_block * kStageK, right);
      for (int row = 0; row < height; ++row)
        acc[row][index] += host::dot(left[row], right, kStageK) *
                           get_scale(problem, work, work.a_row + row, column_at(index), k_block);
    }
  }

  const float factor = work.k > 0 ? problem.factor(work.group) : 0;
  for (int row = 0; row < kGemmTileRows; ++row) {
    for (int index = 0; index < Gemm::kTileColumns; ++index) {
      float value = from_bits(0x7FFFFFFFu);
      if (row < height && column_at(index) < problem.columns)
        value = fmaf(acc[row][index], factor, widen(problem.bias_at(work.group, column_at(index))));
      const Result rounded = narrow<Result>(value);
      __builtin_memcpy(finished_tile<Gemm> + Accumulator<Gemm>::position(row, index) -
                           Accumulator<Gemm>::kOffset,
                       &rounded, sizeof(rounded));
    }
  }
}

template <bool Adds, class T>
TE_DEVICE void send_rows(T *target, i64 target_pitch, u32 source, u32 source_pitch, int rows,
                         u32 bytes) {
  const u64 pitch_bytes = target_pitch * sizeof(T);
  if ((reinterpret_cast<u64>(target) | pitch_bytes | source | source_pitch | bytes) % 16 != 0)
    __builtin_trap();
  for (int row = 0; row < rows && thread_index() == 0; ++row) {
    T *to = target + row * target_pitch;
    const T *from = reinterpret_cast<const T *>(shared_memory() + source + row * source_pitch);
    if constexpr (Adds)
      for (u32 column = 0; column < bytes / sizeof(T); ++column)
        to[column] = narrow<T>(widen(to[column]) + widen(from[column]));
    else
      __builtin_memcpy(to, from, bytes);
  }
}

template <class Gemm>
TE_DEVICE void await_tile(u32) {
  if (thread_index() == 0)
    __builtin_memcpy(shared_memory() + Accumulator<Gemm>::kOffset, finished_tile<Gemm>,
                     Accumulator<Gemm>::kBytes);
  sync_cta();
}

// Whatever is read after this is NaN.
template <class Gemm>
TE_DEVICE void release_tile() {
  sync_cta();
  if (thread_index() == 0)
    __builtin_memset(shared_memory() + Accumulator<Gemm>::kOffset, 0xFF, Accumulator<Gemm>::kBytes);
}

template <class Gemm, class HasWork, class Prologue, class Epilogue>
void gemm(const host::TensorMap *a, const host::TensorMap *b, const Problem<Gemm> &problem,
          HasWork has_work, Prologue prologue, Epilogue epilogue) {
  if (!has_work())
    return;
  prologue();
  // Any order will do, as long as the counter has been cleared for the GPU's.
  if (*problem.counter != 0)
    __builtin_trap();
  const TileOrder<Gemm> order(problem);
  for (u32 number = cta_index() / Gemm::kCluster; number < order.count();
       number += cta_count() / Gemm::kCluster) {
    const WorkTile work = order.locate(number);
    if (thread_index() == 0)
      multiply_tile(*a, *b, problem, work);
    sync_cta();
    const Accumulator<Gemm> accumulator{work};
    epilogue(accumulator);
    accumulator.release();
  }
}

} // namespace te
