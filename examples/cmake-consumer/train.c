/* Compiles a whole language model with its optimizer, and trains it in FP8 on the GPU until it
 * knows one sentence. Arguments are passed on to the compiler. */

#include "device.h"
#include "support.h"

#include <stdio.h>
#include <stdlib.h>

enum { SEQ = 64, STEPS = 30 };

static const char config[] =
    "{\"model_type\": \"llama\", \"vocab_size\": 256, \"hidden_size\": 128,"
    " \"intermediate_size\": 256, \"num_attention_heads\": 2, \"num_hidden_layers\": 1}";

/* Each byte is a token. */
static const char text[] = "A compiler that sees the whole step can fuse across all of its layers.";
_Static_assert(sizeof text > SEQ + 1, "the last token needs a label");

/* Matrices start small and random, and the weights of norms at 1. Under `--optimizer-state bf16`
 * there are no master copies to start with them. */
static void initialize_parameters(const Context *context) {
  for (size_t index = 0; index < context->args.num_tensors; ++index) {
    const te_tensor_info *tensor = te_artifact_tensor(context->artifact, index);
    if (tensor->role != TE_ROLE_PARAMETER)
      continue;
    if (tensor->type != TE_BF16) {
      fprintf(stderr, "error: this example has no value for %s\n", tensor->name);
      exit(EXIT_FAILURE);
    }
    uint16_t *values = allocate(tensor->bytes);
    for (size_t place = 0; place < tensor->bytes / sizeof *values; ++place)
      values[place] = to_bf16(tensor->rank == 1 ? 1 : ((float)draw_bits() / 65536 - 0.5F) / 10);
    device_write(context->tensors[index], values, tensor->bytes);
    free(values);
  }
}

static void write_inputs(const Context *context) {
  int32_t tokens[SEQ + 1];
  for (int index = 0; index <= SEQ; ++index)
    tokens[index] = (unsigned char)text[index];
  device_write(find_tensor(context, "tokens"), tokens, SEQ * sizeof *tokens);
  device_write(find_tensor(context, "labels"), tokens + 1, SEQ * sizeof *tokens);
  const float one = 1, rate = 0.003F;
  device_write(find_tensor(context, "grad.loss"), &one, sizeof one);
  device_write(find_tensor(context, "learning_rate"), &rate, sizeof rate);
}

/* Returns the loss from before the update. */
static float step(const Context *context, int64_t number) {
  /* Stochastic rounding needs new bits in each step. */
  const int64_t seed_and_offset[] = {0, number};
  device_write(find_tensor(context, "optimizer.seed"), seed_and_offset, sizeof seed_and_offset);
  run(context, "forward");
  run(context, "backward");
  run(context, "update_scales");
  run(context, "optimizer_step");
  float loss = 0;
  device_read(&loss, find_tensor(context, "loss"), sizeof loss);
  return loss;
}

int main(int argc, char **argv) {
  const char *options[] = {"--whole-model",
                           "--optimizer=adamw",
                           "--optimizer-state=bf16",
                           "--recipe=delayed",
                           "--batch=1",
                           "--seq=64",
                           NULL};
  const int64_t batch_and_seq[] = {1, SEQ};
  Context context =
      open_context(compile(config, "config.json", options, argc, argv), batch_and_seq, 2);
  initialize_parameters(&context);
  write_inputs(&context);
  /* From here on, the optimizer casts the weights as it updates them. */
  run(&context, "quantize_weights");
  const float first = step(&context, 0);
  float last = first;
  for (int64_t number = 1; number < STEPS; ++number)
    last = step(&context, number);
  printf("the loss went from %.3f to %.3f in %d steps\n", first, last, STEPS);
  close_context(&context);
  return last < first / 4 ? EXIT_SUCCESS : EXIT_FAILURE;
}
