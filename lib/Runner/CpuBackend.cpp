#include "Errors.h"
#include "te/Runner/Backend.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using namespace mlir::te::runner;

namespace {

class CpuBackend : public Backend {
public:
  CpuBackend(ModuleOp module, LiveSizes sizes) : module(module), sizes(std::move(sizes)) {}

  llvm::Error write(const ProgramTensor &tensor, const Tensor &value) override {
    memory.tensors.insert_or_assign(tensor.name, value);
    return llvm::Error::success();
  }

  llvm::Expected<Tensor> read(const ProgramTensor &tensor) override {
    auto found = memory.tensors.find(tensor.name);
    if (found == memory.tensors.end())
      return fail("nothing has written '{0}'", tensor.name);
    return found->second;
  }

  llvm::Error run(StringRef entry, bool record) override {
    return interpret(module.lookupSymbol<func::FuncOp>(entry), sizes, record, memory);
  }

private:
  ModuleOp module;
  LiveSizes sizes;
  Memory memory;
};

} // namespace

Device runner::getCpuDevice() {
  return {"cpu",
          [](const Program &program,
             const LiveSizes &sizes) -> llvm::Expected<std::unique_ptr<Backend>> {
            return std::make_unique<CpuBackend>(program.module, sizes);
          }};
}
