// te-faulty-run: te-run on a device that gets one result wrong, to show that --check notices.
// TE_FAULT=NAME=FACTOR chooses the result, and what it is multiplied by.

#include "te/Runner/Backend.h"

#include <cstdlib>

using namespace mlir::te::runner;
using llvm::Error;
using llvm::Expected;
using llvm::StringRef;
using mlir::te::ProgramTensor;

namespace {

class FaultyBackend final : public Backend {
public:
  FaultyBackend(std::unique_ptr<Backend> sound, StringRef name, float factor)
      : sound(std::move(sound)), name(name), factor(factor) {}

  Error write(const ProgramTensor &tensor, const Tensor &value) override {
    return sound->write(tensor, value);
  }

  Expected<Tensor> read(const ProgramTensor &tensor) override {
    Expected<Tensor> value = sound->read(tensor);
    if (!value || tensor.name != name)
      return value;
    std::vector<float> elements = value->toFloats();
    for (float &element : elements)
      element *= factor;
    return Tensor::fromFloats(value->getType(), value->getShape(), elements);
  }

  Error run(StringRef entry, bool record) override { return sound->run(entry, record); }

private:
  std::unique_ptr<Backend> sound;
  StringRef name;
  float factor;
};

Expected<std::unique_ptr<Backend>> openFaulty(const Program &program, const LiveSizes &sizes) {
  auto [name, number] = StringRef(std::getenv("TE_FAULT")).rsplit('=');
  double factor = 1;
  if (number.getAsDouble(factor))
    return llvm::createStringError("TE_FAULT must be NAME=FACTOR");
  Expected<std::unique_ptr<Backend>> sound = getCpuDevice().open(program, sizes);
  if (!sound)
    return sound.takeError();
  return std::make_unique<FaultyBackend>(std::move(*sound), name, float(factor));
}

} // namespace

int main(int argc, char **argv) { return runMain(argc, argv, {Device{"faulty", &openFaulty}}); }
