#include "runtime/api/Handles.h"
#include "runtime/cuda/CudaBackend.h"

using namespace te::runtime;

struct te_program {
  explicit te_program(std::shared_ptr<const Artifact> source)
      : artifact(std::move(source)), backend(artifact->getProgram()), executor(artifact, backend) {}

  std::shared_ptr<const Artifact> artifact;
  CudaBackend backend;
  Executor executor;
};

te_status *te_program_load(const te_artifact *artifact, uint32_t flags, te_program **program) {
  return toStatus([&] {
    require(program, "program") = nullptr;
    if (flags != 0)
      fail(TE_INVALID_ARGUMENT, "unknown load flags ", flags);
    *program = new te_program(require(artifact, "artifact").artifact);
  });
}

void te_program_destroy(te_program *program) { delete program; }

te_status *te_program_prepare(te_program *program, const int64_t *sizes, size_t num_sizes) {
  return toStatus([&] {
    require(program, "program").executor.prepare(requireList(sizes, num_sizes, "sizes"));
  });
}

te_status *te_program_run(te_program *program, size_t entry, const te_run_args *args) {
  return toStatus([&] { require(program, "program").executor.run(entry, require(args, "args")); });
}

const char *te_program_fallbacks(const te_program *program) {
  return program ? program->backend.getFallbacks().c_str() : "";
}
