#include "runtime/cuda/Attention.h"
#include "runtime/core/Error.h"
#include "runtime/format/Libraries.h"

#include <dlfcn.h>

/// The frontend tries the CUDA runtimes 12 and 13, and refuses to work on a machine that has both.
static void *openUnlessCuda12(const char *soname, int mode) {
  return std::string_view(soname) == "libcudart.so.12" ? nullptr : dlopen(soname, mode);
}

#define NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
#define CUDNN_FRONTEND_SKIP_JSON_LIB
#define dlopen openUnlessCuda12
#include <cudnn_frontend.h>
#undef dlopen

// The frontend takes its symbols from this variable. It is set once, and is private to the library.
void *cudnn_frontend::cudnn_dlhandle = nullptr;

namespace te::runtime {
namespace {

namespace fe = cudnn_frontend;
using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;

constexpr size_t kOldestCudnn = 91900, kOldestCuda = 13000;

/// The identifiers of a graph's tensors. The frontend numbers its own from 1, and would take the
/// identifier of a port that the graph does not use.
enum Port : int64_t {
  kQuery = 1 << 20,
  kKey,
  kValue,
  kOutput,
  kLogSumExp,
  kQueryLengths,
  kKeyLengths,
  kSeed,
  kOffset,
  kOutputGrad,
  kQueryGrad,
  kKeyGrad,
  kValueGrad
};

void *openCudnn() {
  // The frontend and cuDNN open the first two by name, which then finds these copies.
  const DynamicLibrary runtime("libcudart.so.13", "the CUDA 13 runtime");
  const DynamicLibrary compiler("libnvrtc.so.13", "NVRTC 13");
  const DynamicLibrary cudnn("libcudnn.so.9", "cuDNN 9.19 or later for CUDA 13");
  const size_t version = cudnn.lookUp<decltype(cudnnGetVersion)>("cudnnGetVersion")();
  // The build for CUDA 12 has the same file name.
  const size_t cuda = cudnn.lookUp<decltype(cudnnGetCudartVersion)>("cudnnGetCudartVersion")();
  if (version < kOldestCudnn || cuda < kOldestCuda)
    cudnn.refuse(join(version / 10000, ".", version % 10000 / 100, " for CUDA ", cuda / 1000));
  return cudnn.getHandle();
}

/// The frontend's messages may end in padding and span lines.
std::string toOneLine(const std::string &message) {
  std::string line = message.substr(0, message.find('\0'));
  std::ranges::replace(line, '\n', ' ');
  return line;
}

/// What is wrong with the machine, if anything. The frontend passes a status on only as text.
std::optional<te_code> findMachineFault(std::string_view message) {
  constexpr std::pair<std::string_view, te_code> kFaults[] = {
      {"_ALLOCATION_FAILED", TE_OUT_OF_MEMORY},
      {"out of memory", TE_OUT_OF_MEMORY},
      {"OUT_OF_MEMORY", TE_OUT_OF_MEMORY},
      {"CUDNN_STATUS_SUBLIBRARY_", TE_UNAVAILABLE}};
  for (auto [sign, code] : kFaults)
    if (message.find(sign) != std::string_view::npos)
      return code;
  return std::nullopt;
}

[[noreturn]] void report(const char *call, const std::string &message) {
  fail(findMachineFault(message).value_or(TE_DEVICE_ERROR), call, " failed: ", toOneLine(message));
}

void check(cudnnStatus_t status, const char *call) {
  if (status != CUDNN_STATUS_SUCCESS)
    report(call,
           join(fe::detail::get_error_string(status), " ", fe::detail::get_last_error_string_()));
}

/// Throws unless it is the problem that cuDNN objects to: a fault must not pass for a refusal, and
/// leave these sizes on slower kernels for good.
std::string toRefusal(fe::error_t status) {
  if (status.get_code() == fe::error_code_t::CUDA_API_FAILED ||
      findMachineFault(status.get_message()))
    report("cuDNN", status.get_message());
  return toOneLine(status.get_message());
}

class CudnnPlan final : public AttentionPlan {
public:
  CudnnPlan(const Driver &driver, cudnnHandle_t handle, const format::Attention &attention,
            const Sizes &sizes)
      : driver(driver), handle(handle), attention(attention), batch(sizes[attention.batch()]),
        queryLength(sizes[attention.query_length()]), keyLength(sizes[attention.key_length()]) {}

  /// Returns cuDNN's reason if it refuses.
  std::optional<std::string> build() {
    graph
        .set_io_data_type(attention.query()->type() == format::DataType::F16
                              ? fe::DataType_t::HALF
                              : fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    if (attention.output_grad())
      addBackward();
    else
      addForward();

    fe::error_t status = graph.validate();
    if (status.is_good())
      status = graph.build_operation_graph(handle);
    if (status.is_good())
      status = graph.create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK});
    if (status.is_good())
      status = graph.check_support();
    if (status.is_bad())
      return toRefusal(status);
    return buildFirstEngineThatFits();
  }

  void run(const Frame &frame) const override {
    auto *stream = static_cast<CUstream>(frame.stream);
    auto *scratch = static_cast<std::byte *>(frame.resolve(attention.scratch()));
    std::unordered_map<int64_t, void *> pointers = {
        {kQuery, frame.resolve(attention.query())},
        {kKey, frame.resolve(attention.key())},
        {kValue, frame.resolve(attention.value())},
        {kOutput, frame.resolve(attention.output())},
        {kLogSumExp, frame.resolve(attention.log_sum_exp())},
        {kQueryLengths, frame.resolve(attention.query_lengths())},
        {kKeyLengths, frame.resolve(attention.key_lengths())},
        {kSeed, frame.resolve(attention.seed())},
        {kOutputGrad, frame.resolve(attention.output_grad())},
        {kQueryGrad, frame.resolve(attention.query_grad())},
        {kKeyGrad, frame.resolve(attention.key_grad())},
        {kValueGrad, frame.resolve(attention.value_grad())}};

    if (attention.dropout() > 0) {
      // Our offset counts steps, where cuDNN's counts random numbers and a step takes several.
      // Moving it up by one byte multiplies it by 256 without a kernel.
      const CUdeviceptr ours = toDevicePointer(pointers[kSeed]) + sizeof(int64_t);
      const CUdeviceptr theirs = toDevicePointer(pointers[kOffset] = scratch);
      TE_CHECKED(driver, cuMemsetD8Async, theirs, 0, 1, stream);
      TE_CHECKED(driver, cuMemcpyDtoDAsync, theirs + 1, ours, sizeof(int64_t) - 1, stream);
    }
    if (needsFullLengths()) {
      pointers[kQueryLengths] = scratch + getSlotBytes();
      pointers[kKeyLengths] = scratch + 2 * getSlotBytes();
      TE_CHECKED(driver, cuMemsetD32Async, toDevicePointer(pointers[kQueryLengths]), queryLength,
                 batch, stream);
      TE_CHECKED(driver, cuMemsetD32Async, toDevicePointer(pointers[kKeyLengths]), keyLength, batch,
                 stream);
    }

    check(fe::detail::set_stream(handle, stream), "cudnnSetStream");
    fe::error_t status =
        graph.execute_plan_at_index(handle, pointers, scratch + getReservedBytes(), engine);
    if (status.is_bad())
      report("cuDNN", status.get_message());
  }

private:
  /// The scratch starts with three slots of ours: the dropout offset and two lists of lengths.
  int64_t getSlotBytes() const {
    constexpr int64_t kStep = format::kScratchAlignment;
    return (batch * int64_t{sizeof(int32_t)} + kStep - 1) / kStep * kStep;
  }
  int64_t getReservedBytes() const { return 3 * getSlotBytes(); }

  /// Without a padding mask, cuDNN's backward gives a score of 0 to the unused part of a tile,
  /// which turns into NaN when all true scores of a row are far below 0. A causal mask hides the
  /// unused keys too.
  bool needsFullLengths() const {
    constexpr int64_t kKeyTile = 128;
    if (!attention.output_grad() || attention.query_lengths())
      return false;
    const bool causal = attention.window_right() == 0 && queryLength <= keyLength;
    return queryLength == 1 || (keyLength % kKeyTile != 0 && !causal);
  }

  fe::graph::Tensor_attributes describe(Port port, const std::vector<int64_t> &shape,
                                        const std::vector<int64_t> &strides) const {
    return fe::graph::Tensor_attributes().set_uid(port).set_dim(shape).set_stride(strides);
  }

  fe::graph::Tensor_attributes describeMatrix(Port port, const format::Matrix &matrix) const {
    const bool isKey = port == kKey || port == kKeyGrad;
    const bool isValue = port == kValue || port == kValueGrad;
    const bool isQuery = port == kQuery || port == kQueryGrad;
    const int64_t heads = isKey || isValue ? attention.kv_heads() : attention.heads();
    const int64_t length = isKey || isValue ? keyLength : queryLength;
    const int64_t size = isKey || isQuery ? attention.head_dim() : attention.value_dim();
    return describe(port, {batch, heads, length, size},
                    {length * matrix.pitch(), size, matrix.pitch(), 1});
  }

  fe::graph::Tensor_attributes describeLogSumExp() const {
    const int64_t heads = attention.heads();
    return describe(kLogSumExp, {batch, heads, queryLength, 1},
                    {heads * queryLength, queryLength, 1, 1})
        .set_data_type(fe::DataType_t::FLOAT);
  }

  Tensor addInput(Port port, const format::Matrix *matrix) {
    return graph.tensor(describeMatrix(port, *matrix));
  }

  Tensor addIntegers(Port port, int64_t count, fe::DataType_t type) {
    return graph.tensor(describe(port, {count, 1, 1, 1}, {1, 1, 1, 1}).set_data_type(type));
  }

  static void markOutput(const Tensor &tensor, const fe::graph::Tensor_attributes &layout) {
    tensor->set_output(true)
        .set_uid(layout.get_uid())
        .set_dim(layout.get_dim())
        .set_stride(layout.get_stride());
  }

  /// The options of the two passes have the same setters, but no common type.
  template <typename Options>
  Options makeOptions() {
    Options options;
    options.set_name("attention").set_attn_scale(attention.scale());

    // cuDNN takes 32 bits, counts the diagonal into the left bound, and is fussier about a
    // bottom-right diagonal even where it is the same as the top-left one.
    const int64_t reach = queryLength + keyLength;
    const bool hasLeft = attention.window_left() >= 0 && attention.window_left() < reach;
    const bool hasRight = attention.window_right() >= 0 && attention.window_right() < reach;
    if (hasLeft)
      options.set_diagonal_band_left_bound(static_cast<int>(attention.window_left() + 1));
    if (hasRight)
      options.set_diagonal_band_right_bound(static_cast<int>(attention.window_right()));
    if ((hasLeft || hasRight) && attention.bottom_right() &&
        (attention.query_lengths() || queryLength != keyLength))
      options.set_diagonal_alignment(fe::DiagonalAlignment_t::BOTTOM_RIGHT);

    if (attention.query_lengths() || needsFullLengths())
      options.set_padding_mask(true)
          .set_seq_len_q(addIntegers(kQueryLengths, batch, fe::DataType_t::INT32))
          .set_seq_len_kv(addIntegers(kKeyLengths, batch, fe::DataType_t::INT32));
    if (attention.dropout() > 0)
      options.set_dropout(attention.dropout(), addIntegers(kSeed, 1, fe::DataType_t::INT64),
                          addIntegers(kOffset, 1, fe::DataType_t::INT64));
    return options;
  }

  void addForward() {
    auto options = makeOptions<fe::graph::SDPA_attributes>();
    options.set_generate_stats(attention.log_sum_exp() != nullptr);
    auto [output, logSumExp] =
        graph.sdpa(addInput(kQuery, attention.query()), addInput(kKey, attention.key()),
                   addInput(kValue, attention.value()), options);
    markOutput(output, describeMatrix(kOutput, *attention.output()));
    if (attention.log_sum_exp()) {
      markOutput(logSumExp, describeLogSumExp());
      logSumExp->set_data_type(fe::DataType_t::FLOAT);
    }
  }

  void addBackward() {
    auto options = makeOptions<fe::graph::SDPA_backward_attributes>();
    options.set_deterministic_algorithm(attention.deterministic());
    auto [queryGrad, keyGrad, valueGrad] = graph.sdpa_backward(
        addInput(kQuery, attention.query()), addInput(kKey, attention.key()),
        addInput(kValue, attention.value()), addInput(kOutput, attention.output()),
        addInput(kOutputGrad, attention.output_grad()), graph.tensor(describeLogSumExp()), options);
    markOutput(queryGrad, describeMatrix(kQueryGrad, *attention.query_grad()));
    markOutput(keyGrad, describeMatrix(kKeyGrad, *attention.key_grad()));
    markOutput(valueGrad, describeMatrix(kValueGrad, *attention.value_grad()));
  }

  /// On an H200, cuDNN's other engines and layouts were no faster than its first choice.
  std::optional<std::string> buildFirstEngineThatFits() {
    const int64_t available = attention.scratch_bytes() - getReservedBytes();
    std::optional<std::string> firstReason;
    for (engine = 0; engine < graph.get_execution_plan_count(); ++engine) {
      int64_t needed = 0;
      fe::error_t status = graph.build_plan_at_index(engine);
      if (status.is_good())
        status = graph.get_workspace_size_plan_at_index(engine, needed);
      if (status.is_good() && needed <= available)
        return std::nullopt;
      const std::string reason = status.is_bad()
                                     ? toRefusal(status)
                                     : join("it needs ", needed, " bytes of scratch memory, and ",
                                            available, " were planned");
      firstReason = firstReason.value_or(reason);
    }
    return firstReason.value_or("it has no engine");
  }

  const Driver &driver;
  cudnnHandle_t handle;
  const format::Attention &attention;
  const int64_t batch, queryLength, keyLength;
  fe::graph::Graph graph;
  int64_t engine = 0;
};

} // namespace

Cudnn::Cudnn(const Driver &driver) : driver(driver), idleStream(driver.createStream()) {
  void *library = openCudnn();
  [[maybe_unused]] static const void *const once = fe::cudnn_dlhandle = library;
  cudnnHandle_t created = nullptr;
  check(fe::detail::create_handle(&created), "cudnnCreate");
  handle = {created, fe::detail::destroy_handle};
}

std::variant<std::unique_ptr<AttentionPlan>, std::string>
Cudnn::plan(const format::Attention &attention, const Sizes &sizes) const {
  check(fe::detail::set_stream(handle.get(), idleStream.get()), "cudnnSetStream");
  auto plan = std::make_unique<CudnnPlan>(driver, handle.get(), attention, sizes);
  try {
    if (std::optional<std::string> reason = plan->build())
      return *reason;
  } catch (const fe::cudnnException &exception) {
    return toRefusal({fe::error_code_t::CUDNN_BACKEND_API_FAILED, exception.what()});
  } catch (const Error &) {
    throw;
  } catch (const std::runtime_error &exception) {
    report("cuDNN", exception.what());
  }
  return plan;
}

} // namespace te::runtime
