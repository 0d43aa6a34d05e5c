// Whatever the reader accepts can be written, and is read back the same.

#include "te/Runner/Safetensors.h"
#include "test/fuzz/Require.h"

using namespace mlir::te::interpreter;
using namespace mlir::te::runner;
using te::test::require;

/// The tensors that can be read.
static TensorMap readAll(llvm::StringRef bytes) {
  TensorMap tensors;
  auto file = llvm::expectedToOptional(SafetensorsFile::parse(
      llvm::MemoryBuffer::getMemBuffer(bytes, "file", /*RequiresNullTerminator=*/false)));
  if (!file)
    return tensors;
  for (const std::string &name : file->getNames())
    if (std::optional<Tensor> tensor = llvm::expectedToOptional(file->read(name)))
      tensors.emplace(name, *tensor);
  return tensors;
}

static void checkRoundTrip(llvm::StringRef bytes) {
  TensorMap tensors = readAll(bytes);
  TensorMap again = readAll(serializeSafetensors(tensors));
  require(again.size() == tensors.size(), "every tensor is read back");
  for (const auto &[name, tensor] : tensors) {
    const Tensor &copy = again.at(name);
    require(copy.getType() == tensor.getType() && copy.getShape() == tensor.getShape() &&
                copy.getBytes() == tensor.getBytes(),
            "a tensor is read back the same");
  }
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  std::string bytes(data, data + size);
  checkRoundTrip(bytes);
  // Few mutations keep the header's length right, so it is also taken to end at the last brace.
  uint64_t length = 0;
  if (size_t last = bytes.rfind('}'); last != std::string::npos && last >= sizeof(length)) {
    length = last + 1 - sizeof(length);
    std::memcpy(bytes.data(), &length, sizeof(length));
    checkRoundTrip(bytes);
  }
  return 0;
}
