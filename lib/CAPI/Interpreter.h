/* The interpreter behind the calling convention of libte_runtime, on host memory. The Python
 * bindings are built on it; it is not installed.
 */

#ifndef TE_LIB_CAPI_INTERPRETER_H
#define TE_LIB_CAPI_INTERPRETER_H

#include "te/runtime.h"

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

/* One thread at a time uses it. It owns all that the functions below return. */
typedef struct te_interpreter te_interpreter;

/* Takes what te_compile takes, and runs the training pipeline unless `as_is`. Never returns NULL: a
 * failure is in te_interpreter_error. */
te_interpreter *te_interpreter_open(const char *source, const char *name,
                                    const char *const *options, size_t num_options, bool as_is);
void te_interpreter_destroy(te_interpreter *interpreter);

/* Why the last call failed, or NULL. */
const char *te_interpreter_error(const te_interpreter *interpreter);

/* JSON with the `ir`, `saved_bytes`, `dimensions`, `tensors`, `entries` and `groups` of
 * te_artifact_info. */
const char *te_interpreter_describe(const te_interpreter *interpreter);

/* Fills `all` with the `own` bytes of each rank of a group, in order. False is a failure. */
typedef bool (*te_gather_callback)(void *user_data, const void *own, size_t own_bytes, void *all,
                                   size_t all_bytes);

/* Makes this interpreter the rank `rank` of one of the program's `groups`. A program runs only once
 * each of them is connected. */
bool te_interpreter_connect(te_interpreter *interpreter, const char *group, int64_t rank,
                            te_gather_callback gather, void *user_data);

/* As te_artifact_saved_bytes. */
bool te_interpreter_saved_bytes(te_interpreter *interpreter, const int64_t *sizes, size_t num_sizes,
                                size_t *bytes);

/* As te_program_run. It reads neither the stream nor the workspace, and demands no alignment. */
bool te_interpreter_run(te_interpreter *interpreter, size_t entry, const te_run_args *args);

#ifdef __cplusplus
}
#endif

#endif /* TE_LIB_CAPI_INTERPRETER_H */
