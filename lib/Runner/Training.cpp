#include "Training.h"

#include "Defaults.h"
#include "Errors.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using namespace mlir::te::runner;

namespace {

/// An output with its target, or a parameter with its FP32 master copy.
struct Variable {
  const ProgramTensor *tensor;
  const ProgramTensor *gradient;
  Floats values;
};

class Trainer {
public:
  Trainer(const Program &program, const Inputs &inputs, uint64_t seed, Backend &backend)
      : sizes(inputs.sizes), backend(backend) {
    for (const ProgramTensor &tensor : program.tensors) {
      const ProgramTensor *gradient = program.findTensor("grad." + tensor.name);
      if (!gradient)
        continue;
      int64_t count = getElementCount(getLiveShape(tensor.storage.shape, sizes));
      if (tensor.entryValue.role == Role::Output)
        outputs.push_back({&tensor, gradient, drawNormal("target." + tensor.name, seed, count)});
      else if (auto given = inputs.tensors.find(tensor.name);
               tensor.entryValue.role == Role::Parameter && given != inputs.tensors.end())
        parameters.push_back({&tensor, gradient, given->second.toFloats()});
    }
  }

  bool hasParameters() const { return !parameters.empty(); }

  /// Returns the loss of the last forward pass, and writes its gradient.
  llvm::Expected<double> differentiateLoss() {
    double loss = 0;
    for (const Variable &output : outputs) {
      llvm::Expected<Tensor> value = backend.read(*output.tensor);
      if (!value)
        return value.takeError();
      Floats gradient = value->toFloats();
      auto count = float(gradient.size());
      for (auto [element, target] : llvm::zip_equal(gradient, output.values)) {
        float residual = element - target;
        loss += double(residual) * residual / count;
        element = 2 * residual / count;
      }
      if (llvm::Error error = backend.write(*output.gradient, round(*output.gradient, gradient)))
        return error;
    }
    return loss;
  }

  llvm::Error descend(float rate) {
    for (Variable &parameter : parameters) {
      llvm::Expected<Tensor> gradient = backend.read(*parameter.gradient);
      if (!gradient)
        return gradient.takeError();
      for (auto [value, slope] : llvm::zip_equal(parameter.values, gradient->toFloats()))
        value -= rate * slope;
      if (llvm::Error error =
              backend.write(*parameter.tensor, round(*parameter.tensor, parameter.values)))
        return error;
    }
    return llvm::Error::success();
  }

  TensorMap getParameters() const {
    TensorMap values;
    for (const Variable &parameter : parameters)
      values.emplace(parameter.tensor->name, round(*parameter.tensor, parameter.values));
    return values;
  }

private:
  Tensor round(const ProgramTensor &tensor, ArrayRef<float> values) const {
    return Tensor::fromFloats(getDataType(tensor.storage.elementType),
                              getLiveShape(tensor.storage.shape, sizes), values);
  }

  const LiveSizes &sizes;
  Backend &backend;
  std::vector<Variable> outputs;
  std::vector<Variable> parameters;
};

} // namespace

llvm::Expected<TensorMap> runner::train(const Program &program, const Schedule &schedule,
                                        const Inputs &inputs, const RunOptions &options,
                                        Backend &backend) {
  if (SetVector<StringAttr> updated = schedule.getUpdatedParameters(); !updated.empty())
    return fail("--learning-rate cannot train '{0}', which the program updates itself; leave out "
                "the flag, or that entry point with --entries",
                updated.front().getValue());
  Trainer trainer(program, inputs, options.seed, backend);
  if (!schedule.calls(kForwardEntry) || !schedule.calls(kBackwardEntry) || !trainer.hasParameters())
    return fail("--learning-rate needs a program that computes the gradient of a parameter");
  ArrayRef<func::FuncOp> entries = schedule.step;
  for (int64_t step = 1; step <= options.steps; ++step) {
    if (llvm::Error error = advanceSeeds(inputs, step - 1, backend))
      return error;
    if (llvm::Error error = runEntries(backend, entries.front(), options.record))
      return error;
    llvm::Expected<double> loss = trainer.differentiateLoss();
    if (!loss)
      return loss.takeError();
    if (!std::isfinite(*loss))
      return fail("the loss of step {0} is not finite; try a lower --learning-rate", step);
    if (backend.reports())
      llvm::outs() << llvm::formatv("step {0}: loss {1:f4}\n", step, *loss);
    llvm::outs().flush();
    if (llvm::Error error = runEntries(backend, entries.drop_front(), options.record))
      return error;
    if (llvm::Error error = trainer.descend(options.learningRate.value_or(0)))
      return error;
  }
  return trainer.getParameters();
}
