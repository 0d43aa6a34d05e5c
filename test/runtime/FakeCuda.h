// A machine with NVIDIA's libraries, which run nothing. A program that links this gets them from
// dlopen and dlsym. Each function that FakeCuda.cpp does not spell out just succeeds.

#ifndef TE_TEST_RUNTIME_FAKECUDA_H
#define TE_TEST_RUNTIME_FAKECUDA_H

#include <cstddef>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace te::test {

struct FakeCuda {
  /// File names that cannot be opened.
  std::set<std::string> absent;
  int capability = 90;
  int driverVersion = 13000, ncclVersion = 22809;
  size_t cublasVersion = 130100, cudnnVersion = 91900, cudnnCudaVersion = 13000;
  bool ncclBlocks = true;

  /// So many more handles can be made before one fails for lack of memory. Negative for any number.
  int handlesLeft = -1;
  /// Those made and not yet destroyed.
  int handles = 0;
  /// As PyTorch's capture, it forbids what takes memory unless the thread's mode is relaxed.
  bool isCapturing = false;
  bool isCapturingBlockingStream = false;
  /// Whether the caller's stream is a green context's.
  bool isGreen = false;
  /// What has been enqueued, and on which stream. The runtime's own streams are not null.
  std::vector<std::pair<std::string, void *>> enqueued;
  /// Launches end only when the context is synchronized.
  int runningLaunches = 0;
  bool unloadedWhileRunning = false;
  /// The calls of NCCL that have not ended. Each ends when it has been asked about.
  int ncclCallsInProgress = 0;
  /// The last value and the size of each attribute of a cublasLtMatmulDesc_t.
  std::map<int, std::pair<long, size_t>> matmul;
};

inline FakeCuda fakeCuda;

} // namespace te::test

#endif // TE_TEST_RUNTIME_FAKECUDA_H
