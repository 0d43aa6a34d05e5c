// Matrix products by cuBLASLt.

#ifndef TE_RUNTIME_CUDA_GEMM_H
#define TE_RUNTIME_CUDA_GEMM_H

#include "runtime/core/GemmSteps.h"
#include "runtime/cuda/Driver.h"

#include <cublasLt.h>

namespace te::runtime {

class Cublas {
  DynamicLibrary library{"libcublasLt.so.13", "cuBLASLt 13"};

public:
  /// For the driver's context, which must be current.
  explicit Cublas(const Driver &driver);

  void check(cublasStatus_t status, const char *call) const;
  cublasLtHandle_t getHandle() const { return handle.get(); }
  /// An FP32 zero in device memory: beside an alpha that is there, beta must be too.
  const void *getZero() const { return zero.get(); }
  int32_t getMultiprocessors() const { return multiprocessors; }

  // These avoid the faults in NVIDIA's release notes for cuBLAS, which has the numbers.

  /// Fails if this version can give wrong products of FP4 codes that have so many `columns`
  /// (6059292, CUB-9577 and CUB-10573).
  void requireSoundFp4(int64_t columns) const;
  /// Fails if asking the heuristic now would ruin the caller's capture (6288786).
  void requireSoundHeuristic() const;
  /// False if a GEMM can go wrong beside another kernel that uses tensor memory (5807900).
  bool mayRunSideBySide() const;
  /// Keeps the next GEMM on `stream` from reading alpha before it is written (CUB-10409).
  void awaitAlpha(CUstream stream) const;

  TE_LIBRARY_FUNCTION(cublasLtCreate);
  TE_LIBRARY_FUNCTION(cublasLtDestroy);
  TE_LIBRARY_FUNCTION(cublasLtGetStatusName);
  TE_LIBRARY_FUNCTION(cublasLtGetVersion);
  TE_LIBRARY_FUNCTION(cublasLtMatmul);
  TE_LIBRARY_FUNCTION(cublasLtMatmulAlgoConfigGetAttribute);
  TE_LIBRARY_FUNCTION(cublasLtMatmulAlgoGetHeuristic);
  TE_LIBRARY_FUNCTION(cublasLtMatmulDescCreate);
  TE_LIBRARY_FUNCTION(cublasLtMatmulDescDestroy);
  TE_LIBRARY_FUNCTION(cublasLtMatmulDescSetAttribute);
  TE_LIBRARY_FUNCTION(cublasLtMatmulPreferenceCreate);
  TE_LIBRARY_FUNCTION(cublasLtMatmulPreferenceDestroy);
  TE_LIBRARY_FUNCTION(cublasLtMatmulPreferenceSetAttribute);
  TE_LIBRARY_FUNCTION(cublasLtMatrixLayoutCreate);
  TE_LIBRARY_FUNCTION(cublasLtMatrixLayoutDestroy);

private:
  const Driver &driver;
  /// Such as 130100, and such as 9.
  const size_t version;
  const int architecture;
  Owned<cublasLtHandle_t> handle;
  Owned<void *> zero;
  int32_t multiprocessors;
};

/// Device memory for a GemmCall. What it lacks is null.
struct GemmOperands {
  const void *a;
  const void *b;
  const void *aScale;
  const void *bScale;
  const void *alpha;
  const void *bias;
  void *result;
  void *scratch;
};

/// The descriptors and the algorithm of one call.
class GemmPlan {
public:
  /// Takes the first algorithm of cuBLASLt's heuristic.
  GemmPlan(const Cublas &cublas, const format::Entry &entry, const GemmCall &call);

  /// The names of the algorithms that the heuristic offers, its best first.
  std::vector<std::string> listAlgorithms() const;
  /// Changes nothing and returns false unless `name` is among them. A name never becomes an
  /// algorithm in any other way, so one from another card or library version can do no harm.
  bool selectAlgorithm(std::string_view name);

  void run(const GemmOperands &operands, CUstream stream);

private:
  /// At least one. All are deterministic and sum in FP32.
  std::vector<cublasLtMatmulAlgo_t> findAlgorithms(int limit) const;
  std::string getName(const cublasLtMatmulAlgo_t &offered) const;
  template <typename Value>
  void set(cublasLtMatmulDescAttributes_t attribute, Value value);
  void setPointers(const GemmOperands &operands);
  Owned<cublasLtMatrixLayout_t> createLayout(const format::Matrix &matrix, int64_t rows,
                                             int64_t columns) const;

  const Cublas &cublas;
  const format::Entry &entry;
  const GemmCall call;
  const format::Gemm &gemm;
  Owned<cublasLtMatmulDesc_t> operation;
  Owned<cublasLtMatrixLayout_t> aLayout, bLayout, resultLayout;
  cublasLtMatmulAlgo_t algorithm{};
};

} // namespace te::runtime

#endif // TE_RUNTIME_CUDA_GEMM_H
