#include "python/native/XlaPrograms.h"

#include "lib/CAPI/Interpreter.h"
#include "runtime/core/Error.h"

#include <cfenv>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>

using namespace te::python;
using te::runtime::throwIfFailed;

namespace {

/// How long a collective waits for its peers: as long as XLA's own do, if they have a limit.
double getTimeoutSeconds() {
  constexpr std::string_view kFlag = "--xla_gpu_nccl_termination_timeout_seconds=";
  constexpr double kDefault = 600;
  const char *variable = std::getenv("XLA_FLAGS");
  const std::string flags = variable ? variable : "";
  const size_t place = flags.rfind(kFlag);
  const double given =
      place == std::string::npos ? 0 : std::strtod(&flags[place + kFlag.size()], nullptr);
  return given > 0 ? given : kDefault;
}

template <class Handle>
using Owned = std::unique_ptr<Handle, void (*)(Handle *)>;

void requireDevice(const XlaDevice &device, bool wantsGpu) {
  if (device.isGpu == wantsGpu)
    return;
  throw std::runtime_error(
      std::string("this layer was traced for ") +
      (wantsGpu ? "a GPU, but runs on the CPU" : "the CPU, but runs on a GPU") +
      "; trace it under jax.default_device or jax.set_mesh");
}

/// XLA's threads flush subnormal numbers to zero, which would change casts and scales.
class DefaultFloatEnvironment {
public:
  DefaultFloatEnvironment() {
    std::fegetenv(&outer);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&outer); }

private:
  std::fenv_t outer;
};

class InterpretedProgram : public XlaProgram {
public:
  explicit InterpretedProgram(const std::string &ir)
      : interpreter(te_interpreter_open(ir.c_str(), "<plan>", nullptr, 0, /*as_is=*/true),
                    te_interpreter_destroy) {
    if (const char *error = te_interpreter_error(interpreter.get()))
      throw std::runtime_error(error);
  }

  void load(const XlaDevice &device) override { requireDevice(device, /*wantsGpu=*/false); }

  void run(const XlaDevice &device, size_t entry, const te_run_args &args) override {
    load(device);
    const std::scoped_lock lock(mutex);
    const DefaultFloatEnvironment environment;
    if (!te_interpreter_run(interpreter.get(), entry, &args))
      throw std::runtime_error(te_interpreter_error(interpreter.get()));
  }

private:
  std::mutex mutex;
  Owned<te_interpreter> interpreter;
};

class CompiledProgram : public XlaProgram {
public:
  explicit CompiledProgram(std::string_view bytes) {
    te_artifact *opened = nullptr;
    throwIfFailed(te_artifact_open_bytes(bytes.data(), bytes.size(), &opened));
    artifact.reset(opened);
  }

  void load(const XlaDevice &device) override {
    const std::shared_ptr<Instance> instance = getInstance(device);
    const std::scoped_lock lock(instance->mutex);
    load(*instance, device);
  }

  void run(const XlaDevice &device, size_t entry, const te_run_args &args) override {
    const std::shared_ptr<Instance> instance = getInstance(device);
    const std::scoped_lock lock(instance->mutex);
    load(*instance, device);
    throwIfFailed(te_program_run(instance->program.get(), entry, &args));
  }

  void disconnect() override {
    const std::scoped_lock lock(mutex);
    std::erase_if(instances, [](const auto &each) { return each.first.communicator != nullptr; });
  }

private:
  /// Each has its own lock, because the devices of one process wait for each other in NCCL.
  struct Instance {
    std::mutex mutex;
    Owned<te_program> program{nullptr, te_program_destroy};
  };

  std::shared_ptr<Instance> getInstance(const XlaDevice &device) {
    requireDevice(device, /*wantsGpu=*/true);
    const std::scoped_lock lock(mutex);
    std::shared_ptr<Instance> &instance = instances[device];
    if (!instance)
      instance = std::make_shared<Instance>();
    return instance;
  }

  void load(Instance &instance, const XlaDevice &device) const {
    if (instance.program)
      return;
    te_program *loaded = nullptr;
    // XLA's other devices may still be allocating, which a transfer that waits for them can block
    // for good. They run the same executable, whose key names this program.
    throwIfFailed(te_program_load(artifact.get(), TE_LOAD_TRUST_PEERS, &loaded));
    Owned<te_program> program(loaded, te_program_destroy);
    if (device.communicator) {
      te_communicator *wrapped = nullptr;
      throwIfFailed(te_communicator_wrap(device.communicator, getTimeoutSeconds(), &wrapped));
      const Owned<te_communicator> communicator(wrapped, te_communicator_destroy);
      throwIfFailed(te_communicator_make_loss_fatal(wrapped));
      throwIfFailed(te_program_connect(program.get(), &wrapped, 1));
    }
    instance.program = std::move(program);
  }

  Owned<te_artifact> artifact{nullptr, te_artifact_destroy};
  std::mutex mutex;
  std::map<XlaDevice, std::shared_ptr<Instance>> instances;
};

struct Registry {
  std::mutex mutex;
  std::map<std::string, std::shared_ptr<XlaProgram>, std::less<>> programs;
};

Registry &getRegistry() {
  // Never destroyed: CUDA may be gone by then, and XLA's threads may not.
  static auto *registry = new Registry;
  return *registry;
}

void add(const std::string &key, std::unique_ptr<XlaProgram> program) {
  Registry &registry = getRegistry();
  const std::scoped_lock lock(registry.mutex);
  registry.programs.try_emplace(key, std::move(program));
}

} // namespace

void te::python::addInterpretedProgram(const std::string &key, const std::string &ir) {
  add(key, std::make_unique<InterpretedProgram>(ir));
}

void te::python::addCompiledProgram(const std::string &key, std::string_view artifact) {
  add(key, std::make_unique<CompiledProgram>(artifact));
}

std::shared_ptr<XlaProgram> te::python::getXlaProgram(std::string_view key) {
  Registry &registry = getRegistry();
  const std::scoped_lock lock(registry.mutex);
  auto found = registry.programs.find(key);
  if (found == registry.programs.end())
    throw std::runtime_error("this process has not traced the layer that the executable calls");
  return found->second;
}

bool te::python::removeXlaProgram(const std::string &key) {
  Registry &registry = getRegistry();
  std::unique_lock lock(registry.mutex);
  const auto removed = registry.programs.extract(key);
  // Unloading may wait for a device, whose work may wait for a call that needs the registry.
  lock.unlock();
  return !removed.empty();
}

void te::python::disconnectXlaPrograms() {
  Registry &registry = getRegistry();
  const std::scoped_lock lock(registry.mutex);
  for (auto &[key, program] : registry.programs)
    program->disconnect();
}
