#include "support.h"

#include "device.h"

#include <te-c/compiler.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_OPTIONS = 32 };

static void check(te_status *status) {
  if (status) {
    fprintf(stderr, "error: %s\n", te_status_message(status));
    exit(EXIT_FAILURE);
  }
}

te_artifact *compile(const char *source, const char *name, const char *const *options, int argc,
                     char **argv) {
  const char *words[MAX_OPTIONS];
  size_t count = 0;
  for (int index = 1; *options || index < argc;) {
    if (count == MAX_OPTIONS) {
      fprintf(stderr, "error: too many arguments\n");
      exit(EXIT_FAILURE);
    }
    words[count++] = *options ? *options++ : argv[index++];
  }
  te_compilation *compilation = te_compile(source, name, words, count);
  if (te_compilation_error(compilation)) {
    fprintf(stderr, "error: %s\n", te_compilation_error(compilation));
    exit(EXIT_FAILURE);
  }
  te_artifact *artifact = NULL;
  check(te_artifact_open_bytes(te_compilation_artifact(compilation),
                               te_compilation_artifact_size(compilation), &artifact));
  te_compilation_destroy(compilation);

  const te_artifact_info *info = te_artifact_describe(artifact);
  printf("compiled for %s:", info->target);
  for (size_t index = 0; index < info->num_entries; ++index)
    printf(" %s", te_artifact_entry(artifact, index)->name);
  printf("\n");
  return artifact;
}

/* In these programs, only FP32 state starts from anything but zero. */
static void initialize_state(void *device, const te_tensor_info *tensor) {
  float *values = allocate(tensor->bytes);
  if (tensor->type == TE_F32)
    for (size_t index = 0; index < tensor->bytes / sizeof(float); ++index)
      values[index] = tensor->initial_value;
  device_write(device, values, tensor->bytes);
  free(values);
}

Context open_context(te_artifact *artifact, const int64_t *sizes, size_t num_sizes) {
  te_program *program = NULL;
  te_status *status = te_program_load(artifact, 0, &program);
  if (te_status_code(status) == TE_UNAVAILABLE) {
    printf("not run: %s\n", te_status_message(status));
    te_status_destroy(status);
    te_artifact_destroy(artifact);
    exit(EXIT_SUCCESS);
  }
  check(status);

  const te_artifact_info *info = te_artifact_describe(artifact);
  void **tensors = (void **)allocate(info->num_tensors * sizeof(void *));
  for (size_t index = 0; index < info->num_tensors; ++index) {
    const te_tensor_info *tensor = te_artifact_tensor(artifact, index);
    tensors[index] = device_allocate(tensor->bytes);
    if (tensor->role == TE_ROLE_STATE)
      initialize_state(tensors[index], tensor);
  }
  const te_run_args args = {.struct_size = sizeof(te_run_args),
                            .tensors = tensors,
                            .num_tensors = info->num_tensors,
                            .sizes = sizes,
                            .num_sizes = num_sizes,
                            .saved = device_allocate(info->saved_bytes),
                            .saved_bytes = info->saved_bytes,
                            .workspace = device_allocate(info->workspace_bytes),
                            .workspace_bytes = info->workspace_bytes,
                            .flags = TE_RUN_RECORD};
  return (Context){artifact, program, tensors, args};
}

void close_context(Context *context) {
  for (size_t index = 0; index < context->args.num_tensors; ++index)
    device_free(context->tensors[index]);
  free((void *)context->tensors);
  device_free(context->args.saved);
  device_free(context->args.workspace);
  te_program_destroy(context->program);
  te_artifact_destroy(context->artifact);
}

void *find_tensor(const Context *context, const char *name) {
  size_t index = 0;
  check(te_artifact_find_tensor(context->artifact, name, &index));
  return context->tensors[index];
}

void run(const Context *context, const char *entry) {
  size_t index = 0;
  check(te_artifact_find_entry(context->artifact, entry, &index));
  check(te_program_run(context->program, index, &context->args));
}

void *allocate(size_t bytes) {
  void *memory = calloc(1, bytes);
  if (!memory)
    abort();
  return memory;
}

uint16_t to_bf16(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return (uint16_t)(bits >> 16);
}

float from_bf16(uint16_t half) {
  const uint32_t bits = (uint32_t)half << 16;
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

uint32_t draw_bits(void) {
  static uint32_t state = 1;
  state = state * 1664525 + 1013904223;
  return state >> 16;
}
