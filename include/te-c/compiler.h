/* libte_compiler: compiles a program to the bytes of a .tem artifact, as te-compile does.
 * It needs NVRTC, but no GPU. Threads may compile at the same time.
 */

#ifndef TE_C_COMPILER_H
#define TE_C_COMPILER_H

#include <stddef.h>

#define TE_COMPILER_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* The outcome of te_compile. It owns all that the functions below return. */
typedef struct te_compilation te_compilation;

/* `source` is MLIR, or the text of a Hugging Face config.json. `name` stands for it in messages,
 * and may be NULL. `options` are words of te-compile's command line, such as {"--recipe",
 * "delayed"}. Never returns NULL: a failure is in te_compilation_error. */
TE_COMPILER_API te_compilation *te_compile(const char *source, const char *name,
                                           const char *const *options, size_t num_options);

/* Why the compilation failed, or NULL if it succeeded. */
TE_COMPILER_API const char *te_compilation_error(const te_compilation *compilation);

/* For te_artifact_open_bytes or a file. NULL and 0 after a failure. */
TE_COMPILER_API const void *te_compilation_artifact(const te_compilation *compilation);
TE_COMPILER_API size_t te_compilation_artifact_size(const te_compilation *compilation);

/* The JSON of te-compile's --report, whose remarks each have a kind, such as "emulation". NULL
 * after a failure. */
TE_COMPILER_API const char *te_compilation_report(const te_compilation *compilation);

/* Accepts NULL. */
TE_COMPILER_API void te_compilation_destroy(te_compilation *compilation);

#ifdef __cplusplus
}
#endif

#endif /* TE_C_COMPILER_H */
