// How an operand of the mma.sync mainloop gets from device memory to a stage, and from there to
// the registers. A *line* is a row of `a`, or a column of the product in `b`.

#pragma once

#include "core/warp.cuh"
#include "gemm/accumulator.cuh"
#include "sm80/mma.cuh"

namespace te::mma_sync {

// A stage holds 64 bytes of each of a tile's lines, which the tensor cores take in two steps.
constexpr int kLines = 128, kStageLineBytes = 64, kSteps = 2, kChunkBytes = 16;
constexpr int kOperandBytes = kLines * kStageLineBytes;

// An operand in device memory. Not every scaling has block scales.
struct Source {
  const void *elements, *block_scales;
};

// The lines of one operand that a tile needs: 64 from each of `first` on, as far as `end`.
struct Lines {
  int first[2], end;

  TE_DEVICE int at(int index) const {
    return (index < kLines / 2 ? first[0] : first[1]) + index % (kLines / 2);
  }
};

TE_DEVICE u32 fit_chunk(int bytes) {
  return bytes < 0 ? 0 : bytes < kChunkBytes ? bytes : kChunkBytes;
}

// In a stage the operand keeps the rows that it has in device memory, with the chunks of each
// swizzled so that the eight rows of one load lie in different banks.
template <class Gemm, bool IsB, class T, bool Transposed>
class Operand {
public:
  static constexpr int kStageK = 8 * kStageLineBytes / kBitsOf<T>;
  // Loads transpose pairs of bytes, so the two halves of 16 such lines alternate.
  static constexpr bool kInterleaved = Transposed && kBitsOf<T> == 8;

  // Which of 16 lines the tensor cores know as line `index` of `half`.
  static TE_DEVICE int line_of(int half, int index) {
    return kInterleaved ? 2 * index + half : 8 * half + index;
  }

  // This warp multiplies the tile's lines from `warp_line` on.
  TE_DEVICE Operand(const Source &source, const Lines &lines, const WorkTile &work, int warp_line)
      : terms(work.k), fragments(locate_fragments(warp_line)) {
    const u8 *start = static_cast<const u8 *>(source.elements);
    if constexpr (IsB && Gemm::kGrouping == Grouping::rows)
      start += work.group * Gemm::kBGroupBytes;
    if constexpr (Transposed) {
      const int line = lines.at(own_chunk() * kChunkBytes / int(sizeof(T)));
      from[0] = start + (i64(work.first_k) + own_row()) * kPitch + line * i64(sizeof(T));
      extent[0] = fit_chunk((lines.end - line) * int(sizeof(T)));
    } else {
      TE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int line = lines.first[half] + own_row();
        from[half] = start + line * kPitch + count_bytes(work.first_k) + own_chunk() * kChunkBytes;
        extent[half] = lines.end - line;
      }
    }
  }

  // Starts this thread's copies of a block of terms, with zeros for all that does not exist.
  TE_DEVICE void request(u8 *stage, int k_block) const {
    stage += place(own_row(), own_chunk());
    const int left = terms - k_block * kStageK;
    TE_UNROLL
    for (int row = 0; row < kOperandBytes / kRowBytes; row += kRowsAtOnce) {
      if constexpr (Transposed) {
        copy_chunk(stage + row * kRowBytes, from[0] + (k_block * kStageK + row) * kPitch,
                   own_row() + row < left ? extent[0] : 0);
      } else {
        const int half = row / (kLines / 2), line = row % (kLines / 2);
        const u32 bytes = fit_chunk(count_bytes(left) - own_chunk() * kChunkBytes);
        copy_chunk(stage + row * kRowBytes, from[half] + line * kPitch + k_block * kStageLineBytes,
                   line < extent[half] ? bytes : 0);
      }
    }
  }

  // One step of the warp's lines 16 * `index` and on: as one `a` of `mma`, or as a `b` for each
  // half.
  TE_DEVICE void load(u32 (&words)[4], const u8 *stage, int index, int step) const {
    if constexpr (Transposed)
      stage += (fragments ^ 16 * index * u32(sizeof(T))) + step * (kOperandBytes / kSteps);
    else
      stage += (fragments ^ step * 2 * kChunkBytes) + 16 * index * kRowBytes;
    load_matrices<Transposed>(words, stage);
    if constexpr (kInterleaved) {
      TE_UNROLL
      for (int k_half = 0; k_half < 2; ++k_half) {
        const u32 first = words[word_of(0, k_half)], second = words[word_of(1, k_half)];
        words[word_of(0, k_half)] = permute_bytes(first, second, 0x6420);
        words[word_of(1, k_half)] = permute_bytes(first, second, 0x7531);
      }
    }
  }

  // The word that has the first or the second 16 bytes of a line of that half.
  static TE_DEVICE int word_of(int half, int k_half) {
    return IsB ? 2 * half + k_half : half + 2 * k_half;
  }

private:
  static constexpr i64 kPitch = IsB ? Gemm::kBPitchBytes : Gemm::kAPitchBytes;
  static constexpr int kRowBytes = Transposed ? kLines * int(sizeof(T)) : kStageLineBytes;
  static constexpr int kRowChunks = kRowBytes / kChunkBytes;
  static constexpr int kRowsAtOnce = Gemm::kEpilogueThreads / kRowChunks;

  static TE_DEVICE int own_row() { return int(u32(thread_index()) / kRowChunks); }
  static TE_DEVICE int own_chunk() { return int(u32(thread_index()) % kRowChunks); }
  static TE_DEVICE int count_bytes(int elements) { return (elements * kBitsOf<T> + 7) >> 3; }

  static TE_DEVICE u32 place(u32 row, u32 chunk) {
    const u32 swizzle = kInterleaved ? (row >> 1 & 6) | (row & 1)
                        : Transposed ? row & 7
                                     : row >> 1 & 3;
    return row * kRowBytes + (chunk ^ swizzle) * kChunkBytes;
  }

  // The row that this lane gives to the warp's first load.
  static TE_DEVICE u32 locate_fragments(int warp_line) {
    const int matrix = lane_index() / 8, row = lane_index() % 8;
    const int half = IsB ? matrix / 2 : matrix % 2, k_half = IsB ? matrix % 2 : matrix / 2;
    // A lane is to get four terms in a row, which are two of each of two matrices.
    if constexpr (kInterleaved)
      return place(16 * k_half + row / 2 * 4 + 2 * half + row % 2, warp_line / 16);
    else if constexpr (Transposed)
      return place(8 * k_half + row, warp_line / 8 + half);
    else
      return place(warp_line + 8 * half + row, k_half);
  }

  const int terms;
  const u32 fragments;
  // This thread's first chunk in each half of the lines, and the lines that exist from there on.
  // Of a transposed operand, its one first chunk and the bytes that exist of it.
  const u8 *from[2];
  int extent[2];
};

// The block scales of both operands. They pass through the registers one stage ahead, to a word
// in shared memory for each line and step. Those of lines and terms that do not exist become zero,
// since the padding may hold NaN.
template <class Gemm>
class BlockScales {
  static constexpr bool kAreFloats = Gemm::kScaling < Scaling::mxfp8;
  static constexpr int kWords = kAreFloats ? 1 : kSteps;
  static constexpr int kSlotWords = kWords * 2 * kLines;

public:
  static constexpr int kBytes = Gemm::kScaling >= Scaling::rows_by_blocks ? 2 * 4 * kSlotWords : 0;

  TE_DEVICE BlockScales(const Source &a, const Source &b, const Lines &a_lines,
                        const Lines &b_lines, const Problem<Gemm> &problem, const WorkTile &work)
      : first_k(work.first_k), terms(work.k) {
    TE_UNROLL
    for (int own = 0; own < kOwn; ++own) {
      const int index = own * Gemm::kEpilogueThreads + thread_index();
      if (index < kLines)
        locate<Gemm::kATransposed, false>(own, a, problem.a_scales, 0, a_lines, index);
      else
        locate<Gemm::kBTransposed, Gemm::kScaling == Scaling::rows_by_blocks>(
            own, b, problem.b_scales, work.group, b_lines, index - kLines);
    }
  }

  TE_DEVICE void request(int k_block) {
    TE_UNROLL
    for (int own = 0; own < kOwn; ++own) {
      TE_UNROLL
      for (int word = 0; word < kWords; ++word) {
        const int k = k_block * kStageK + word * (kStageK / kSteps);
        const u8 *entry = from[own] + u32(first_k + k) / kBlockLength * i64(block_bytes[own]);
        held[own][word] = load_entry_if<kIsMxfp8 ? 1 : 4>(exists[own] && k < terms, entry);
      }
    }
  }

  // The next barrier shows them to all threads.
  TE_DEVICE void publish(int k_block) const {
    TE_UNROLL
    for (int own = 0; own < kOwn; ++own) {
      TE_UNROLL
      for (int word = 0; word < kWords; ++word) {
        u32 bits = held[own][word];
        if constexpr (Gemm::kScaling == Scaling::nvfp4) {
          const int left = terms - k_block * kStageK - word * (kStageK / kSteps);
          if (left > 0 && left <= 3 * kBlockLength)
            bits &= (1u << (left + kBlockLength - 1) / kBlockLength * 8) - 1;
        } else if constexpr (kIsMxfp8 && !TE_HAS_SCALED_MMA) {
          bits = to_bits(widen(e8m0{u8(bits)}));
        }
        words(k_block, word)[own * Gemm::kEpilogueThreads + thread_index()] = bits;
      }
    }
  }

  // Those of the lines of `a`, and after them those of `b`.
  static TE_DEVICE u32 *words(int k_block, int step) {
    return reinterpret_cast<u32 *>(shared_memory() + Gemm::kStages * 2 * kOperandBytes) +
           (k_block & 1) * kSlotWords + step % kWords * 2 * kLines;
  }

private:
  static constexpr bool kIsMxfp8 = Gemm::kScaling == Scaling::mxfp8;
  static constexpr int kStageK = 8 * kStageLineBytes / kBitsOf<typename Gemm::A>;
  static constexpr int kBlockLength = kAreFloats ? 128 : kIsMxfp8 ? 32 : 16;
  static constexpr int kOwn = 2 * kLines / Gemm::kEpilogueThreads;

  template <bool Transposed, bool IsSquare>
  TE_DEVICE void locate(int own, const Source &source, const Scales &layout, int group,
                        const Lines &lines, int index) {
    constexpr bool kLinesAreAdjacent = kAreFloats ? !IsSquare : Transposed;
    constexpr int kEntryBytes = kAreFloats ? 4 : 1;
    const int line = lines.at(index);
    const i64 entry = i64(group) * layout.group_stride +
                      i64(IsSquare ? line / 128 : line) * (kLinesAreAdjacent ? 1 : layout.pitch);
    from[own] = static_cast<const u8 *>(source.block_scales) + entry * kEntryBytes;
    block_bytes[own] = (kLinesAreAdjacent ? layout.pitch : 1) * kEntryBytes;
    exists[own] = line < lines.end;
  }

  const int first_k, terms;
  const u8 *from[kOwn];
  u32 block_bytes[kOwn];
  bool exists[kOwn];
  u32 held[kOwn][kWords];
};

} // namespace te::mma_sync
