// Runs GPU kernels on a CPU, with a fiber for each thread. Kernels include this header, so it
// includes nothing itself.

#ifndef TE_TEST_HOST_SIMULATOR_H
#define TE_TEST_HOST_SIMULATOR_H

#pragma GCC visibility push(default)

namespace te::host {

constexpr int kWarpSize = 32;

/// A pointer, a flag or a size.
using Argument = unsigned long long;

struct Kernel {
  const char *name;
  int parameters;
  /// Those that the simulator starts.
  int threads;
  void (*run)(const Argument *arguments);
};

/// What stands for a CUtensorMap. A kernel is given a pointer to it.
struct TensorMap {
  unsigned char *data;
  long long rows, rowBytes, pitch, layerPitch, boxRows;
  bool sliding, floats;
};

struct Grid {
  unsigned ctas;
  unsigned sharedBytes;
};

/// Runs CTAs, warps and lanes in orders that differ from each time to the next, and each warp as
/// far as it can get alone, so that a missing barrier changes results. Shared memory starts as
/// NaNs. A barrier or shuffle that only some threads reach ends the process with a message.
void launch(const Kernel &kernel, Grid grid, const Argument *arguments);

/// Where a default argument of this type was filled in.
struct Site {
  Site(const char *file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
  const char *file;
  int line;
};

// For a running kernel.
int getThreadIndex();
unsigned getCtaIndex();
unsigned getCtaCount();
unsigned char *getSharedMemory();
void waitForCta(Site site);
/// For a warp that waits for something that others do. If all wait, the process ends with a
/// message.
void letOtherWarpsRun(Site site);
/// The `value` of each lane. It lasts until the caller's next exchange.
const unsigned *exchangeInWarp(unsigned value, Site site);

struct alignas(8) Piece {
  unsigned char bytes[8];
};

/// An asynchronous copy lands as late as it may: when its thread waits for its batch.
void copyLater(Piece *target, Piece value);
void closeBatch();
void completeBatches(int stillPending);

enum class Format : unsigned char { BF16, F16, E4M3, E5M2, E2M1, S8 };

/// PTX's cvt.rn to a pair, with .satfinite for FP8 and FP4.
unsigned packPair(Format format, float low, float high);
/// PTX's cvt.rp.satfinite.
unsigned ceilToE8M0(float value);
float decodeF16(unsigned short bits);

/// Stands for the tensor cores, and is here so that it is compiled with optimization.
float dot(const float *left, const float *right, int count);

/// ldmatrix of four matrices, with this lane's row at that offset into shared memory.
void loadMatrices(unsigned *pairs, unsigned address, bool transposes, Site site);

/// A lane's share of an operand of mma.sync, and of its block scales if it has any.
struct WarpOperand {
  Format format;
  const unsigned *words, *scales;
};

void multiplyInWarp(float *sums, WarpOperand a, WarpOperand b, Site site);

// Hopper's barriers, TMA and tensor cores. Addresses are offsets into shared memory.
void initializeBarrier(unsigned address, unsigned arrivals);
void arrive(unsigned address, unsigned bytes);
bool hasPhaseEnded(unsigned address, unsigned parity);
/// Returns the round of the barrier at which the thread has arrived.
unsigned arriveAtNamed(int number, int threads);
unsigned getRound(int number);
void copyBox(unsigned target, const TensorMap &map, int byte, int row, int layer, unsigned barrier);
void copyBytes(unsigned target, const void *source, unsigned bytes, unsigned barrier);
void writeBox(const TensorMap &map, int column, int row, unsigned source, bool adds);
void completeAdditions();

/// One thread's share of a wgmma.
struct Product {
  struct Operand {
    unsigned long long descriptor;
    bool transposed;
  };

  /// The bits of integers, if the format is S8.
  float *acc;
  int columns;
  bool adds;
  Format format;
  Operand a = {}, b = {};
  /// In place of `a`: the thread's two rows.
  bool hasPairs = false;
  unsigned pairs[2][8] = {};
};

void startProduct(const Product &product);
void commitProducts();
void completeProducts(int stillPending);

// The special function unit. These are more accurate than it is, but they flush subnormals, and
// lose the digits of a large angle, as it does.
float approximateExp2(float x);
float approximateReciprocal(float x);
float approximateReciprocalRoot(float x);
float approximateSin(float x);
float approximateCos(float x);

} // namespace te::host

#pragma GCC visibility pop

namespace te::host {

template <class... Parameters>
void invoke(void (*function)(Parameters...), const Argument *next) {
  // The elements of a braced list, unlike the arguments of a call, are evaluated in order.
  struct Call {
    Call(void (*function)(Parameters...), Parameters... values) { function(values...); }
  };
  Call{function, Parameters(*next++)...};
}

template <class... Parameters>
constexpr int countParameters(void (*)(Parameters...)) {
  return sizeof...(Parameters);
}

template <auto Function>
constexpr Kernel describeKernel(const char *name, int threads) {
  return {name, countParameters(Function), threads,
          [](const Argument *arguments) { invoke(Function, arguments); }};
}

} // namespace te::host

#endif // TE_TEST_HOST_SIMULATOR_H
