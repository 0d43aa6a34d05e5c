#include "te/Runner/Safetensors.h"

#include <gmock/gmock.h>

using namespace mlir;
using namespace mlir::te::interpreter;
using namespace mlir::te::runner;
using testing::HasSubstr;

namespace {

llvm::Expected<Tensor> readFrom(StringRef bytes, StringRef name = "x") {
  auto file = SafetensorsFile::parse(llvm::MemoryBuffer::getMemBufferCopy(bytes, "file"));
  if (!file)
    return file.takeError();
  return file->read(name);
}

std::string getError(StringRef bytes) { return llvm::toString(readFrom(bytes).takeError()); }

/// A file with this header and eight bytes of data.
std::string withHeader(const std::string &header) {
  uint64_t length = header.size();
  return std::string(reinterpret_cast<const char *>(&length), 8) + header + std::string(8, '\0');
}

std::string withEntry(const std::string &type, const std::string &shape, const std::string &range) {
  return withHeader(R"({"x":{"dtype":")" + type + R"(","shape":)" + shape + R"(,"data_offsets":)" +
                    range + "}}");
}

const TensorMap &getSamples() {
  static const TensorMap samples = {
      {"codes", Tensor::fromFloats(DataType::F8E5M2, {3}, {1, 2, 3})},
      {"empty", Tensor::fromFloats(DataType::BF16, {0, 4}, {})},
      {"quoted \"[name", Tensor::fromIntegers(DataType::I64, {2}, {-1, int64_t(1) << 40})},
      {"x", Tensor::fromFloats(DataType::F32, {}, {0.5F})}};
  return samples;
}

TEST(Safetensors, ReadsWhatItWrote) {
  std::string bytes = serializeSafetensors(getSamples());
  for (const auto &[name, expected] : getSamples()) {
    Tensor actual = llvm::cantFail(readFrom(bytes, name));
    EXPECT_EQ(describe(actual.getType(), actual.getShape()),
              describe(expected.getType(), expected.getShape()));
    EXPECT_TRUE(actual.getBytes() == expected.getBytes()) << name;
  }
}

TEST(Safetensors, RefusesEveryTruncation) {
  std::string bytes = serializeSafetensors(getSamples());
  for (size_t length = 0; length < bytes.size(); ++length)
    EXPECT_THAT(getError(bytes.substr(0, length)), HasSubstr("not a valid safetensors")) << length;
}

TEST(Safetensors, RefusesBadHeaders) {
  EXPECT_THAT(getError(withHeader("{")), HasSubstr("not JSON"));
  EXPECT_THAT(getError(withHeader("[]")), HasSubstr("not a JSON object"));
  EXPECT_THAT(getError(withHeader(std::string(1000000, '['))), HasSubstr("nested too deeply"));
  EXPECT_THAT(getError(withHeader(R"({"x":3})")), HasSubstr("'x' lacks"));
  EXPECT_THAT(getError(withHeader("{}")), HasSubstr("no tensor 'x'"));
}

TEST(Safetensors, RefusesBadEntries) {
  EXPECT_EQ(getError(withEntry("F32", "[2]", "[0,8]")), "");
  EXPECT_THAT(getError(withEntry("F32", "[-2]", "[0,8]")), HasSubstr("lacks a proper"));
  EXPECT_THAT(getError(withEntry("F32", "[4294967296,4294967296]", "[0,0]")),
              HasSubstr("lacks a proper"));
  EXPECT_THAT(getError(withEntry("F32", "[2]", "[0]")), HasSubstr("lacks a proper"));
  EXPECT_THAT(getError(withEntry("F32", "[2]", "[4,12]")), HasSubstr("outside the file"));
  EXPECT_THAT(getError(withEntry("F32", "[2]", "[8,0]")), HasSubstr("outside the file"));
  EXPECT_THAT(getError(withEntry("F32", "[3]", "[0,8]")),
              HasSubstr("8 bytes, but f32[3] takes 12"));
  EXPECT_THAT(getError(withEntry("F64", "[1]", "[0,8]")), HasSubstr("has the type F64"));
}

TEST(Safetensors, PassesOverMetadataAndUnreadTypes) {
  EXPECT_EQ(getError(withHeader(R"({"__metadata__":{"format":"pt"},
                                    "mask":{"dtype":"BOOL","shape":[4],"data_offsets":[4,8]},
                                    "x":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}})")),
            "");
}

} // namespace
