// cuBLASLt is column-major, so it sees every matrix transposed and computes resultᵀ = b aᵀ: its
// first operand is our `b`, and its second our `a`.

#include "runtime/cuda/Gemm.h"
#include "runtime/core/Error.h"
#include "runtime/format/Libraries.h"

#include <algorithm>
#include <numeric>

namespace te::runtime {
namespace {

constexpr int kOfferedAlgorithms = 16;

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
  case format::DataType::F4E2M1:
    return CUDA_R_4F_E2M1;
  default:
    return CUDA_R_32F;
  }
}

cublasLtMatmulMatrixScale_t toCublasMode(format::ScaleMode mode) {
  switch (mode) {
  case format::ScaleMode::Tensor:
    break;
  case format::ScaleMode::Vector128:
    return CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
  case format::ScaleMode::Square128:
    return CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
  case format::ScaleMode::Vector32:
    return CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0;
  case format::ScaleMode::Vector16:
    return CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3;
  }
  return CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
}

uint32_t getRowAlignment(const format::Entry &entry, const format::Address &start,
                         const format::Matrix &matrix) {
  return std::gcd(getAlignment(entry, start), format::getBytes(matrix.type(), matrix.pitch()));
}

/// The heuristic looks at the alignment of the bias and scale pointers, and reads none of them.
const void *makeStandIn(const format::Entry &entry, const std::optional<format::Address> &address) {
  constexpr uintptr_t kBase = uintptr_t{1} << 32;
  return address ? reinterpret_cast<const void *>(kBase + getAlignment(entry, *address)) : nullptr;
}

std::string describe(const char *name, const format::Matrix &matrix, bool transposed = false) {
  std::string text = join(name, ": ", format::EnumNameDataType(matrix.type()),
                          transposed ? " transposed" : "", " with pitch ", matrix.pitch());
  if (matrix.scale_inv())
    text += join(" and ", format::EnumNameScaleMode(matrix.scale_mode()), " scales");
  return text;
}

} // namespace

Cublas::Cublas(const Driver &driver)
    : driver(driver), version(cublasLtGetVersion()),
      architecture(driver.getComputeCapability() / 10),
      zero(driver.allocate(format::kMatrixAlignment)),
      multiprocessors(driver.getMultiprocessors()) {
  cublasLtHandle_t created = nullptr;
  TE_CHECKED(*this, cublasLtCreate, &created);
  handle = {created, cublasLtDestroy};
  const Owned<CUstream> stream = driver.createStream();
  TE_CHECKED(driver, cuMemsetD8Async, toDevicePointer(zero.get()), 0, format::kMatrixAlignment,
             stream.get());
  TE_CHECKED(driver, cuStreamSynchronize, stream.get());
}

void Cublas::check(cublasStatus_t status, const char *call) const {
  if (status != CUBLAS_STATUS_SUCCESS)
    fail(status == CUBLAS_STATUS_ALLOC_FAILED ? TE_OUT_OF_MEMORY : TE_DEVICE_ERROR, call,
         " failed: ", cublasLtGetStatusName(status));
}

void Cublas::requireSoundFp4(int64_t columns) const {
  if (version == 130400)
    library.refuse("13.4.0, which can ignore the scale of an NVFP4 GEMM; install 13.4.1 or later");
  const int capability = driver.getComputeCapability();
  if (capability == 103 && version < 130300 && columns % 64 != 0)
    library.refuse(
        "older than 13.3.0, which on this GPU can get an NVFP4 GEMM wrong whose width is "
        "no multiple of 64; install 13.6.2, or 13.8 or later");
  const bool isFaulty = (version >= 130501 && version < 130602) || version / 100 == 1307;
  if (architecture == 10 && capability >= 103 && isFaulty)
    library.refuse(
        "one that can get NVFP4 GEMMs wrong on this GPU; install 13.6.2, or 13.8 or later");
}

void Cublas::requireSoundHeuristic() const {
  if (version < 130501 || version >= 130601)
    return;
  // The legacy stream gives this answer while a blocking one is captured, and does that no harm.
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  if (driver.cuStreamIsCapturing(CU_STREAM_LEGACY, &status) == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
    fail(TE_UNAVAILABLE, library.getPath(),
         " cannot choose an algorithm while a blocking stream is being captured; prepare these "
         "sizes before the capture, capture a non-blocking stream, or install 13.6.1 or later");
}

bool Cublas::mayRunSideBySide() const {
  const bool isFaulty = version < 130101 || (version >= 130200 && version < 130202);
  return !isFaulty || (architecture != 10 && architecture != 11);
}

void Cublas::awaitAlpha(CUstream stream) const {
  // Our kernels let their successors start at once, so any number of them may still be running. A
  // memset starts after them all, and lets nothing start early. This one writes beta's zero again.
  if (version >= 130100 && version < 130601 && (architecture == 10 || architecture == 12))
    TE_CHECKED(driver, cuMemsetD32Async, toDevicePointer(zero.get()), 0, 1, stream);
}

template <typename Value>
void GemmPlan::set(cublasLtMatmulDescAttributes_t attribute, Value value) {
  TE_CHECKED(cublas, cublasLtMatmulDescSetAttribute, operation.get(), attribute,
             static_cast<const void *>(&value), sizeof(Value));
}

GemmPlan::GemmPlan(const Cublas &cublas, const format::Entry &entry, const GemmCall &call)
    : cublas(cublas), entry(entry), call(call), gemm(*call.command) {
  if (gemm.a()->type() == format::DataType::F4E2M1)
    cublas.requireSoundFp4(call.n);
  cublasLtMatmulDesc_t created = nullptr;
  TE_CHECKED(cublas, cublasLtMatmulDescCreate, &created, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  operation = {created, cublas.cublasLtMatmulDescDestroy};
  set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSA, gemm.b_transposed() ? CUBLAS_OP_N : CUBLAS_OP_T);
  set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSB, gemm.a_transposed() ? CUBLAS_OP_T : CUBLAS_OP_N);
  const format::ScaleMode mode = gemm.a()->scale_mode();
  // Only these kernels can leave out the periodic promotion to FP32.
  if (format::isFp8(gemm.a()->type()) && mode == format::ScaleMode::Tensor)
    set<int8_t>(CUBLASLT_MATMUL_DESC_FAST_ACCUM, gemm.fast_accumulation() ? 1 : 0);
  if (mode != format::ScaleMode::Tensor) {
    set<int32_t>(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, toCublasMode(gemm.b()->scale_mode()));
    set<int32_t>(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, toCublasMode(mode));
  }
  if (gemm.spare_sms() > 0)
    set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET,
        std::max(cublas.getMultiprocessors() - static_cast<int32_t>(gemm.spare_sms()), 1));
  if (gemm.alpha())
    set<int32_t>(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE);
  if (gemm.bias()) {
    set<uint32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set<int32_t>(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, toCudaType(gemm.bias()->type()));
  }
  setPointers({.aScale = makeStandIn(entry, call.aScale),
               .bScale = makeStandIn(entry, call.bScale),
               .bias = gemm.bias() ? makeStandIn(entry, *gemm.bias()->data()) : nullptr});

  const int64_t m = call.m, n = call.n, k = call.k;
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
  cublas.requireSoundHeuristic();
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
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, getRowAlignment(entry, call.b, *gemm.b()));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, getRowAlignment(entry, call.a, *gemm.a()));
  const uint32_t resultAlignment = getRowAlignment(entry, call.result, *gemm.result());
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, resultAlignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, resultAlignment);

  std::vector<cublasLtMatmulHeuristicResult_t> results(limit);
  int count = 0;
  const cublasStatus_t status = cublas.cublasLtMatmulAlgoGetHeuristic(
      cublas.getHandle(), operation.get(), bLayout.get(), aLayout.get(), resultLayout.get(),
      resultLayout.get(), preference.get(), limit, results.data(), &count);
  // These two are the heuristic's ways to say that it has nothing for a problem.
  if (status != CUBLAS_STATUS_NOT_SUPPORTED && status != CUBLAS_STATUS_INVALID_VALUE)
    cublas.check(status, "cublasLtMatmulAlgoGetHeuristic");
  std::vector<cublasLtMatmulAlgo_t> algorithms;
  for (int index = 0; status == CUBLAS_STATUS_SUCCESS && index < count; ++index)
    if (results[index].state == CUBLAS_STATUS_SUCCESS)
      algorithms.push_back(results[index].algo);
  if (algorithms.empty())
    fail(TE_DEVICE_ERROR, "cuBLASLt has no algorithm (", cublas.cublasLtGetStatusName(status),
         ") for m = ", call.m, ", n = ", call.n, ", k = ", call.k, ", ",
         describe("a", *gemm.a(), gemm.a_transposed()), ", ",
         describe("b", *gemm.b(), gemm.b_transposed()), ", ", describe("result", *gemm.result()),
         ", bias: ", gemm.bias() ? format::EnumNameDataType(gemm.bias()->type()) : "none",
         gemm.alpha() ? ", alpha on the device" : "");
  return algorithms;
}

std::string GemmPlan::getName(const cublasLtMatmulAlgo_t &offered) const {
  std::string name;
  auto append = [&](cublasLtMatmulAlgoConfigAttributes_t attribute, auto value) {
    size_t written = 0;
    TE_CHECKED(cublas, cublasLtMatmulAlgoConfigGetAttribute, &offered, attribute, &value,
               sizeof(value), &written);
    name += join(name.empty() ? "" : ".", value);
  };
  for (auto attribute :
       {CUBLASLT_ALGO_CONFIG_ID, CUBLASLT_ALGO_CONFIG_TILE_ID, CUBLASLT_ALGO_CONFIG_STAGES_ID,
        CUBLASLT_ALGO_CONFIG_SPLITK_NUM, CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME,
        CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING, CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION})
    append(attribute, uint32_t{0});
  for (auto attribute :
       {CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID})
    append(attribute, uint16_t{0});
  return name;
}

std::vector<std::string> GemmPlan::listAlgorithms() const {
  std::vector<std::string> names;
  for (const cublasLtMatmulAlgo_t &offered : findAlgorithms(kOfferedAlgorithms))
    names.push_back(getName(offered));
  return names;
}

bool GemmPlan::selectAlgorithm(std::string_view name) {
  for (const cublasLtMatmulAlgo_t &offered : findAlgorithms(kOfferedAlgorithms))
    if (getName(offered) == name) {
      algorithm = offered;
      return true;
    }
  return false;
}

void GemmPlan::run(const GemmOperands &operands, CUstream stream) {
  const float one = 1, zero = 0;
  const void *alpha = operands.alpha ? operands.alpha : &one;
  const void *beta = operands.alpha ? cublas.getZero() : &zero;
  if (operands.alpha)
    cublas.awaitAlpha(stream);
  setPointers(operands);
  TE_CHECKED(cublas, cublasLtMatmul, cublas.getHandle(), operation.get(), alpha, operands.b,
             bLayout.get(), operands.a, aLayout.get(), beta, operands.result, resultLayout.get(),
             operands.result, resultLayout.get(), &algorithm, operands.scratch,
             gemm.scratch_bytes(), stream);
}

} // namespace te::runtime
