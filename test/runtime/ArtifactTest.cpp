// Opening artifacts: what a good one tells, and how a bad one is refused.

#include "test/runtime/Support.h"

#include <filesystem>
#include <fstream>

namespace te::test {
namespace {

using namespace format;
using testing::ElementsAre;

te_status *tryToOpen(std::span<const uint8_t> bytes) {
  te_artifact *artifact = nullptr;
  te_status *status = te_artifact_open_bytes(bytes.data(), bytes.size(), &artifact);
  EXPECT_EQ(status == nullptr, artifact != nullptr);
  te_artifact_destroy(artifact);
  return status;
}

TEST(Artifact, DescribesItsSignature) {
  const ArtifactHandle artifact = openArtifact(serializeArtifact(makeSampleProgram()));
  const te_artifact_info &info = *te_artifact_describe(artifact.get());
  EXPECT_STREQ(info.target, "sm_90a");
  EXPECT_STREQ(info.ir, "module {}");
  EXPECT_EQ(info.saved_bytes, 256U);
  EXPECT_EQ(info.workspace_bytes, 1024U);
  EXPECT_STREQ(te_artifact_dimension(artifact.get(), 0)->name, "rows");
  EXPECT_EQ(te_artifact_dimension(artifact.get(), info.num_dimensions), nullptr);

  size_t index = 0;
  check(te_artifact_find_tensor(artifact.get(), "y", &index));
  const te_tensor_info &y = *te_artifact_tensor(artifact.get(), index);
  EXPECT_EQ(y.role, TE_ROLE_OUTPUT);
  EXPECT_EQ(y.type, TE_BF16);
  EXPECT_THAT(std::vector(y.shape, y.shape + y.rank), ElementsAre(8, 16));
  EXPECT_THAT(std::vector(y.dimensions, y.dimensions + y.rank), ElementsAre(0, -1));
  EXPECT_EQ(y.bytes, 256U);

  const te_entry_info &entry = *te_artifact_entry(artifact.get(), 0);
  EXPECT_THAT(std::vector(entry.writes, entry.writes + entry.num_writes), ElementsAre(index));
  EXPECT_EQ(entry.num_commands, 4U);

  const int64_t rows = 3;
  size_t bytes = 0;
  check(te_artifact_tensor_bytes(artifact.get(), index, &rows, 1, &bytes));
  EXPECT_EQ(bytes, 96U);
}

TEST(Artifact, RefusesBadArguments) {
  const ArtifactHandle artifact = openArtifact(serializeArtifact(makeSampleProgram()));
  auto expectRefusal = [](te_status *status, const char *fragment) {
    expectFailure(status, TE_INVALID_ARGUMENT, fragment);
  };
  te_artifact *opened = nullptr;
  te_program *program = nullptr;
  size_t result = 0;
  const int64_t rows = 9;
  expectRefusal(te_artifact_open_file(nullptr, &opened), "path is NULL");
  expectRefusal(te_artifact_open_bytes(nullptr, 8, &opened), "bytes is NULL");
  expectRefusal(te_artifact_open_bytes("", 0, nullptr), "artifact is NULL");
  expectRefusal(te_artifact_find_tensor(artifact.get(), "z", &result),
                "'z'; the artifact has: x, y");
  expectRefusal(te_artifact_find_entry(artifact.get(), "backward", &result), "no entry 'backward'");
  expectRefusal(te_artifact_tensor_bytes(artifact.get(), 2, &rows, 1, &result), "no tensor 2");
  expectRefusal(te_artifact_tensor_bytes(artifact.get(), 0, &rows, 1, &result), "'rows' is 9");
  expectRefusal(te_program_load(artifact.get(), 4, &program), "unknown load flags");
  expectRefusal(te_program_load(nullptr, 0, &program), "artifact is NULL");
  expectRefusal(te_program_prepare(nullptr, &rows, 1), "program is NULL");
  expectRefusal(te_program_run(nullptr, 0, nullptr), "is NULL");
}

TEST(Artifact, OpensAFileAndNamesOneThatItCannot) {
  const std::string path = testing::TempDir() + "sample-" + std::to_string(getpid()) + ".tem";
  const std::vector<uint8_t> bytes = serializeArtifact(makeSampleProgram());
  std::ofstream(path, std::ios::binary) << std::string(bytes.begin(), bytes.end());
  te_artifact *artifact = nullptr;
  check(te_artifact_open_file(path.c_str(), &artifact));
  EXPECT_EQ(te_artifact_describe(artifact)->num_tensors, 2U);
  te_artifact_destroy(artifact);

  std::ofstream(path) << "func.func @forward()";
  expectFailure(te_artifact_open_file(path.c_str(), &artifact), TE_INVALID_ARTIFACT,
                path + ": not a .tem artifact");
  std::filesystem::remove(path);
  expectFailure(te_artifact_open_file(path.c_str(), &artifact), TE_INVALID_ARTIFACT,
                path + ": cannot read the file: No such file");
  expectFailure(te_artifact_open_file(testing::TempDir().c_str(), &artifact), TE_INVALID_ARTIFACT,
                "Is a directory");
}

TEST(Artifact, OpensUnalignedBytes) {
  std::vector<uint8_t> bytes = serializeArtifact(makeSampleProgram());
  bytes.insert(bytes.begin(), 0);
  EXPECT_EQ(Outcome(tryToOpen(std::span(bytes).subspan(1))).message, "");
}

TEST(Artifact, RefusesEveryTruncation) {
  const std::vector<uint8_t> bytes = serializeArtifact(makeSampleProgram());
  for (size_t size = 0; size < bytes.size(); ++size)
    EXPECT_EQ(Outcome(tryToOpen({bytes.data(), size})).code, TE_INVALID_ARTIFACT) << size;
}

TEST(Artifact, NoticesAChangeToAnyByteOfTheProgram) {
  std::vector<uint8_t> bytes = serializeArtifact(makeSampleProgram());
  const auto &program = *GetArtifact(bytes.data())->program();
  for (uint8_t &byte : std::span(bytes).subspan(program.data() - bytes.data(), program.size())) {
    byte ^= 0x10;
    expectFailure(tryToOpen(bytes), TE_INVALID_ARTIFACT, "checksum");
    byte ^= 0x10;
  }
}

TEST(Artifact, RefusesAnotherVersionBeforeReadingItsProgram) {
  flatbuffers::FlatBufferBuilder builder;
  const auto program = builder.CreateVector(std::vector<uint8_t>(16, 0xFF));
  FinishArtifactBuffer(builder, CreateArtifact(builder, kVersion + 1, 0, program));
  expectFailure(tryToOpen({builder.GetBufferPointer(), builder.GetSize()}), TE_INVALID_ARTIFACT,
                "has format version 3, but this runtime reads versions up to 2; use a later");
}

TEST(Artifact, SurvivesDamageUnderAValidChecksum) {
  const std::vector<uint8_t> original = serializeProgram(makeSampleProgram());
  size_t refused = 0;
  for (size_t offset = 0; offset < original.size(); ++offset)
    for (uint8_t value : {0x00, 0x7F, 0xFF}) {
      std::vector<uint8_t> damaged = original;
      damaged[offset] = value;
      const Outcome outcome(tryToOpen(sealArtifact(damaged)));
      EXPECT_THAT(outcome.code, testing::AnyOf(TE_OK, TE_INVALID_ARTIFACT)) << outcome.message;
      refused += outcome.code == TE_OK ? 0 : 1;
    }
  EXPECT_GT(refused, original.size());
}

TEST(Artifact, RefusesAListThatIsNotAligned) {
  std::vector<uint8_t> bytes = serializeProgram(makeSampleProgram());
  auto *program = flatbuffers::GetMutableRoot<flatbuffers::Table>(bytes.data());
  // Four bytes on, the first size's operation becomes the length of the list.
  auto *list = program->GetPointer<uint32_t *>(Program::VT_SIZES);
  list[1] = 1;
  *reinterpret_cast<uint32_t *>(program->GetAddressOf(Program::VT_SIZES)) += sizeof(uint32_t);
  expectFailure(tryToOpen(sealArtifact(bytes)), TE_INVALID_ARTIFACT, "a list is not aligned");
}

/// The sample, with names for its parts.
struct Sample {
  ProgramT program = makeSampleProgram();
  TensorT &x = *program.tensors[0];
  EntryT &entry = *program.entries[0];
  ZeroT &zero = *entry.commands[0]->action.AsZero();
  LaunchT &launch = *entry.commands[1]->action.AsLaunch();
  GemmT &gemm = *entry.commands[2]->action.AsGemm();
  AttentionT &attention = *entry.commands[3]->action.AsAttention();
};

void expectInvalid(const char *fragment, void (*damage)(Sample &)) {
  SCOPED_TRACE(fragment);
  Sample sample;
  damage(sample);
  expectFailure(tryToOpen(serializeArtifact(sample.program)), TE_INVALID_ARTIFACT, fragment);
}

constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();

TEST(Validation, ChecksSizes) {
  expectInvalid("negative bound", [](Sample &s) { s.program.dimensions[0]->bound = -1; });
  expectInvalid("size 4 overflows", [](Sample &s) { s.program.dimensions[0]->bound = kHuge; });
  expectInvalid("size 0 is negative",
                [](Sample &s) { s.program.sizes[0] = Size(SizeOp::Constant, -1, 0); });
  expectInvalid("refers to no dimension",
                [](Sample &s) { s.program.sizes[2] = Size(SizeOp::Dimension, 1, 0); });
  expectInvalid("earlier size", [](Sample &s) { s.program.sizes[3] = Size(SizeOp::Add, 1, 3); });
  expectInvalid("positive constant",
                [](Sample &s) { s.program.sizes[3] = Size(SizeOp::CeilDivide, 1, 2); });
  expectInvalid("size 5 does not exist", [](Sample &s) { s.gemm.m = 5; });
}

TEST(Validation, ChecksTheSignature) {
  expectInvalid("unknown target 'gfx90a'", [](Sample &s) { s.program.target = "gfx90a"; });
  expectInvalid("two tensors are named 'y'", [](Sample &s) { s.x.name = "y"; });
  expectInvalid("tensor 'x': unknown element type", [](Sample &s) { s.x.type = DataType{99}; });
  expectInvalid("needs more bytes", [](Sample &s) { s.x.type = DataType::F32; });
  expectInvalid("rows overlap", [](Sample &s) { s.x.row_pitch = 8; });
  expectInvalid("neither a constant nor a dimension", [](Sample &s) { s.x.shape = {3}; });
  expectInvalid("tensor 2 does not exist", [](Sample &s) { s.entry.reads = {0, 2}; });
}

TEST(Validation, AcceptsPaddedRowsThatSpanSeveralAxes) {
  Sample sample;
  sample.x.type = DataType::F8E4M3;
  sample.x.shape = {2, 2, 0};
  sample.x.row_pitch = 32;
  EXPECT_EQ(Outcome(tryToOpen(serializeArtifact(sample.program))).message, "");
  sample.x.row_pitch = 48;
  expectFailure(tryToOpen(serializeArtifact(sample.program)), TE_INVALID_ARTIFACT, "more bytes");
}

TEST(Validation, ChecksSavedValues) {
  expectInvalid("saved value 1 has an impossible place",
                [](Sample &s) { s.program.saved_values = {{0, 1}, {0, 1}}; });
  expectInvalid("saved value 0 has an impossible place",
                [](Sample &s) { s.program.saved_values = {{16, 1}}; });
  expectInvalid("saved value 0 has an impossible place",
                [](Sample &s) { s.program.saved_values = {{256, 1}}; });
  expectInvalid("none of the saved values",
                [](Sample &s) { s.program.saved_values = {SavedValue(0, 1)}; });
}

TEST(Artifact, PacksSavedValuesForTheLiveSizes) {
  Sample sample;
  auto getSavedBytes = [&](int64_t rows) {
    size_t bytes = 0;
    const ArtifactHandle artifact = openArtifact(serializeArtifact(sample.program));
    EXPECT_EQ(Outcome(te_artifact_saved_bytes(artifact.get(), &rows, 1, &bytes)).message, "");
    return bytes;
  };
  // The size 1 is 16 bytes, and the size 4 is 32 for each row.
  sample.program.saved_bytes = 528;
  EXPECT_EQ(getSavedBytes(0), 528U);
  sample.program.saved_values = {SavedValue(0, 4), SavedValue(256, 4), SavedValue(512, 1)};
  EXPECT_EQ(getSavedBytes(8), 528U);
  EXPECT_EQ(getSavedBytes(0), 16U);
  sample.program.saved_values.pop_back();
  EXPECT_EQ(getSavedBytes(3), 256U + 3 * 32);
}

TEST(Validation, ChecksBuffers) {
  expectInvalid("does not declare", [](Sample &s) { s.entry.writes.clear(); });
  expectInvalid("longer than its tensor",
                [](Sample &s) { s.entry.buffers[kInput] = Buffer(Space::Tensor, 0, 257); });
  expectInvalid("buffer 5: it ends past its arena",
                [](Sample &s) { s.program.workspace_bytes -= 1; });
  expectInvalid("past its arena",
                [](Sample &s) { s.entry.buffers[kCodes] = Buffer(Space::Saved, kHuge, kHuge); });
  expectInvalid("nested too deeply", [](Sample &s) {
    s.program.groups.emplace_back(std::make_unique<GroupT>())->ranks = 1;
    s.program.groups[0]->name = "tp";
    for (int piece = 0; piece < 100; ++piece) {
      s.entry.pieces.emplace_back(s.entry.buffers.size() - 1, 0, 0, 0);
      s.entry.buffers.emplace_back(Space::Piece, piece, 0);
    }
  });
  expectInvalid("do not follow", [](Sample &s) { s.zero.buffers = {kSum, kScale}; });
  expectInvalid("do not follow", [](Sample &s) { s.zero.buffers = {kCodes, kSum}; });
}

TEST(Validation, ChecksLaunches) {
  expectInvalid("entry 'forward': command 'cast': kernel 1 does not exist",
                [](Sample &s) { s.launch.kernel = 1; });
  expectInvalid("thread count", [](Sample &s) { s.program.kernels[0]->threads = 2048; });
  expectInvalid("buffer 6 does not exist", [](Sample &s) {
    s.launch.arguments[0] = Argument(ArgumentKind::Pointer, Address(6, 0));
  });
  expectInvalid("outside its buffer", [](Sample &s) {
    s.launch.arguments[0] = Argument(ArgumentKind::Pointer, Address(kInput, 257));
  });
  expectInvalid("too many blocks", [](Sample &s) {
    s.launch.blocks = s.program.sizes.size();
    s.program.sizes.emplace_back(SizeOp::Constant, int64_t{1} << 31, 0);
  });
}

TensorMapT &addTensorMap(Sample &sample) {
  TensorMapT &map = *sample.launch.tensor_maps.emplace_back(std::make_unique<TensorMapT>());
  map.data = std::make_unique<Address>(kInput, 0);
  map.pitch_bytes = 16;
  map.box_rows = 1;
  return map;
}

TEST(Validation, ChecksTensorMaps) {
  expectInvalid("impossible pitch",
                [](Sample &s) { addTensorMap(s).pitch_bytes = int64_t{1} << 40; });
  expectInvalid("map is too large", [](Sample &s) { addTensorMap(s).layers = 1U << 31; });
}

TEST(Validation, ChecksGemms) {
  expectInvalid("a has an impossible pitch", [](Sample &s) { s.gemm.a->pitch = 8; });
  expectInvalid("not aligned to 16", [](Sample &s) { s.gemm.a->pitch = 17; });
  expectInvalid("the result lies outside", [](Sample &s) { s.gemm.result->pitch = 32; });
  expectInvalid("overflows", [](Sample &s) { s.gemm.b->pitch = int64_t{1} << 56; });
  expectInvalid("an FP8 scale is missing", [](Sample &s) { s.gemm.b->scale_inv.reset(); });
  expectInvalid("an FP8 operand is transposed", [](Sample &s) { s.gemm.a_transposed = true; });
  expectInvalid("sm_80 has no FP8 GEMM", [](Sample &s) { s.program.target = "sm_80"; });
  expectInvalid("only one operand", [](Sample &s) { s.gemm.b->type = DataType::BF16; });
  expectInvalid("the scratch lies outside", [](Sample &s) { s.gemm.scratch_bytes = 257; });
}

/// Gives the sample's GEMM 16 scales of its own for `a`, and 128x128 blocks for `b`.
void useBlockScales(Sample &sample) {
  const auto zero = static_cast<uint32_t>(sample.program.sizes.size());
  sample.program.sizes.emplace_back(SizeOp::Constant, 0, 0);
  for (MatrixT *codes : {sample.gemm.a.get(), sample.gemm.b.get()}) {
    codes->scale_inv = std::make_unique<Address>(kScratch, 0);
    codes->scale_offset = zero;
  }
  sample.gemm.a->scale_mode = ScaleMode::Vector128;
  sample.gemm.a->scale_pitch = sample.gemm.m;
  sample.gemm.b->scale_mode = ScaleMode::Square128;
  sample.gemm.staging = std::make_unique<Address>(sample.entry.buffers.size(), 0);
  sample.entry.buffers.emplace_back(Space::Workspace, 0, 768);
}

TEST(Validation, ChecksBlockScales) {
  Sample sound;
  useBlockScales(sound);
  check(tryToOpen(serializeArtifact(sound.program)));

  auto expectRefusal = [](const char *fragment, void (*damage)(Sample &)) {
    Sample sample;
    useBlockScales(sample);
    damage(sample);
    expectFailure(tryToOpen(serializeArtifact(sample.program)), TE_INVALID_ARTIFACT, fragment);
  };
  expectRefusal("sm_89 has no GEMM for FP8 with", [](Sample &s) { s.program.target = "sm_89"; });
  expectRefusal("on both sides", [](Sample &s) { s.gemm.a->scale_mode = ScaleMode::Square128; });
  expectRefusal("different kinds", [](Sample &s) { s.gemm.b->scale_mode = ScaleMode::Tensor; });
  expectRefusal("FP4 codes", [](Sample &s) { s.gemm.b->scale_mode = ScaleMode::Vector16; });
  expectRefusal("impossible pitch", [](Sample &s) { s.gemm.a->scale_offset = s.gemm.m; });
  expectRefusal("are not aligned", [](Sample &s) { s.gemm.b->scale_offset = 0; });
  expectRefusal("block scales lies outside", [](Sample &s) { s.gemm.a->scale_pitch = 4; });
  expectRefusal("staging memory is missing", [](Sample &s) { s.gemm.staging.reset(); });
  expectRefusal("staging memory lies outside",
                [](Sample &s) { s.entry.buffers.back() = Buffer(Space::Workspace, 0, 767); });
  expectRefusal("alpha lies outside",
                [](Sample &s) { s.gemm.alpha = std::make_unique<Address>(kScale, 4); });
}

TEST(Validation, ChecksAttention) {
  expectInvalid("impossible heads", [](Sample &s) { s.attention.kv_heads = 0; });
  expectInvalid("impossible window", [](Sample &s) { s.attention.window_left = -2; });
  expectInvalid("not FP16 or BF16", [](Sample &s) { s.attention.query->type = DataType::F32; });
  expectInvalid("the key has rows that are not aligned",
                [](Sample &s) { s.attention.key->pitch = 17; });
  expectInvalid("the seed is missing", [](Sample &s) { s.attention.dropout = 0.5F; });
  expectInvalid("the seed is not aligned to 16",
                [](Sample &s) { s.attention.seed = std::make_unique<Address>(kInput, 8); });
  expectInvalid("the value lies outside", [](Sample &s) { s.attention.value->pitch = 32; });
  expectInvalid("key_lengths is missing", [](Sample &s) {
    s.attention.query_lengths = std::make_unique<Address>(kScale, 0);
  });
  expectInvalid("the output gradient is missing",
                [](Sample &s) { s.attention.key_grad = std::move(Sample().attention.key); });
  expectInvalid("no generic kernels", [](Sample &s) { s.attention.generic.clear(); });
  expectInvalid("command 'attend': kernel 7",
                [](Sample &s) { s.attention.generic[0]->kernel = 7; });
}

} // namespace
} // namespace te::test
