#include "Errors.h"
#include "te/Runner/Backend.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using namespace mlir::te::runner;

namespace {

class CpuBackend : public Backend {
public:
  CpuBackend(const Program &program, LiveSizes sizes)
      : module(program.module), shards(program.shards), sizes(std::move(sizes)),
        memories(shards.getRanks()) {}

  llvm::Error write(const ProgramTensor &tensor, const Tensor &value) override {
    for (auto [rank, memory] : llvm::enumerate(memories))
      memory.tensors.insert_or_assign(tensor.name, shards.take(tensor, value, int64_t(rank)));
    return llvm::Error::success();
  }

  llvm::Expected<Tensor> read(const ProgramTensor &tensor) override {
    std::vector<Tensor> values;
    for (const Memory &memory : memories) {
      auto found = memory.tensors.find(tensor.name);
      if (found == memory.tensors.end())
        return fail("nothing has written '{0}'", tensor.name);
      values.push_back(found->second);
    }
    return shards.join(tensor, values);
  }

  llvm::Error run(StringRef entry, bool record) override {
    return interpretRanks(module.lookupSymbol<func::FuncOp>(entry), sizes, record, memories);
  }

private:
  ModuleOp module;
  const Shards &shards;
  LiveSizes sizes;
  std::vector<Memory> memories;
};

} // namespace

Device runner::getCpuDevice() {
  return {"cpu",
          [](const Program &program,
             const LiveSizes &sizes) -> llvm::Expected<std::unique_ptr<Backend>> {
            return std::make_unique<CpuBackend>(program, sizes);
          }};
}
