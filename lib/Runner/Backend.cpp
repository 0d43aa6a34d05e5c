#include "te/Runner/Backend.h"

#include <chrono>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using namespace mlir::te::runner;

llvm::Expected<double> Backend::measure(function_ref<llvm::Error()> work) {
  auto start = std::chrono::steady_clock::now();
  if (llvm::Error error = work())
    return error;
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

TensorSpec runner::getSpec(const ProgramTensor &tensor, const LiveSizes &sizes) {
  return getPartSpec(tensor.entryValue.type, tensor.part, sizes);
}
