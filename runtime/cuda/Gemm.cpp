// cuBLASLt is column-major, so it sees every matrix transposed and computes resultᵀ = b aᵀ: its
// first operand is our `b`, and its second our `a`.

#include "runtime/cuda/Gemm.h"
#include "runtime/core/Error.h"
#include "runtime/format/Libraries.h"

#include <numeric>

namespace te::runtime {
namespace {

cudaDataType toCudaType(format::DataType type) {
  switch (type) {
  case format::DataType::F16:
    return CUDA_R_16F;
  case format::DataType::BF16:
    return CUDA_R_16BF;
  case format::DataType::F8E4M3:
    return CUDA_R_8F_E4M3;
  case format::DataType::F8E5M2:
    return CUDA_R_8F_E5M2;
  default:
    return CUDA_R_32F;
  }
}

/// What holds for `address` whichever memory the caller gives.
int64_t getAlignment(const format::Entry &entry, const format::Address &address) {
  const format::Buffer &buffer = *entry.buffers()->Get(address.buffer());
  if (buffer.space() == format::Space::Tensor)
    return std::gcd(int64_t{TE_TENSOR_ALIGNMENT}, address.offset());
  return std::gcd(int64_t{TE_ARENA_ALIGNMENT}, buffer.place() + address.offset());
}

uint32_t getRowAlignment(const format::Entry &entry, const format::Matrix &matrix) {
  return std::gcd(getAlignment(entry, *matrix.data()),
                  matrix.pitch() * format::getElementBytes(matrix.type()));
}

/// The heuristic looks at the alignment of the bias and scale pointers, and reads none of them.
const void *makeStandIn(const format::Entry &entry, const format::Address *address) {
  constexpr uintptr_t kBase = uintptr_t{1} << 32;
  return address ? reinterpret_cast<const void *>(kBase + getAlignment(entry, *address)) : nullptr;
}

std::string describe(const char *name, const format::Matrix &matrix, bool transposed = false) {
  return join(name, ": ", format::EnumNameDataType(matrix.type()), transposed ? " transposed" : "",
              " with pitch ", matrix.pitch());
}

} // namespace

Cublas::Cublas() {
  cublasLtHandle_t created = nullptr;
  TE_CHECKED(*this, cublasLtCreate, &created);
  handle = {created, cublasLtDestroy};
}

void Cublas::check(cublasStatus_t status, const char *call) const {
  if (status != CUBLAS_STATUS_SUCCESS)
    fail(TE_DEVICE_ERROR, call, " failed: ", cublasLtGetStatusName(status));
}

template <typename Value>
void GemmPlan::set(cublasLtMatmulDescAttributes_t attribute, Value value) {
  TE_CHECKED(cublas, cublasLtMatmulDescSetAttribute, operation.get(), attribute,
             static_cast<const void *>(&value), sizeof(Value));
}

GemmPlan::GemmPlan(const Cublas &cublas, const format::Entry &entry, const format::Gemm &gemm,
                   const Sizes &sizes)
    : m(sizes[gemm.m()]), n(sizes[gemm.n()]),
      k(format::isFp8(gemm.a()->type()) ? format::padFp8(sizes[gemm.k()]) : sizes[gemm.k()]),
      cublas(cublas), entry(entry), gemm(gemm) {
  cublasLtMatmulDesc_t created = nullptr;
  TE_CHECKED(cublas, cublasLtMatmulDescCreate, &created, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  operation = {created, cublas.cublasLtMatmulDescDestroy};
  set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSA, gemm.b_transposed() ? CUBLAS_OP_N : CUBLAS_OP_T);
  set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSB, gemm.a_transposed() ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (format::isFp8(gemm.a()->type()))
    set<int8_t>(CUBLASLT_MATMUL_DESC_FAST_ACCUM, gemm.fast_accumulation() ? 1 : 0);
  if (gemm.bias()) {
    set<uint32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set<int32_t>(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, toCudaType(gemm.bias()->type()));
  }
  setPointers({.aScale = makeStandIn(entry, gemm.a()->scale_inv()),
               .bScale = makeStandIn(entry, gemm.b()->scale_inv()),
               .bias = makeStandIn(entry, gemm.bias() ? gemm.bias()->data() : nullptr)});

  aLayout = gemm.a_transposed() ? createLayout(*gemm.a(), k, m) : createLayout(*gemm.a(), m, k);
  bLayout = gemm.b_transposed() ? createLayout(*gemm.b(), k, n) : createLayout(*gemm.b(), n, k);
  resultLayout = createLayout(*gemm.result(), m, n);
  algorithm = findAlgorithms(1).front();
}

Owned<cublasLtMatrixLayout_t> GemmPlan::createLayout(const format::Matrix &matrix, int64_t rows,
                                                     int64_t columns) const {
  cublasLtMatrixLayout_t layout = nullptr;
  // Our columns are cuBLASLt's rows.
  TE_CHECKED(cublas, cublasLtMatrixLayoutCreate, &layout, toCudaType(matrix.type()), columns, rows,
             matrix.pitch());
  return {layout, cublas.cublasLtMatrixLayoutDestroy};
}

void GemmPlan::setPointers(const GemmOperands &operands) {
  if (operands.aScale) {
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, operands.bScale);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, operands.aScale);
  }
  if (operands.bias)
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, operands.bias);
}

std::vector<cublasLtMatmulAlgo_t> GemmPlan::findAlgorithms(int limit) const {
  cublasLtMatmulPreference_t created = nullptr;
  TE_CHECKED(cublas, cublasLtMatmulPreferenceCreate, &created);
  const Owned<cublasLtMatmulPreference_t> preference(created,
                                                     cublas.cublasLtMatmulPreferenceDestroy);
  auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    TE_CHECKED(cublas, cublasLtMatmulPreferenceSetAttribute, preference.get(), attribute, &value,
               sizeof(value));
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, static_cast<uint64_t>(gemm.scratch_bytes()));
  // The other ways to split k round each partial sum to the result's type.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, getRowAlignment(entry, *gemm.b()));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, getRowAlignment(entry, *gemm.a()));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, getRowAlignment(entry, *gemm.result()));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, getRowAlignment(entry, *gemm.result()));

  std::vector<cublasLtMatmulHeuristicResult_t> results(limit);
  int count = 0;
  const cublasStatus_t status = cublas.cublasLtMatmulAlgoGetHeuristic(
      cublas.getHandle(), operation.get(), bLayout.get(), aLayout.get(), resultLayout.get(),
      resultLayout.get(), preference.get(), limit, results.data(), &count);
  std::vector<cublasLtMatmulAlgo_t> algorithms;
  for (int index = 0; status == CUBLAS_STATUS_SUCCESS && index < count; ++index)
    if (results[index].state == CUBLAS_STATUS_SUCCESS)
      algorithms.push_back(results[index].algo);
  if (algorithms.empty())
    fail(TE_DEVICE_ERROR, "cuBLASLt has no algorithm (", cublas.cublasLtGetStatusName(status),
         ") for m = ", m, ", n = ", n, ", k = ", k, ", ",
         describe("a", *gemm.a(), gemm.a_transposed()), ", ",
         describe("b", *gemm.b(), gemm.b_transposed()), ", ", describe("result", *gemm.result()),
         ", bias: ", gemm.bias() ? format::EnumNameDataType(gemm.bias()->type()) : "none");
  return algorithms;
}

void GemmPlan::run(const GemmOperands &operands, CUstream stream) {
  const float alpha = 1, beta = 0;
  setPointers(operands);
  TE_CHECKED(cublas, cublasLtMatmul, cublas.getHandle(), operation.get(), &alpha, operands.b,
             bLayout.get(), operands.a, aLayout.get(), &beta, operands.result, resultLayout.get(),
             operands.result, resultLayout.get(), &algorithm, operands.scratch,
             gemm.scratch_bytes(), stream);
}

} // namespace te::runtime
