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
  void (*run)(const Argument *arguments);
};

/// What stands for a CUtensorMap. A kernel is given a pointer to it.
struct TensorMap {
  const unsigned char *data;
  long long rows, rowBytes, pitch, layerPitch;
  bool sliding;
};

struct Grid {
  unsigned ctas;
  int threads;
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
/// The `value` of each lane. It lasts until the caller's next exchange.
const unsigned *exchangeInWarp(unsigned value, Site site);

struct alignas(8) Piece {
  unsigned char bytes[8];
};

/// An asynchronous copy lands as late as it may: when its thread waits for its batch.
void copyLater(Piece *target, Piece value);
void closeBatch();
void completeBatches(int stillPending);

enum class Format : unsigned char { BF16, F16, E4M3, E5M2, E2M1 };

/// PTX's cvt.rn to a pair, with .satfinite for FP8 and FP4.
unsigned packPair(Format format, float low, float high);
/// PTX's cvt.rp.satfinite.
unsigned ceilToE8M0(float value);
float decodeF16(unsigned short bits);

/// Stands for the tensor cores, and is here so that it is compiled with optimization.
float dot(const float *left, const float *right, int count);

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
constexpr Kernel describeKernel(const char *name) {
  return {name, countParameters(Function),
          [](const Argument *arguments) { invoke(Function, arguments); }};
}

} // namespace te::host

#endif // TE_TEST_HOST_SIMULATOR_H
