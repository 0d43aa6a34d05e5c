#include "test/runtime/Support.h"

namespace te::test {
namespace {

using namespace format;

/// The indices of the sample's sizes.
enum SampleSize : uint32_t { kOne, kSixteen, kRows, kRowBytes, kTensorBytes };

std::unique_ptr<Address> at(SampleBuffer buffer) { return std::make_unique<Address>(buffer, 0); }

std::unique_ptr<MatrixT> makeMatrix(SampleBuffer buffer, DataType type) {
  auto matrix = std::make_unique<MatrixT>();
  matrix->data = at(buffer);
  matrix->type = type;
  matrix->pitch = 16;
  if (isFp8(type))
    matrix->scale_inv = at(kScale);
  return matrix;
}

LaunchT makeLaunch() {
  LaunchT launch;
  launch.blocks = kRows;
  launch.arguments = {Argument(ArgumentKind::Pointer, Address(kInput, 0)),
                      Argument(ArgumentKind::Pointer, Address(kCodes, 32)),
                      Argument(ArgumentKind::Record, Address())};
  return launch;
}

/// Sums over the rows, as a weight's gradient does.
GemmT makeGemm() {
  GemmT gemm;
  gemm.m = gemm.n = kSixteen;
  gemm.k = kRows;
  gemm.a = makeMatrix(kCodes, DataType::F8E4M3);
  gemm.b = makeMatrix(kCodes, DataType::F8E4M3);
  gemm.result = makeMatrix(kSum, DataType::BF16);
  gemm.scratch = at(kScratch);
  gemm.scratch_bytes = 256;
  return gemm;
}

AttentionT makeAttention() {
  AttentionT attention;
  attention.batch = kOne;
  attention.query_length = attention.key_length = kRows;
  attention.heads = attention.kv_heads = 2;
  attention.head_dim = attention.value_dim = 8;
  attention.query = makeMatrix(kInput, DataType::BF16);
  attention.key = makeMatrix(kInput, DataType::BF16);
  attention.value = makeMatrix(kInput, DataType::BF16);
  attention.output = makeMatrix(kOutput, DataType::BF16);
  attention.scratch = at(kScratch);
  attention.generic.push_back(std::make_unique<LaunchT>(makeLaunch()));
  return attention;
}

template <typename Table>
Table &append(std::vector<std::unique_ptr<Table>> &tables) {
  return *tables.emplace_back(std::make_unique<Table>());
}

} // namespace

void check(te_status *status) {
  if (const Outcome outcome(status); outcome.code != TE_OK)
    throw std::runtime_error(outcome.message);
}

void expectFailure(te_status *status, te_code code, const std::string &fragment) {
  const Outcome outcome(status);
  EXPECT_EQ(outcome.code, code) << outcome.message;
  EXPECT_THAT(outcome.message, testing::HasSubstr(fragment));
}

ProgramT makeSampleProgram() {
  ProgramT program;
  program.target = "sm_90a";
  program.ir = "module {}";
  program.saved_bytes = 256;
  program.workspace_bytes = 1024;
  DimensionT &rows = append(program.dimensions);
  rows.name = "rows";
  rows.bound = 8;
  program.sizes = {Size(SizeOp::Constant, 1, 0), Size(SizeOp::Constant, 16, 0),
                   Size(SizeOp::Dimension, 0, 0), Size(SizeOp::Add, kSixteen, kSixteen),
                   Size(SizeOp::Multiply, kRows, kRowBytes)};
  for (auto [name, role] : {std::pair("x", Role::Input), std::pair("y", Role::Output)}) {
    TensorT &tensor = append(program.tensors);
    tensor.name = name;
    tensor.role = role;
    tensor.type = DataType::BF16;
    tensor.shape = {kRows, kSixteen};
    tensor.bytes = kTensorBytes;
  }
  KernelT &kernel = append(program.kernels);
  kernel.name = "cast";
  kernel.cubin = {1, 2, 3};
  kernel.threads = 32;

  EntryT &entry = append(program.entries);
  entry.name = "forward";
  entry.reads = {0};
  entry.writes = {1};
  entry.buffers = {Buffer(Space::Tensor, 0, 256),      Buffer(Space::Tensor, 1, 256),
                   Buffer(Space::Saved, 0, 256),       Buffer(Space::Workspace, 0, 4),
                   Buffer(Space::Workspace, 256, 512), Buffer(Space::Workspace, 768, 256)};
  auto addCommand = [&](const char *label, auto action) {
    CommandT &command = append(entry.commands);
    command.label = label;
    command.action.Set(std::move(action));
  };
  ZeroT zero;
  zero.buffers = {kScale, kSum};
  addCommand("clear", std::move(zero));
  addCommand("cast", makeLaunch());
  addCommand("product", makeGemm());
  addCommand("attend", makeAttention());
  return program;
}

std::vector<uint8_t> serializeProgram(const ProgramT &program) {
  flatbuffers::FlatBufferBuilder builder;
  builder.Finish(Program::Pack(builder, &program));
  return {builder.GetBufferPointer(), builder.GetBufferPointer() + builder.GetSize()};
}

std::vector<uint8_t> serializeArtifact(const ProgramT &program) {
  return sealArtifact(serializeProgram(program));
}

ArtifactHandle openArtifact(std::span<const uint8_t> bytes) {
  te_artifact *artifact = nullptr;
  check(te_artifact_open_bytes(bytes.data(), bytes.size(), &artifact));
  return ArtifactHandle(artifact);
}

const char *const kLinear = R"(
!input = tensor<?x64xbf16, #te.dims<tokens: 128>>
!weight = tensor<32x64xbf16>
!output = tensor<?x32xbf16, #te.dims<tokens: 128>>
func.func @forward(%x: !input {te.name = "x"},
                   %w: !weight {te.name = "weight", te.role = #te.role<parameter>})
    -> (!output {te.name = "y"}) {
  %y = te.dense %x, %w contract [1] x [1] {layer = "linear"} : (!input, !weight) -> !output
  return %y : !output
})";

const char *const kLlama = R"({"model_type": "llama", "hidden_size": 128, "intermediate_size": 256,
  "num_attention_heads": 4, "num_key_value_heads": 2, "hidden_act": "silu", "rms_norm_eps": 1e-5,
  "rope_theta": 10000.0})";

CompilationHandle compile(const char *source, const std::vector<const char *> &options) {
  return CompilationHandle(te_compile(source, "source", options.data(), options.size()));
}

ArtifactHandle compileAndOpen(const char *source, const std::vector<const char *> &options) {
  const CompilationHandle compilation = compile(source, options);
  if (const char *error = te_compilation_error(compilation.get()))
    throw std::runtime_error(error);
  return openArtifact({static_cast<const uint8_t *>(te_compilation_artifact(compilation.get())),
                       te_compilation_artifact_size(compilation.get())});
}

} // namespace te::test
