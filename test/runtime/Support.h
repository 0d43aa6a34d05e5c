// What the tests of the C APIs share.

#ifndef TE_TEST_RUNTIME_SUPPORT_H
#define TE_TEST_RUNTIME_SUPPORT_H

#include "runtime/format/Format.h"
#include "te-c/compiler.h"
#include "te/runtime.h"

#include <gmock/gmock.h>

#include <memory>

namespace te::test {

template <auto Destroy>
struct Destroyer {
  void operator()(auto *handle) const { Destroy(handle); }
};
using ArtifactHandle = std::unique_ptr<te_artifact, Destroyer<te_artifact_destroy>>;
using ProgramHandle = std::unique_ptr<te_program, Destroyer<te_program_destroy>>;
using CompilationHandle = std::unique_ptr<te_compilation, Destroyer<te_compilation_destroy>>;

/// Takes a status over.
struct Outcome {
  explicit Outcome(te_status *status)
      : code(te_status_code(status)), message(te_status_message(status)) {
    te_status_destroy(status);
  }

  te_code code;
  std::string message;
};

/// Throws, which fails the test, unless `status` is a success.
void check(te_status *status);

void expectFailure(te_status *status, te_code code, const std::string &fragment);

/// A valid program with one command of each kind, in the order zero, launch, GEMM, attention. Its
/// dimension `rows` goes up to 8, and its cubin is not real.
format::ProgramT makeSampleProgram();

/// The indices of the sample's buffers.
enum SampleBuffer : uint32_t { kInput, kOutput, kCodes, kScale, kSum, kScratch };

std::vector<uint8_t> serializeProgram(const format::ProgramT &program);
std::vector<uint8_t> serializeArtifact(const format::ProgramT &program);
ArtifactHandle openArtifact(std::span<const uint8_t> bytes);

/// 64 to 32 features on up to 128 `tokens`: x, weight -> y.
extern const char *const kLinear;
/// A Llama config.json of width 128.
extern const char *const kLlama;

CompilationHandle compile(const char *source, const std::vector<const char *> &options);
/// Throws if the compiler fails.
ArtifactHandle compileAndOpen(const char *source, const std::vector<const char *> &options);

} // namespace te::test

#endif // TE_TEST_RUNTIME_SUPPORT_H
