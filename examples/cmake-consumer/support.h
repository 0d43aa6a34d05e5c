/* What both programs of the example do with the C APIs. A failure ends the process. */

#ifndef CONSUMER_SUPPORT_H
#define CONSUMER_SUPPORT_H

#include <te/runtime.h>

typedef struct {
  te_artifact *artifact;
  te_program *program;
  void **tensors;
  te_run_args args;
} Context;

/* Compiles `source` with `options`, which end with NULL, and then the program's own arguments. */
te_artifact *compile(const char *source, const char *name, const char *const *options, int argc,
                     char **argv);

/* Takes over `artifact`, loads it, allocates its memory and initializes its state. `sizes` must
 * outlive the context. Without a GPU it says so, and ends the process with success. */
Context open_context(te_artifact *artifact, const int64_t *sizes, size_t num_sizes);
void close_context(Context *context);

void *find_tensor(const Context *context, const char *name);
void run(const Context *context, const char *entry);

/* Zeroed host memory. */
void *allocate(size_t bytes);

/* Drops the low bits. */
uint16_t to_bf16(float value);
float from_bf16(uint16_t half);

/* Sixteen bits of a fixed sequence. */
uint32_t draw_bits(void);

#endif /* CONSUMER_SUPPORT_H */
