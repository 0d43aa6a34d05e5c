/* Compiles a linear layer with delayed FP8 scaling, runs one training step on the GPU, and checks
 * the output and the weight's gradient. Arguments are passed on to the compiler. */

#include "device.h"

#include <te-c/compiler.h>
#include <te/runtime.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TOKENS = 50, INPUTS = 64, OUTPUTS = 32, MAX_TENSORS = 16, MAX_OPTIONS = 16 };

static const char source[] =
    "!input = tensor<?x64xbf16, #te.dims<tokens: 128>>\n"
    "!weight = tensor<32x64xbf16>\n"
    "!output = tensor<?x32xbf16, #te.dims<tokens: 128>>\n"
    "func.func @forward(%x: !input {te.name = \"x\"},\n"
    "                   %w: !weight {te.name = \"weight\", te.role = #te.role<parameter>})\n"
    "    -> (!output {te.name = \"y\"}) {\n"
    "  %y = te.dense %x, %w contract [1] x [1] {layer = \"linear\"}\n"
    "      : (!input, !weight) -> !output\n"
    "  return %y : !output\n"
    "}\n";

static void check(te_status *status) {
  if (status) {
    fprintf(stderr, "error: %s\n", te_status_message(status));
    exit(EXIT_FAILURE);
  }
}

static te_artifact *compile(int argc, char **argv) {
  const char *options[MAX_OPTIONS] = {"--recipe", "delayed"};
  size_t count = 2;
  for (int index = 1; index < argc; ++index) {
    if (count == MAX_OPTIONS) {
      fprintf(stderr, "error: too many arguments\n");
      exit(EXIT_FAILURE);
    }
    options[count++] = argv[index];
  }
  te_compilation *compilation = te_compile(source, "linear.mlir", options, count);
  if (te_compilation_error(compilation)) {
    fprintf(stderr, "error: %s\n", te_compilation_error(compilation));
    exit(EXIT_FAILURE);
  }
  te_artifact *artifact = NULL;
  check(te_artifact_open_bytes(te_compilation_artifact(compilation),
                               te_compilation_artifact_size(compilation), &artifact));
  te_compilation_destroy(compilation);
  return artifact;
}

static void initialize_state(void *device, const te_tensor_info *tensor) {
  float *values = malloc(tensor->bytes);
  if (!values)
    abort();
  for (size_t index = 0; index < tensor->bytes / sizeof(float); ++index)
    values[index] = tensor->initial_value;
  device_write(device, values, tensor->bytes);
  free(values);
}

static void *find_tensor(const te_artifact *artifact, const te_run_args *args, const char *name) {
  size_t index = 0;
  check(te_artifact_find_tensor(artifact, name, &index));
  return args->tensors[index];
}

static void run(const te_artifact *artifact, te_program *program, const char *name,
                const te_run_args *args) {
  size_t entry = 0;
  check(te_artifact_find_entry(artifact, name, &entry));
  check(te_program_run(program, entry, args));
}

/* The data is -1, 0 and 1, whose products and sums FP8 and BF16 hold exactly. */
static uint16_t to_bf16(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return (uint16_t)(bits >> 16);
}

static float from_bf16(uint16_t half) {
  const uint32_t bits = (uint32_t)half << 16;
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static void draw(uint16_t *values, size_t bytes, void *device) {
  static uint32_t state = 1;
  for (size_t index = 0; index < bytes / sizeof *values; ++index) {
    state = state * 1664525 + 1013904223;
    values[index] = to_bf16((float)((state >> 16) % 3) - 1);
  }
  device_write(device, values, bytes);
}

/* Returns the number of wrong values. */
static int step(const te_artifact *artifact, te_program *program, const te_run_args *args) {
  static uint16_t x[TOKENS * INPUTS], w[OUTPUTS * INPUTS], y[TOKENS * OUTPUTS];
  static uint16_t grad_y[TOKENS * OUTPUTS], grad_w[OUTPUTS * INPUTS];
  draw(x, sizeof x, find_tensor(artifact, args, "x"));
  draw(w, sizeof w, find_tensor(artifact, args, "weight"));
  draw(grad_y, sizeof grad_y, find_tensor(artifact, args, "grad.y"));

  run(artifact, program, "forward", args);
  run(artifact, program, "backward", args);
  run(artifact, program, "update_scales", args);
  device_read(y, find_tensor(artifact, args, "y"), sizeof y);
  device_read(grad_w, find_tensor(artifact, args, "grad.weight"), sizeof grad_w);

  int wrong = 0;
  for (int output = 0; output < OUTPUTS; ++output) {
    for (int token = 0; token < TOKENS; ++token) {
      float sum = 0;
      for (int input = 0; input < INPUTS; ++input)
        sum += from_bf16(x[token * INPUTS + input]) * from_bf16(w[output * INPUTS + input]);
      wrong += from_bf16(y[token * OUTPUTS + output]) != sum;
    }
    for (int input = 0; input < INPUTS; ++input) {
      float sum = 0;
      for (int token = 0; token < TOKENS; ++token)
        sum += from_bf16(grad_y[token * OUTPUTS + output]) * from_bf16(x[token * INPUTS + input]);
      wrong += from_bf16(grad_w[output * INPUTS + input]) != sum;
    }
  }
  return wrong;
}

int main(int argc, char **argv) {
  te_artifact *artifact = compile(argc, argv);
  const te_artifact_info *info = te_artifact_describe(artifact);
  printf("compiled for %s:", info->target);
  for (size_t index = 0; index < info->num_entries; ++index)
    printf(" %s", te_artifact_entry(artifact, index)->name);
  printf("\n");

  te_program *program = NULL;
  te_status *status = te_program_load(artifact, 0, &program);
  if (te_status_code(status) == TE_UNAVAILABLE) {
    printf("not run: %s\n", te_status_message(status));
    te_status_destroy(status);
    te_artifact_destroy(artifact);
    return EXIT_SUCCESS;
  }
  check(status);

  void *tensors[MAX_TENSORS];
  if (info->num_tensors > MAX_TENSORS)
    abort();
  for (size_t index = 0; index < info->num_tensors; ++index) {
    const te_tensor_info *tensor = te_artifact_tensor(artifact, index);
    tensors[index] = device_allocate(tensor->bytes);
    if (tensor->role == TE_ROLE_STATE)
      initialize_state(tensors[index], tensor);
  }
  const int64_t tokens = TOKENS;
  const te_run_args args = {.struct_size = sizeof(te_run_args),
                            .tensors = tensors,
                            .num_tensors = info->num_tensors,
                            .sizes = &tokens,
                            .num_sizes = 1,
                            .saved = device_allocate(info->saved_bytes),
                            .saved_bytes = info->saved_bytes,
                            .workspace = device_allocate(info->workspace_bytes),
                            .workspace_bytes = info->workspace_bytes,
                            .flags = TE_RUN_RECORD};
  const int wrong = step(artifact, program, &args);
  printf("ran one step on %d tokens: %d wrong values\n", TOKENS, wrong);

  for (size_t index = 0; index < info->num_tensors; ++index)
    device_free(tensors[index]);
  device_free(args.saved);
  device_free(args.workspace);
  te_program_destroy(program);
  te_artifact_destroy(artifact);
  return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
