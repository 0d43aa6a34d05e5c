#include "runtime/core/Artifact.h"
#include "runtime/core/Error.h"

#include <cstdio>
#include <filesystem>

namespace te::runtime {
namespace {

void checkFileSize(uintmax_t size) {
  if (size >= FLATBUFFERS_MAX_BUFFER_SIZE)
    fail(TE_INVALID_ARTIFACT, "not a .tem artifact: it is larger than 2 GiB");
}

std::vector<uint8_t> unsealProgram(const std::vector<uint8_t> &file) {
  constexpr size_t kHeaderBytes = 8;
  if (file.size() < kHeaderBytes || !format::ArtifactBufferHasIdentifier(file.data()))
    fail(TE_INVALID_ARTIFACT, "not a .tem artifact");

  // The program is verified later: one of another version need not fit this schema.
  flatbuffers::Verifier::Options options;
  options.check_nested_flatbuffers = false;
  flatbuffers::Verifier verifier(file.data(), file.size(), options);
  if (!format::VerifyArtifactBuffer(verifier))
    fail(TE_INVALID_ARTIFACT, "the artifact is truncated or damaged");

  const format::Artifact &envelope = *format::GetArtifact(file.data());
  if (envelope.format_version() == 0)
    fail(TE_INVALID_ARTIFACT, "the artifact is damaged: it has no format version");
  if (envelope.format_version() > format::kVersion)
    fail(TE_INVALID_ARTIFACT, "the artifact has format version ", envelope.format_version(),
         ", but this runtime reads versions up to ", format::kVersion,
         "; use a later libte_runtime, or compile it again");
  const std::span program(envelope.program()->data(), envelope.program()->size());
  if (format::computeChecksum(program) != envelope.checksum())
    fail(TE_INVALID_ARTIFACT, "the artifact is damaged: its checksum does not match");
  return {program.begin(), program.end()};
}

std::vector<uint8_t> readFile(const char *path) {
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(path, error);
  if (error)
    fail(TE_INVALID_ARTIFACT, "cannot read the file: ", error.message());
  checkFileSize(size);
  std::vector<uint8_t> bytes(size);
  const std::unique_ptr<std::FILE, int (*)(std::FILE *)> file(std::fopen(path, "rb"), std::fclose);
  if (!file)
    fail(TE_INVALID_ARTIFACT, "cannot read the file: ", std::generic_category().message(errno));
  if (size > 0 && std::fread(bytes.data(), size, 1, file.get()) != 1)
    fail(TE_INVALID_ARTIFACT, "cannot read the file to its end");
  return bytes;
}

} // namespace

std::shared_ptr<const Artifact> Artifact::fromBytes(std::span<const uint8_t> file) {
  checkFileSize(file.size());
  auto artifact = std::make_shared<Artifact>();
  // FlatBuffers reads fields in place, so it gets a copy that is known to be aligned.
  artifact->bytes = unsealProgram({file.begin(), file.end()});
  flatbuffers::Verifier verifier(artifact->bytes.data(), artifact->bytes.size());
  if (!verifier.VerifyBuffer<format::Program>(nullptr))
    fail(TE_INVALID_ARTIFACT, "the artifact's program is malformed");
  withContext([&] { validateProgram(artifact->getProgram()); }, "invalid artifact");
  return artifact;
}

std::shared_ptr<const Artifact> Artifact::fromFile(const char *path) {
  return withContext([&] { return fromBytes(readFile(path)); }, path);
}

} // namespace te::runtime
