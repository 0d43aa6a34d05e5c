#include "runtime/api/Handles.h"
#include "runtime/cuda/CudaBackend.h"

#include <algorithm>

using namespace te::runtime;

struct te_program {
  te_program(std::shared_ptr<const Artifact> source, uint32_t flags)
      : artifact(std::move(source)), backend(artifact->getProgram(), flags),
        executor(artifact, backend) {}

  std::shared_ptr<const Artifact> artifact;
  CudaBackend backend;
  Executor executor;
};

uint32_t te_runtime_version() { return TE_RUNTIME_VERSION; }

/// A caller of a later version has more fields, and must have left them alone.
static void requireKnownFields(const te_run_args &args) {
  if (args.struct_size < sizeof(te_run_args))
    fail(TE_INVALID_ARGUMENT, "args->struct_size is ", args.struct_size,
         "; set it to sizeof(te_run_args)");
  const std::span bytes(reinterpret_cast<const char *>(&args), args.struct_size);
  if (std::ranges::any_of(bytes.subspan(sizeof(te_run_args)), std::identity()))
    fail(TE_INVALID_ARGUMENT, "args sets a field that version ", TE_RUNTIME_VERSION,
         " of libte_runtime does not have");
}

te_status *te_program_load(const te_artifact *artifact, uint32_t flags, te_program **program) {
  return toStatus([&] {
    require(program, "program") = nullptr;
    if ((flags & ~uint32_t{TE_LOAD_ALONE | TE_LOAD_TRUST_PEERS}) != 0)
      fail(TE_INVALID_ARGUMENT, "unknown load flags ", flags);
    *program = new te_program(require(artifact, "artifact").artifact, flags);
  });
}

void te_program_destroy(te_program *program) { delete program; }

te_status *te_program_connect(te_program *program, te_communicator *const *communicators,
                              size_t num_communicators) {
  return toStatus([&] {
    std::vector<std::shared_ptr<Communicator>> given;
    for (te_communicator *one : requireList(communicators, num_communicators, "communicators"))
      given.push_back(require(one, "a communicator").shared);
    require(program, "program").backend.connect(std::move(given));
  });
}

te_status *te_program_prepare(te_program *program, const int64_t *sizes, size_t num_sizes) {
  return toStatus([&] {
    require(program, "program").executor.prepare(requireList(sizes, num_sizes, "sizes"));
  });
}

te_status *te_program_run(te_program *program, size_t entry, const te_run_args *args) {
  return toStatus([&] {
    Executor &executor = require(program, "program").executor;
    requireKnownFields(require(args, "args"));
    executor.run(entry, *args);
  });
}

const char *te_program_fallbacks(const te_program *program) {
  return program ? program->backend.getFallbacks().c_str() : "";
}
