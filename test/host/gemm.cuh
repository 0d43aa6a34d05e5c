// The device library's gemm.cuh, for a CPU: plain loops stand for the loader and the math warps,
// and the simulator starts only the epilogue's threads. Tiles, their order and all that sections
// do with them are the real ones.

#pragma once

#include "product.cuh"

#define TE_GEMM_KERNEL(threads, cluster) static void
#define TE_TENSOR_MAP const te::host::TensorMap *

namespace te {

// As TMA reads it, with zeros outside the matrix.
template <class T>
void read_row(const host::TensorMap &map, int row, int first, float *values) {
  constexpr int kCount = kStageDepthBytes / int(sizeof(T));
  for (int index = 0; index < kCount; ++index) {
    i64 byte = (first + index) * i64(sizeof(T));
    values[index] = row < map.rows && byte < map.rowBytes
                        ? widen(*reinterpret_cast<const T *>(map.data + row * map.pitch + byte))
                        : 0.0f;
  }
}

template <class Gemm>
float get_scale(const Problem<Gemm> &problem, int row, int column, int block) {
  const Scales &a = problem.a_scales, &b = problem.b_scales;
  if (Gemm::kScaling == Scaling::none || Gemm::kScaling == Scaling::tensor)
    return 1;
  int entry = Gemm::kScaling == Scaling::rows_by_rows ? block * b.pitch + column
                                                      : column / 128 * b.pitch + block;
  return a.data[block * a.pitch + row] * b.data[entry];
}

// What lies outside the product is NaN, since on the GPU it is anything.
template <class Gemm>
void multiply_tile(const host::TensorMap &a, const host::TensorMap &b, const Problem<Gemm> &problem,
                   const Place &place) {
  constexpr int kDepth = kStageDepthBytes / int(sizeof(typename Gemm::A));
  constexpr int kHalf = Gemm::kTileColumns / 2;
  static float left[kTileRows][kDepth], right[kDepth], sums[kTileRows][Gemm::kTileColumns];
  const int height = problem.rows - place.row < kTileRows ? problem.rows - place.row : kTileRows;
  auto column_at = [&](int index) { return place.halves[index / kHalf] + index % kHalf; };

  __builtin_memset(sums, 0, sizeof(sums));
  for (int block = 0; block * kDepth < problem.depth; ++block) {
    for (int row = 0; row < height; ++row)
      read_row<typename Gemm::A>(a, place.row + row, block * kDepth, left[row]);
    for (int index = 0; index < Gemm::kTileColumns; ++index) {
      if (column_at(index) >= problem.columns)
        continue;
      read_row<typename Gemm::B>(b, column_at(index), block * kDepth, right);
      for (int row = 0; row < height; ++row)
        sums[row][index] += host::dot(left[row], right, kDepth) *
                            get_scale(problem, place.row + row, column_at(index), block);
    }
  }

  const float factor =
      Gemm::kScaling == Scaling::tensor ? *problem.a_scales.data * *problem.b_scales.data : 1;
  for (int row = 0; row < kTileRows; ++row) {
    for (int index = 0; index < Gemm::kTileColumns; ++index) {
      float value = from_bits(0x7FFFFFFFu);
      if (row < height && column_at(index) < problem.columns)
        value = fmaf(sums[row][index], factor,
                     Gemm::kHasBias ? widen(problem.bias[column_at(index)]) : 0.0f);
      u8 *vector = shared_memory() + Product<Gemm>::position(row, index / kVector);
      reinterpret_cast<typename Gemm::Result *>(vector)[index % kVector] =
          narrow<typename Gemm::Result>(value);
    }
  }
}

template <class Gemm, class Prologue, class Epilogue>
void gemm(const host::TensorMap *a, const host::TensorMap *b, const Problem<Gemm> &problem,
          Prologue prologue, Epilogue epilogue) {
  prologue();
  for_each_tile<Gemm>(problem.rows, [&](const Place &place) {
    if (thread_index() == 0)
      multiply_tile(*a, *b, problem, place);
    sync_block();
    epilogue(Product<Gemm>{place});
    sync_block();
  });
}

} // namespace te
