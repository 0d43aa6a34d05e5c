// The handlers through which XLA runs an entry of a program. None of them calls into Python.
//
// A call has these attributes:
//   program  the key under which its program was added
//   entry    the index of its entry
//   tensors  the number of the program's tensors
//   slots    for each operand and then each result, the index of its tensor, or its arena
//   sizes    the live size of each dimension
// With collectives it also has:
//   devices  all devices of the mesh, group by group
//   ranks    the size of a group

#include "python/native/Module.h"
#include "python/native/XlaPrograms.h"
#include "runtime/core/Error.h"
#include "xla/ffi/api/collectives_api.h"
#include "xla/ffi/api/ffi.h"

#include <nanobind/stl/string.h>

#include <vector>

namespace nb = nanobind;
namespace ffi = xla::ffi;
using namespace te::python;

namespace {

constexpr int64_t kSavedSlot = -1, kWorkspaceSlot = -2;
/// Gives our collectives a communicator of their own, so that XLA's may run beside them.
constexpr int64_t kCommunicationId = 0x7E;

using Integers = ffi::Span<const int64_t>;
using Communicators = ffi::internal::CommunicatorContextBase<ffi::internal::ErrorPolicy>;

/// XLA's header insists on its own minor version, though later ones only append fields.
struct Collectives : ffi::internal::CollectivesExtensionBase<Communicators> {
  // NOLINTNEXTLINE(readability-identifier-naming): XLA looks for this name.
  static bool Support(int32_t major, int32_t minor) {
    return major == kMajorVersion && minor >= kMinorVersion;
  }
};
using CollectivesExtension = ffi::Extension<Collectives>;

template <class Value>
Value unwrap(ffi::ErrorOr<Value> outcome) {
  if (outcome.has_error())
    throw std::runtime_error(outcome.error().message());
  return outcome.value();
}

/// No exception may reach XLA.
template <class Action>
ffi::Error guard(Action action) {
  try {
    action();
    return ffi::Error::Success();
  } catch (const std::exception &error) {
    const auto *ours = dynamic_cast<const te::runtime::Error *>(&error);
    return {ours && ours->getCode() == TE_OUT_OF_MEMORY ? ffi::ErrorCode::kResourceExhausted
                                                        : ffi::ErrorCode::kInternal,
            std::string("te_mlir: ") + error.what()};
  }
}

std::shared_ptr<XlaProgram> getProgram(ffi::Dictionary attributes) {
  return getXlaProgram(unwrap(attributes.get<std::string_view>("program")));
}

std::vector<std::vector<int64_t>> getGroups(ffi::Dictionary attributes) {
  const auto devices = unwrap(attributes.get<Integers>("devices"));
  const auto ranks = unwrap(attributes.get<int64_t>("ranks"));
  std::vector<std::vector<int64_t>> groups(devices.size() / ranks);
  for (size_t index = 0; index < devices.size(); ++index)
    groups.at(index / ranks).push_back(devices[index]);
  return groups;
}

XlaDevice getGpu(ffi::Context context, ffi::Dictionary attributes) {
  XlaDevice device{.isGpu = true, .ordinal = unwrap(context.get<ffi::DeviceOrdinal>())};
  if (attributes.contains("devices"))
    device.communicator = unwrap(unwrap(context.get<CollectivesExtension>())
                                     .GetCommunicator(ffi::GroupMode::kFlattenedId,
                                                      getGroups(attributes), kCommunicationId));
  return device;
}

void run(const XlaDevice &device, void *stream, ffi::RemainingArgs operands,
         ffi::RemainingRets results, ffi::Dictionary attributes) {
  const auto slots = unwrap(attributes.get<Integers>("slots"));
  const auto sizes = unwrap(attributes.get<Integers>("sizes"));
  std::vector<void *> tensors(unwrap(attributes.get<int64_t>("tensors")));
  te_run_args args{.struct_size = sizeof(te_run_args),
                   .stream = stream,
                   .tensors = tensors.data(),
                   .num_tensors = tensors.size(),
                   .sizes = sizes.begin(),
                   .num_sizes = sizes.size(),
                   .flags = TE_RUN_RECORD};
  for (size_t index = 0; index < slots.size(); ++index) {
    const ffi::AnyBuffer buffer =
        index < operands.size() ? unwrap(operands.get<ffi::AnyBuffer>(index))
                                : *unwrap(results.get<ffi::AnyBuffer>(index - operands.size()));
    if (slots[index] == kSavedSlot) {
      args.saved = buffer.untyped_data();
      args.saved_bytes = buffer.size_bytes();
    } else if (slots[index] == kWorkspaceSlot) {
      args.workspace = buffer.untyped_data();
      args.workspace_bytes = buffer.size_bytes();
    } else {
      tensors.at(slots[index]) = buffer.untyped_data();
    }
  }
  getProgram(attributes)->run(device, unwrap(attributes.get<int64_t>("entry")), args);
}

ffi::Error runOnCpu(ffi::Context /*context*/, ffi::RemainingArgs operands,
                    ffi::RemainingRets results, ffi::Dictionary attributes) {
  return guard([&] { run({}, nullptr, operands, results, attributes); });
}

ffi::Error requestCommunicator(ffi::Context context, ffi::RemainingArgs /*operands*/,
                               ffi::RemainingRets /*results*/, ffi::Dictionary attributes) {
  return guard([&] {
    if (!attributes.contains("devices"))
      return;
    const ffi::Error error = unwrap(context.get<CollectivesExtension>())
                                 .RequestCommunicator(ffi::GroupMode::kFlattenedId,
                                                      getGroups(attributes), kCommunicationId);
    if (error.failure())
      throw std::runtime_error(error.message());
  });
}

/// Loading may wait for the device, so it comes before the executable enqueues anything. It must
/// not wait for a peer: XLA lets its devices meet only after this stage.
ffi::Error loadOnGpu(ffi::Context context, ffi::RemainingArgs /*operands*/,
                     ffi::RemainingRets /*results*/, ffi::Dictionary attributes) {
  return guard([&] { getProgram(attributes)->load(getGpu(context, attributes)); });
}

ffi::Error runOnGpu(ffi::Context context, ffi::RemainingArgs operands, ffi::RemainingRets results,
                    ffi::Dictionary attributes) {
  return guard([&] {
    run(getGpu(context, attributes), unwrap(context.get<ffi::PlatformStream<void *>>()), operands,
        results, attributes);
  });
}

template <ffi::ExecutionStage Stage, auto Function>
nb::capsule getHandler() {
  XLA_FFI_Handler *handler = [](XLA_FFI_CallFrame *frame) {
    static const auto *bound = ffi::Ffi::Bind<Stage>()
                                   .Ctx()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(Function)
                                   .release();
    return bound->Call(frame);
  };
  return nb::capsule(reinterpret_cast<void *>(handler));
}

} // namespace

void te::python::bindXla(nb::module_ &module) {
  using enum ffi::ExecutionStage;
  nb::dict gpu;
  gpu["prepare"] = getHandler<kPrepare, requestCommunicator>();
  gpu["initialize"] = getHandler<kInitialize, loadOnGpu>();
  gpu["execute"] = getHandler<kExecute, runOnGpu>();
  module.attr("GPU_HANDLERS") = gpu;
  module.attr("CPU_HANDLER") = getHandler<kExecute, runOnCpu>();
  module.attr("SAVED_SLOT") = kSavedSlot;
  module.attr("WORKSPACE_SLOT") = kWorkspaceSlot;
  module.def("add_interpreted", &addInterpretedProgram);
  module.def("add_compiled", [](const std::string &key, const nb::bytes &artifact) {
    addCompiledProgram(key, {artifact.c_str(), artifact.size()});
  });
  module.def("remove", &removeXlaProgram, nb::call_guard<nb::gil_scoped_release>());
  module.def("disconnect", &disconnectXlaPrograms, nb::call_guard<nb::gil_scoped_release>());
}
