// What te-run needs of a device, and its main function.

#ifndef TE_RUNNER_BACKEND_H
#define TE_RUNNER_BACKEND_H

#include "te/Runner/Shards.h"
#include "llvm/ADT/FunctionExtras.h"

#include <variant>

namespace mlir::te {
struct CompileOptions;
} // namespace mlir::te

namespace mlir::te::runner {

using interpreter::LiveSizes;
using interpreter::Tensor;

/// How the processes of a sharded program find each other on GPUs.
struct PeerOptions {
  /// A folder for their messages, or empty for one of this machine.
  std::string rendezvous;
  /// In seconds.
  double timeout = 300;
  /// See TE_LOAD_ALONE.
  bool alone = false;
};

/// A program that is ready for the interpreter. It outlives the back ends that are made for it.
struct Program {
  /// In the te dialect, with its recipe applied. A back end that lowers it does so on a clone.
  ModuleOp module;
  /// As wholes, if it is sharded.
  SmallVector<ProgramTensor> tensors;
  /// The bytes of the .tem file that it came from, if any.
  StringRef artifact;
  /// The text of the config.json that it came from, if any.
  StringRef config;
  const CompileOptions *options;
  Shards shards;
  PeerOptions peers;

  /// Null if no tensor has this name.
  const ProgramTensor *findTensor(StringRef name) const;
};

/// The calls of a Backend, as data.
struct WriteCommand {
  const ProgramTensor *tensor;
  Tensor value;
};
struct RunCommand {
  StringRef entry;
  bool record;
};
struct ReadCommand {
  const ProgramTensor *tensor;
};
using Command = std::variant<WriteCommand, RunCommand, ReadCommand>;

struct Completion {
  /// What each ReadCommand found, at its place among the commands.
  std::vector<Tensor> values;
  /// What the device took for all the commands.
  double seconds = 0;
};

struct Submission {
  /// Whether the commands have run already, so that nothing is gained by putting off `wait`.
  bool isDone;
  /// Waits for these commands and for no later ones. Call it once, while the back end lives.
  llvm::unique_function<llvm::Expected<Completion>()> wait;
};

/// One program at fixed live sizes. It owns the memory of every tensor. The ranks of a sharded one
/// are all in it, or each in a process that makes the same calls.
class Backend {
public:
  virtual ~Backend() = default;

  /// `value` is as getSpec describes.
  virtual llvm::Error write(const ProgramTensor &tensor, const Tensor &value) = 0;
  virtual llvm::Expected<Tensor> read(const ProgramTensor &tensor) = 0;

  /// Runs an entry point whose arguments have all been written or computed.
  virtual llvm::Error run(StringRef entry, bool record) = 0;

  /// Queues `commands` behind all earlier calls. The default runs them at once.
  virtual llvm::Expected<Submission> submit(std::vector<Command> commands);

  /// The seconds that the device takes for all that `work` gives it. The default is wall time.
  virtual llvm::Expected<double> measure(function_ref<llvm::Error()> work);

  /// Whether this is the one process that prints and writes results.
  virtual bool reports() const { return true; }
};

/// A value of --device.
struct Device {
  StringRef name;
  llvm::Expected<std::unique_ptr<Backend>> (*open)(const Program &, const LiveSizes &);
  /// If set, it fails unless the device has room for so many bytes of tensors.
  llvm::Error (*checkRoom)(int64_t bytes) = nullptr;
};

Device getCpuDevice();
Device getCudaDevice();

/// The whole of te-run. The first device is the default.
int runMain(int argc, char **argv, ArrayRef<Device> devices);

/// The type and live shape that a tensor has in files and in the interpreter.
interpreter::TensorSpec getSpec(const ProgramTensor &tensor, const LiveSizes &sizes);

} // namespace mlir::te::runner

#endif // TE_RUNNER_BACKEND_H
