/* Compiles a linear layer with delayed FP8 scaling, runs one training step on the GPU, and checks
 * the output and the weight's gradient. Arguments are passed on to the compiler. */

#include "device.h"
#include "support.h"

#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 50, INPUTS = 64, OUTPUTS = 32 };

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

/* The data is -1, 0 and 1, whose products and sums FP8 and BF16 hold exactly. */
static void draw(uint16_t *values, size_t bytes, void *device) {
  for (size_t index = 0; index < bytes / sizeof *values; ++index)
    values[index] = to_bf16((float)(draw_bits() % 3) - 1);
  device_write(device, values, bytes);
}

/* Returns the number of wrong values. */
static int step(const Context *context) {
  static uint16_t x[TOKENS * INPUTS], w[OUTPUTS * INPUTS], y[TOKENS * OUTPUTS];
  static uint16_t grad_y[TOKENS * OUTPUTS], grad_w[OUTPUTS * INPUTS];
  draw(x, sizeof x, find_tensor(context, "x"));
  draw(w, sizeof w, find_tensor(context, "weight"));
  draw(grad_y, sizeof grad_y, find_tensor(context, "grad.y"));

  run(context, "forward");
  run(context, "backward");
  run(context, "update_scales");
  device_read(y, find_tensor(context, "y"), sizeof y);
  device_read(grad_w, find_tensor(context, "grad.weight"), sizeof grad_w);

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
  const char *options[] = {"--recipe", "delayed", NULL};
  const int64_t tokens = TOKENS;
  Context context = open_context(compile(source, "linear.mlir", options, argc, argv), &tokens, 1);
  const int wrong = step(&context);
  printf("ran one step on %d tokens: %d wrong values\n", TOKENS, wrong);
  close_context(&context);
  return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
