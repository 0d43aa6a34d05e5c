// Compiling, and running on raw addresses. te_mlir.runtime and the frontends check the tensors.

#include "lib/CAPI/Interpreter.h"
#include "python/native/Module.h"
#include "python/native/Runnable.h"
#include "runtime/cuda/Driver.h"
#include "te-c/compiler.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <cstring>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

namespace nb = nanobind;
using te::python::Runnable;

namespace {

struct CompileError : std::runtime_error {
  using runtime_error::runtime_error;
};

template <class Handle>
using Owned = std::unique_ptr<Handle, void (*)(Handle *)>;

void check(te_status *outcome) {
  if (!outcome)
    return;
  const Owned<te_status> status(outcome, te_status_destroy);
  const te_code code = te_status_code(outcome);
  if (code == TE_INVALID_ARGUMENT || code == TE_INVALID_ARTIFACT)
    throw std::invalid_argument(te_status_message(outcome));
  throw std::runtime_error(te_status_message(outcome));
}

std::vector<const char *> getWords(const std::vector<std::string> &options) {
  std::vector<const char *> words;
  words.reserve(options.size());
  for (const std::string &option : options)
    words.push_back(option.c_str());
  return words;
}

template <class Element>
nb::list toList(const Element *elements, size_t count) {
  nb::list list;
  for (const Element &element : std::span(elements, count))
    list.append(element);
  return list;
}

/// The artifact's bytes and the report's JSON.
nb::tuple compile(const std::string &source, const std::string &name,
                  const std::vector<std::string> &options) {
  Owned<te_compilation> outcome(nullptr, te_compilation_destroy);
  {
    const nb::gil_scoped_release unlocked;
    outcome.reset(
        te_compile(source.c_str(), name.c_str(), getWords(options).data(), options.size()));
  }
  if (const char *error = te_compilation_error(outcome.get()))
    throw CompileError(error);
  return nb::make_tuple(nb::bytes(te_compilation_artifact(outcome.get()),
                                  te_compilation_artifact_size(outcome.get())),
                        te_compilation_report(outcome.get()));
}

class Interpreter : public Runnable {
public:
  Interpreter(const std::string &source, const std::string &name,
              const std::vector<std::string> &options, bool asIs)
      : interpreter(te_interpreter_open(source.c_str(), name.c_str(), getWords(options).data(),
                                        options.size(), asIs),
                    te_interpreter_destroy) {
    if (const char *error = te_interpreter_error(interpreter.get()))
      throw CompileError(error);
    setDescription(nb::cast<nb::dict>(
        nb::module_::import_("json").attr("loads")(te_interpreter_describe(interpreter.get()))));
  }

  /// `gather` takes this rank's bytes, and returns those of all ranks of the group in order.
  void connect(const std::string &group, int64_t rank, const nb::callable &gather) {
    Link &link = links.emplace_back(Link{gather, &failure});
    const nb::gil_scoped_release unlocked;
    const std::scoped_lock lock(mutex);
    if (!te_interpreter_connect(interpreter.get(), group.c_str(), rank, callGather, &link))
      throw std::invalid_argument(te_interpreter_error(interpreter.get()));
  }

  size_t getSavedBytes(const std::vector<int64_t> &sizes) override {
    const nb::gil_scoped_release unlocked;
    const std::scoped_lock lock(mutex);
    size_t bytes = 0;
    if (!te_interpreter_saved_bytes(interpreter.get(), sizes.data(), sizes.size(), &bytes))
      throw std::invalid_argument(te_interpreter_error(interpreter.get()));
    return bytes;
  }

private:
  struct Link {
    nb::callable gather;
    std::exception_ptr *failure;
  };

  static bool callGather(void *userData, const void *own, size_t ownBytes, void *all,
                         size_t allBytes) {
    const Link &link = *static_cast<Link *>(userData);
    const nb::gil_scoped_acquire locked;
    try {
      const auto gathered = nb::cast<nb::bytes>(link.gather(nb::bytes(own, ownBytes)));
      if (gathered.size() != allBytes)
        throw std::invalid_argument("a gather must return the bytes of every rank of its group");
      std::memcpy(all, gathered.data(), gathered.size());
      return true;
    } catch (...) {
      *link.failure = std::current_exception();
      return false;
    }
  }

  void enqueue(size_t entry, const te_run_args &args) override {
    if (te_interpreter_run(interpreter.get(), entry, &args))
      return;
    if (failure)
      std::rethrow_exception(std::exchange(failure, nullptr));
    throw std::invalid_argument(te_interpreter_error(interpreter.get()));
  }

  Owned<te_interpreter> interpreter;
  /// A list, since the interpreter holds their addresses.
  std::list<Link> links;
  /// What a gather raised, on its way through the C API.
  std::exception_ptr failure;
};

/// Roles and types are given by the values of their enumerators.
nb::dict describeTensor(const te_tensor_info &tensor) {
  nb::dict described;
  described["name"] = tensor.name;
  described["role"] = int(tensor.role);
  described["type"] = int(tensor.type);
  described["shape"] = toList(tensor.shape, tensor.rank);
  described["dimensions"] = toList(tensor.dimensions, tensor.rank);
  described["bytes"] = tensor.bytes;
  described["initial_value"] = tensor.initial_value;
  return described;
}

nb::dict describeArtifact(const te_artifact *artifact) {
  const te_artifact_info &info = *te_artifact_describe(artifact);
  nb::list dimensions, tensors, entries, groups, maxBlocks;
  for (size_t index = 0; index < info.num_groups; ++index) {
    const te_group_info &group = *te_artifact_group(artifact, index);
    groups.append(nb::make_tuple(group.name, group.ranks));
    maxBlocks.append(nb::make_tuple(group.name, group.max_blocks));
  }
  for (size_t index = 0; index < info.num_dimensions; ++index) {
    const te_dimension_info &dimension = *te_artifact_dimension(artifact, index);
    dimensions.append(nb::make_tuple(dimension.name, dimension.bound));
  }
  for (size_t index = 0; index < info.num_tensors; ++index)
    tensors.append(describeTensor(*te_artifact_tensor(artifact, index)));
  for (size_t index = 0; index < info.num_entries; ++index) {
    const te_entry_info &entry = *te_artifact_entry(artifact, index);
    nb::dict described;
    described["name"] = entry.name;
    described["reads"] = toList(entry.reads, entry.num_reads);
    described["writes"] = toList(entry.writes, entry.num_writes);
    entries.append(described);
  }
  nb::dict described;
  described["target"] = info.target;
  described["ir"] = info.ir;
  described["saved_bytes"] = info.saved_bytes;
  described["workspace_bytes"] = info.workspace_bytes;
  described["dimensions"] = dimensions;
  described["tensors"] = tensors;
  described["entries"] = entries;
  described["groups"] = groups;
  described["max_blocks"] = maxBlocks;
  return described;
}

class Communicator {
public:
  Communicator(const nb::bytes &id, int32_t rank, int32_t ranks, int32_t maxBlocks,
               double timeout) {
    if (id.size() != TE_UNIQUE_ID_BYTES)
      throw std::invalid_argument("the id must be the bytes that unique_id() gave");
    const void *bytes = id.data();
    const nb::gil_scoped_release unlocked;
    te_communicator *made = nullptr;
    check(te_communicator_create(bytes, rank, ranks, maxBlocks, timeout, &made));
    handle.reset(made);
  }

  Communicator(uintptr_t borrowed, double timeout) {
    te_communicator *made = nullptr;
    check(te_communicator_wrap(reinterpret_cast<void *>(borrowed), timeout, &made));
    handle.reset(made);
  }

  static nb::bytes makeUniqueId() {
    std::array<char, TE_UNIQUE_ID_BYTES> id{};
    check(te_communicator_unique_id(id.data()));
    return nb::bytes(id.data(), id.size());
  }

  te_communicator *get() const { return handle.get(); }

private:
  Owned<te_communicator> handle{nullptr, te_communicator_destroy};
};

class Artifact : public Runnable {
public:
  explicit Artifact(const nb::bytes &bytes) {
    te_artifact *opened = nullptr;
    check(te_artifact_open_bytes(bytes.data(), bytes.size(), &opened));
    artifact.reset(opened);
    setDescription(describeArtifact(opened));
  }

  /// Destroying a program waits for the device, whose work may be waiting for another thread.
  ~Artifact() override {
    const nb::gil_scoped_release unlocked;
    program.reset();
  }

  /// Into the calling thread's CUDA context, unless it is loaded.
  template <uint32_t Flags>
  void load() {
    const nb::gil_scoped_release unlocked;
    const std::scoped_lock lock(mutex);
    if (program)
      return;
    te_program *loaded = nullptr;
    check(te_program_load(artifact.get(), Flags, &loaded));
    program.reset(loaded);
    device = te::runtime::Driver().getDevice();
  }

  /// The index of the device that it is loaded on, or that `load` would choose now.
  int getDevice() {
    const nb::gil_scoped_release unlocked;
    const std::scoped_lock lock(mutex);
    return program ? device : te::runtime::Driver().getDevice();
  }

  /// For benchmarks: `run` with an address for every tensor, and what only a timing needs.
  void runTimed(size_t entry, const std::vector<uintptr_t> &addresses,
                const std::vector<int64_t> &sizes, uintptr_t saved, uintptr_t workspace,
                uintptr_t stream, bool skipTransfers, std::optional<nb::callable> beforeCommand) {
    std::vector<void *> tensors;
    tensors.reserve(addresses.size());
    for (const uintptr_t address : addresses)
      tensors.push_back(reinterpret_cast<void *>(address));
    te_run_args args = makeArgs(tensors, sizes, saved, workspace, stream,
                                TE_RUN_RECORD | (skipTransfers ? TE_RUN_SKIP_TRANSFERS : 0));
    if (beforeCommand) {
      args.user_data = &*beforeCommand;
      args.before_command = [](void *callable, const char *label) {
        const nb::gil_scoped_acquire locked;
        try {
          (*static_cast<nb::callable *>(callable))(label);
        } catch (nb::python_error &error) {
          error.discard_as_unraisable("before_command");
        }
      };
    }
    const nb::gil_scoped_release unlocked;
    const std::scoped_lock lock(mutex);
    enqueue(entry, args);
  }

  std::string prepare(const std::vector<int64_t> &sizes) override {
    const nb::gil_scoped_release unlocked;
    const std::scoped_lock lock(mutex);
    check(te_program_prepare(program.get(), sizes.data(), sizes.size()));
    return te_program_fallbacks(program.get());
  }

  size_t getSavedBytes(const std::vector<int64_t> &sizes) override {
    size_t bytes = 0;
    check(te_artifact_saved_bytes(artifact.get(), sizes.data(), sizes.size(), &bytes));
    return bytes;
  }

  void connect(const std::vector<const Communicator *> &communicators) {
    std::vector<te_communicator *> handles;
    handles.reserve(communicators.size());
    for (const Communicator *communicator : communicators)
      handles.push_back(communicator ? communicator->get() : nullptr);
    const nb::gil_scoped_release unlocked;
    const std::scoped_lock lock(mutex);
    check(te_program_connect(program.get(), handles.data(), handles.size()));
  }

  std::string getFallbacks() {
    const nb::gil_scoped_release unlocked;
    const std::scoped_lock lock(mutex);
    return program ? te_program_fallbacks(program.get()) : "";
  }

private:
  void enqueue(size_t entry, const te_run_args &args) override {
    check(te_program_run(program.get(), entry, &args));
  }

  Owned<te_artifact> artifact{nullptr, te_artifact_destroy};
  Owned<te_program> program{nullptr, te_program_destroy};
  int device = 0;
};

/// What DLPack says of a tensor. The second value keeps the memory alive.
nb::tuple describeArray(nb::handle tensor) {
  nb::ndarray<nb::ro> array;
  if (!nb::try_cast(tensor, array, /*convert=*/false))
    throw nb::type_error("cannot be exported through DLPack");
  nb::ndarray<> writable;
  nb::dict described;
  described["address"] = reinterpret_cast<uintptr_t>(array.data());
  described["device"] = array.device_type();
  described["device_index"] = array.device_id();
  described["type"] = nb::make_tuple(array.dtype().code, array.dtype().bits);
  described["shape"] = toList(array.shape_ptr(), array.ndim());
  described["strides"] = toList(array.stride_ptr(), array.ndim());
  described["writable"] = nb::try_cast(tensor, writable, /*convert=*/false);
  const nb::capsule owner(new nb::ndarray<nb::ro>(array), [](void *held) noexcept {
    delete static_cast<nb::ndarray<nb::ro> *>(held);
  });
  return nb::make_tuple(described, owner);
}

} // namespace

void te::python::bindPrograms(nb::module_ &module) {
  const nb::exception<CompileError> error(module, "CompileError", PyExc_ValueError);
  module.def("compile", &compile);
  module.def("describe_array", &describeArray);
  nb::class_<Runnable>(module, "Runnable")
      .def("run", &Runnable::run)
      .def("prepare", &Runnable::prepare)
      .def("saved_bytes", &Runnable::getSavedBytes)
      .def("describe", &Runnable::describe);
  nb::class_<Interpreter, Runnable>(module, "Interpreter")
      .def(nb::init<const std::string &, const std::string &, const std::vector<std::string> &,
                    bool>())
      .def("connect", &Interpreter::connect);
  nb::class_<Communicator>(module, "Communicator")
      .def(nb::init<const nb::bytes &, int32_t, int32_t, int32_t, double>())
      .def(nb::init<uintptr_t, double>())
      .def_static("unique_id", &Communicator::makeUniqueId)
      .def(
          "make_loss_fatal",
          [](const Communicator &self) { check(te_communicator_make_loss_fatal(self.get())); },
          nb::call_guard<nb::gil_scoped_release>())
      .def("check", [](const Communicator &self) { check(te_communicator_check(self.get())); });
  nb::class_<Artifact, Runnable>(module, "Artifact")
      .def(nb::init<const nb::bytes &>())
      .def("load", &Artifact::load<0>)
      .def("device_index", &Artifact::getDevice)
      .def("load_alone", &Artifact::load<TE_LOAD_ALONE>)
      .def("run_timed", &Artifact::runTimed, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg().none())
      .def("connect", &Artifact::connect)
      .def("fallbacks", &Artifact::getFallbacks);
}

NB_MODULE(_native, module) {
  // Cached plans live until the process ends.
  nb::set_leak_warnings(false);
  nb::module_ capi = module.def_submodule("capi");
  te::python::bindIr(capi);
  te::python::bindPrograms(module);
  te::python::bindLauncher(module);
#ifdef TE_WITH_XLA
  nb::module_ xla = module.def_submodule("xla");
  te::python::bindXla(xla);
#endif
}
