// How a GEMM under FP32 block scales is fitted to cuBLASLt's sizes and layouts.

#include "runtime/core/GemmSteps.h"
#include "runtime/core/Error.h"
#include "test/runtime/Support.h"

namespace te::test {
namespace {

using namespace format;
using runtime::join;
using testing::ElementsAre;

std::string describe(const Address &address) {
  constexpr const char *kNames[] = {"a", "aScales", "b", "bScales", "result", "staging"};
  return join(kNames[address.buffer()], "+", address.offset());
}

std::unique_ptr<MatrixT> makeMatrix(uint32_t buffer, DataType type, int64_t pitch) {
  auto matrix = std::make_unique<MatrixT>();
  matrix->data = std::make_unique<Address>(buffer, 0);
  matrix->type = type;
  matrix->pitch = pitch;
  return matrix;
}

struct Scales {
  ScaleMode mode;
  int64_t pitch = 0;
  int64_t offset = 0;
};

/// The steps of a product with n = 16 and k = 250, so two blocks to a row.
std::vector<std::string> listSteps(int64_t m, Scales a, Scales b) {
  ProgramT program = makeSampleProgram();
  auto addSize = [&](int64_t value) {
    program.sizes.emplace_back(SizeOp::Constant, value, 0);
    return static_cast<uint32_t>(program.sizes.size() - 1);
  };
  auto makeCodes = [&](uint32_t buffer, Scales scales) {
    std::unique_ptr<MatrixT> codes = makeMatrix(buffer, DataType::F8E4M3, 256);
    codes->scale_inv = std::make_unique<Address>(buffer + 1, 0);
    codes->scale_mode = scales.mode;
    codes->scale_pitch = addSize(scales.pitch);
    codes->scale_offset = addSize(scales.offset);
    return codes;
  };
  GemmT &gemm = *program.entries[0]->commands[2]->action.AsGemm();
  gemm.m = addSize(m);
  gemm.k = addSize(250);
  gemm.a = makeCodes(0, a);
  gemm.b = makeCodes(2, b);
  gemm.result = makeMatrix(4, DataType::BF16, 16);
  gemm.staging = std::make_unique<Address>(5, 0);

  const std::vector<uint8_t> bytes = serializeProgram(program);
  const Program &root = *flatbuffers::GetRoot<Program>(bytes.data());
  const Gemm &command = *root.entries()->Get(0)->commands()->Get(2)->action_as_Gemm();
  const runtime::Sizes sizes(root);
  std::vector<std::string> lines;
  for (const runtime::GemmSteps::Step &step : runtime::GemmSteps(command, sizes)) {
    if (const auto *call = std::get_if<runtime::GemmCall>(&step)) {
      lines.push_back(join(call->m, " rows of ", describe(call->a), " by ",
                           describe(call->aScale.value_or(Address())), " and ",
                           describe(call->bScale.value_or(Address())), " into ",
                           describe(call->result)));
      continue;
    }
    const auto &copy = std::get<runtime::RowCopy>(step);
    lines.push_back(join(copy.rows, "x", copy.rowBytes, " from ", describe(copy.from), "/",
                         copy.fromPitch, " to ", describe(copy.to), "/", copy.toPitch));
  }
  return lines;
}

constexpr Scales kSquares{ScaleMode::Square128};

TEST(GemmSteps, RoundSizesAreOneCall) {
  EXPECT_THAT(listSteps(24, {ScaleMode::Vector128, 24}, {ScaleMode::Vector128, 16}),
              ElementsAre("24 rows of a+0 by aScales+0 and bScales+0 into result+0"));
  EXPECT_THAT(listSteps(21, {ScaleMode::Vector32, 0, 1024}, {ScaleMode::Vector32}),
              ElementsAre("21 rows of a+0 by aScales+1024 and bScales+0 into result+0"));
}

TEST(GemmSteps, TheLastRowsGoThroughStaging) {
  EXPECT_THAT(listSteps(19, {ScaleMode::Vector128, 20}, kSquares),
              ElementsAre("2x64 from aScales+0/80 to staging+0/64",
                          "16 rows of a+0 by staging+0 and bScales+0 into result+0",
                          "2x16 from aScales+64/80 to staging+0/32",
                          "8 rows of a+4096 by staging+0 and bScales+0 into staging+512",
                          "3x32 from staging+512/32 to result+512/32"));
}

TEST(GemmSteps, TheLastRowsFindTheirSquareBlock) {
  EXPECT_THAT(listSteps(137, kSquares, {ScaleMode::Vector128, 16}),
              ElementsAre("136 rows of a+0 by aScales+0 and bScales+0 into result+0",
                          "8 rows of a+34816 by aScales+16 and bScales+0 into staging+1536",
                          "1x32 from staging+1536/32 to result+4352/32"));
}

TEST(GemmSteps, TheScalesOfASliceGetItsPitch) {
  EXPECT_THAT(listSteps(8, kSquares, {ScaleMode::Vector128, 44, 33}),
              ElementsAre("2x44 from bScales+132/176 to staging+256/64",
                          "8 rows of a+0 by aScales+0 and staging+256 into result+0"));
}

} // namespace
} // namespace te::test
