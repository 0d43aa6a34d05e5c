#include "te/Runner/Backend.h"

#include <chrono>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using namespace mlir::te::runner;

const ProgramTensor *Program::findTensor(StringRef name) const {
  const auto *found = llvm::find_if(tensors, [&](const auto &each) { return each.name == name; });
  return found == tensors.end() ? nullptr : found;
}

llvm::Expected<double> Backend::measure(function_ref<llvm::Error()> work) {
  auto start = std::chrono::steady_clock::now();
  if (llvm::Error error = work())
    return error;
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

static llvm::Error perform(Backend &backend, const Command &command, std::vector<Tensor> &values) {
  if (const auto *write = std::get_if<WriteCommand>(&command))
    return backend.write(*write->tensor, write->value);
  if (const auto *run = std::get_if<RunCommand>(&command))
    return backend.run(run->entry, run->record);
  llvm::Expected<Tensor> value = backend.read(*std::get<ReadCommand>(command).tensor);
  if (!value)
    return value.takeError();
  values.push_back(*value);
  return llvm::Error::success();
}

llvm::Expected<Submission> Backend::submit(std::vector<Command> commands) {
  Completion done;
  auto performAll = [&]() -> llvm::Error {
    for (const Command &command : commands)
      if (llvm::Error error = perform(*this, command, done.values))
        return error;
    return llvm::Error::success();
  };
  if (llvm::Error error = measure(performAll).moveInto(done.seconds))
    return error;
  return Submission{/*isDone=*/true, [done] { return llvm::Expected<Completion>(done); }};
}

TensorSpec runner::getSpec(const ProgramTensor &tensor, const LiveSizes &sizes) {
  return getPartSpec(tensor.entryValue.type, tensor.part, sizes);
}
