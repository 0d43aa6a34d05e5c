// What te-run needs of a device, and its main function.

#ifndef TE_RUNNER_BACKEND_H
#define TE_RUNNER_BACKEND_H

#include "te/Interpreter/Interpreter.h"

namespace mlir::te {
struct CompileOptions;
} // namespace mlir::te

namespace mlir::te::runner {

using interpreter::LiveSizes;
using interpreter::Tensor;

/// A program that is ready for the interpreter. It outlives the back ends that are made for it.
struct Program {
  /// In the te dialect, with its recipe applied. A back end that lowers it does so on a clone.
  ModuleOp module;
  SmallVector<ProgramTensor> tensors;
  /// The bytes of the .tem file that it came from, if any.
  StringRef artifact;
  const CompileOptions *options;
};

/// One program on one device, at fixed live sizes. It owns the memory of every tensor.
class Backend {
public:
  virtual ~Backend() = default;

  /// `value` is as getSpec describes.
  virtual llvm::Error write(const ProgramTensor &tensor, const Tensor &value) = 0;
  virtual llvm::Expected<Tensor> read(const ProgramTensor &tensor) = 0;

  /// Runs an entry point whose arguments have all been written or computed.
  virtual llvm::Error run(StringRef entry, bool record) = 0;

  /// The seconds that the device takes for all that `work` gives it. The default is wall time.
  virtual llvm::Expected<double> measure(function_ref<llvm::Error()> work);
};

/// A value of --device.
struct Device {
  StringRef name;
  llvm::Expected<std::unique_ptr<Backend>> (*open)(const Program &, const LiveSizes &);
};

Device getCpuDevice();
Device getCudaDevice();

/// The whole of te-run. The first device is the default.
int runMain(int argc, char **argv, ArrayRef<Device> devices);

/// A NaN in every floating-point format. Memory that nothing has written yet is filled with it.
constexpr std::byte kPoison{0xFF};

/// The type and live shape that a tensor has in files and in the interpreter.
interpreter::TensorSpec getSpec(const ProgramTensor &tensor, const LiveSizes &sizes);

/// The bytes of a tensor that a program may touch at these sizes, padding included.
int64_t getStoredBytes(const ProgramTensor &tensor, const LiveSizes &sizes);

/// From a tensor to its getStoredBytes bytes, laid out as getStorage describes, and back.
interpreter::Bytes store(const ProgramTensor &tensor, const LiveSizes &sizes, const Tensor &value);
Tensor load(const ProgramTensor &tensor, const LiveSizes &sizes, ArrayRef<std::byte> stored);

} // namespace mlir::te::runner

#endif // TE_RUNNER_BACKEND_H
