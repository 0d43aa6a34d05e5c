// A program on the GPU with memory for all its tensors.

#ifndef TE_TEST_RUNTIME_LOADEDPROGRAM_H
#define TE_TEST_RUNTIME_LOADEDPROGRAM_H

#include "runtime/cuda/Driver.h"
#include "test/runtime/Support.h"

#include <map>

namespace te::test {

class LoadedProgram {
public:
  /// Compiles for the GPU at hand. What the program reads is filled as by `randomize`, integers
  /// with zeros, and what it writes with NaNs. Sizes start at the bounds.
  LoadedProgram(const runtime::Driver &driver, const char *source,
                std::vector<const char *> options);

  /// Fills a BF16 tensor with -1/4, 0 and 1/4, whose short sums of products are exact.
  void randomize(const std::string &name, uint32_t seed);
  template <typename Element>
  void write(const std::string &name, const std::vector<Element> &values) {
    writeBytes(findTensor(name), std::as_bytes(std::span(values)));
  }
  /// A BF16 tensor at the live sizes.
  std::vector<float> read(const std::string &name);
  /// The live bytes of every tensor.
  std::map<std::string, std::vector<uint8_t>> readAll();

  void run(const char *entry);
  /// Every entry in turn.
  void step();

  const runtime::Driver &driver;
  runtime::Owned<CUstream> stream;
  ArtifactHandle artifact;
  ProgramHandle program;
  std::vector<int64_t> sizes;
  te_run_args args{};

private:
  size_t findTensor(const std::string &name) const;
  void writeBytes(size_t tensor, std::span<const std::byte> bytes);
  std::vector<uint8_t> readBytes(size_t tensor);
  void *allocateNans(size_t bytes);

  std::vector<runtime::Owned<void *>> memory;
  std::vector<void *> tensors;
};

} // namespace te::test

#endif // TE_TEST_RUNTIME_LOADEDPROGRAM_H
