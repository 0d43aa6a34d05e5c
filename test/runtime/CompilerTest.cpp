// The compiler's C API.

#include "test/runtime/Support.h"

#include <future>

namespace te::test {
namespace {

using testing::HasSubstr;

std::string getArtifact(const CompilationHandle &compilation) {
  if (const char *error = te_compilation_error(compilation.get()))
    throw std::runtime_error(error);
  return {static_cast<const char *>(te_compilation_artifact(compilation.get())),
          te_compilation_artifact_size(compilation.get())};
}

std::string getError(const char *source, const std::vector<const char *> &options) {
  const CompilationHandle compilation = compile(source, options);
  EXPECT_EQ(te_compilation_artifact(compilation.get()), nullptr);
  EXPECT_EQ(te_compilation_artifact_size(compilation.get()), 0U);
  EXPECT_EQ(te_compilation_report(compilation.get()), nullptr);
  const char *error = te_compilation_error(compilation.get());
  return error ? error : "";
}

TEST(Compiler, CompilesAConfigForTheRuntime) {
  const ArtifactHandle artifact =
      compileAndOpen(kLlama, {"--batch", "2", "--seq=48", "--recipe", "delayed"});
  size_t index = 0;
  check(te_artifact_find_tensor(artifact.get(), "grad.x", &index));
  const te_tensor_info &gradient = *te_artifact_tensor(artifact.get(), index);
  EXPECT_THAT(std::vector(gradient.shape, gradient.shape + gradient.rank),
              testing::ElementsAre(2, 48, 128));
  check(te_artifact_find_tensor(artifact.get(), "scale", &index));
  EXPECT_EQ(te_artifact_tensor(artifact.get(), index)->initial_value, 1);
}

TEST(Compiler, Reports) {
  const CompilationHandle compilation = compile(kLinear, {});
  ASSERT_STREQ(te_compilation_error(compilation.get()), nullptr);
  EXPECT_THAT(te_compilation_report(compilation.get()), HasSubstr("\"workspace_bytes\""));
}

TEST(Compiler, GivesThreadsTheSameArtifact) {
  auto work = [] { return getArtifact(compile(kLinear, {"--recipe", "current"})); };
  std::future<std::string> other = std::async(std::launch::async, work);
  EXPECT_TRUE(work() == other.get());
}

TEST(Compiler, ExplainsBadInput) {
  EXPECT_THAT(getError("\nfunc.func @forward(", {}), HasSubstr("source:2:"));
  EXPECT_THAT(getError(R"({"model_type": "bert"})", {"--batch=1", "--seq=1"}), HasSubstr("bert"));
  EXPECT_THAT(getError(kLinear, {"--recipe", "fp3"}), HasSubstr("fp3"));
  EXPECT_THAT(getError(kLinear, {"--fast"}), HasSubstr("fast"));
  EXPECT_THAT(getError(kLinear, {"--recipe", nullptr}), HasSubstr("option 1 is NULL"));
  EXPECT_THAT(getError(nullptr, {}), HasSubstr("source is NULL"));
}

} // namespace
} // namespace te::test
