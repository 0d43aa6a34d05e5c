/* libte_runtime: opens a compiled .tem artifact and runs it on the caller's CUDA stream and memory.
 *
 * An artifact is immutable and may be shared by threads. A program is used by one thread at a time.
 *
 * Later versions only add: functions, flags, enumerators, and fields at the ends of structures.
 * Structures that the library returns belong to their artifact.
 */

#ifndef TE_RUNTIME_H
#define TE_RUNTIME_H

#include <stddef.h>
#include <stdint.h>

#define TE_RUNTIME_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* Rises with each addition. A caller needs a library whose version is at least that of the header
 * that it was built with. */
#define TE_RUNTIME_VERSION 2
TE_RUNTIME_API uint32_t te_runtime_version(void);

/* Statuses */

/* Why a call failed. Calls return NULL on success; the caller destroys any other status. */
typedef struct te_status te_status;

typedef enum te_code {
  TE_OK = 0,
  TE_INVALID_ARGUMENT = 1,
  /* The file cannot be read, is damaged, or has a format version that this library does not know.
   */
  TE_INVALID_ARTIFACT = 2,
  /* This machine lacks a GPU of the artifact's target, or a CUDA library that it needs. */
  TE_UNAVAILABLE = 3,
  /* The CUDA driver, cuBLASLt, cuDNN or NCCL reported an error. */
  TE_DEVICE_ERROR = 4,
  /* The library has a bug. */
  TE_INTERNAL_ERROR = 5,
  /* Another rank has gone, does not answer, or holds a different program. */
  TE_PEER_ERROR = 6,
  /* On the GPU or the host. The call may be made again once some has been freed. */
  TE_OUT_OF_MEMORY = 7,
  /* Never a value. Here and below, it keeps room for later ones. */
  TE_CODE_MAX_ENUM = INT32_MAX
} te_code;

/* All three accept NULL. The message lives as long as the status. */
TE_RUNTIME_API te_code te_status_code(const te_status *status);
TE_RUNTIME_API const char *te_status_message(const te_status *status);
TE_RUNTIME_API void te_status_destroy(te_status *status);

/* Artifacts. None of these calls needs a GPU or a CUDA library. */

typedef struct te_artifact te_artifact;

typedef enum te_data_type {
  TE_F32 = 0,
  TE_F16 = 1,
  TE_BF16 = 2,
  TE_F8E4M3 = 3,
  TE_F8E5M2 = 4,
  TE_I32 = 5,
  TE_I64 = 6,
  TE_F8E8M0 = 7,
  /* Two elements to a byte, the first in the low bits. Shapes and pitches count elements. */
  TE_F4E2M1 = 8,
  /* One byte, which is false if it is zero. Entries write 0 or 1. Since version 2. */
  TE_BOOL = 9,
  TE_DATA_TYPE_MAX_ENUM = INT32_MAX
} te_data_type;

typedef enum te_role {
  TE_ROLE_INPUT = 0,
  TE_ROLE_PARAMETER = 1,
  TE_ROLE_OUTPUT = 2,
  TE_ROLE_OUTPUT_GRADIENT = 3,
  TE_ROLE_GRADIENT = 4,
  /* Scaling state, which the caller initializes once and entries update in place. */
  TE_ROLE_STATE = 5,
  /* Written by the entry quantize_weights, read by forward. */
  TE_ROLE_PREPARED_WEIGHT = 6,
  /* An amax or the counts of a cast, in a program compiled with --stats. */
  TE_ROLE_STATISTIC = 7,
  TE_ROLE_MAX_ENUM = INT32_MAX
} te_role;

typedef struct te_artifact_info {
  /* Such as "sm_90a". */
  const char *target;
  /* The program in the te dialect, with its recipe applied. */
  const char *ir;
  size_t num_dimensions;
  size_t num_tensors;
  size_t num_entries;
  /* The arena that carries values from one forward to its backward, at the bounds. */
  size_t saved_bytes;
  /* The arena that an entry uses while it runs. Nothing in it outlives the entry. */
  size_t workspace_bytes;
  size_t num_groups;
} te_artifact_info;

/* Ranks that run collectives together, such as "tp". Each group needs a communicator. */
typedef struct te_group_info {
  const char *name;
  int32_t ranks;
  /* The multiprocessors that GEMMs leave to NCCL, for te_communicator_create. 0 if no GEMM runs
   * beside a transfer. */
  int32_t max_blocks;
} te_group_info;

/* A size that each run chooses, from 0 to `bound`. */
typedef struct te_dimension_info {
  const char *name;
  int64_t bound;
} te_dimension_info;

/* A row-major tensor that the caller owns. It is laid out for the live sizes, not for the bounds.
 */
typedef struct te_tensor_info {
  const char *name;
  te_role role;
  te_data_type type;
  size_t rank;
  /* For each axis, its length at the bounds. */
  const int64_t *shape;
  /* For each axis, the index of the dimension that gives its length, or -1 if that is fixed. */
  const int64_t *dimensions;
  /* 0, but for quantized data: there, the elements from one padded row to the next. A row of
   * columnwise data spans all axes but the first. */
  int64_t row_pitch;
  /* At the bounds, with padding. */
  size_t bytes;
  /* What each element of a state tensor must hold before the first step. */
  float initial_value;
} te_tensor_info;

/* forward, backward, update_scales or quantize_weights. */
typedef struct te_entry_info {
  const char *name;
  /* Indices of tensors. State is in both lists. */
  size_t num_reads;
  const uint32_t *reads;
  size_t num_writes;
  const uint32_t *writes;
  size_t num_commands;
} te_entry_info;

/* Both validate the whole artifact and keep their own copy of it. */
TE_RUNTIME_API te_status *te_artifact_open_file(const char *path, te_artifact **artifact);
TE_RUNTIME_API te_status *te_artifact_open_bytes(const void *bytes, size_t size,
                                                 te_artifact **artifact);
/* Programs loaded from it stay valid. Accepts NULL. */
TE_RUNTIME_API void te_artifact_destroy(te_artifact *artifact);

/* These return NULL for an index out of range. */
TE_RUNTIME_API const te_artifact_info *te_artifact_describe(const te_artifact *artifact);
TE_RUNTIME_API const te_dimension_info *te_artifact_dimension(const te_artifact *artifact,
                                                              size_t index);
TE_RUNTIME_API const te_tensor_info *te_artifact_tensor(const te_artifact *artifact, size_t index);
TE_RUNTIME_API const te_entry_info *te_artifact_entry(const te_artifact *artifact, size_t index);
TE_RUNTIME_API const te_group_info *te_artifact_group(const te_artifact *artifact, size_t index);

TE_RUNTIME_API te_status *te_artifact_find_tensor(const te_artifact *artifact, const char *name,
                                                  size_t *index);
TE_RUNTIME_API te_status *te_artifact_find_entry(const te_artifact *artifact, const char *name,
                                                 size_t *index);

/* The bytes that a tensor needs at the live `sizes`, one for each dimension. */
TE_RUNTIME_API te_status *te_artifact_tensor_bytes(const te_artifact *artifact, size_t index,
                                                   const int64_t *sizes, size_t num_sizes,
                                                   size_t *bytes);

/* The bytes that the saved arena needs at the live `sizes`. Since version 2. */
TE_RUNTIME_API te_status *te_artifact_saved_bytes(const te_artifact *artifact, const int64_t *sizes,
                                                  size_t num_sizes, size_t *bytes);

/* Communicators. They belong to the calling thread's CUDA context, and need NCCL. */

/* This rank's place in a group. Any number of programs may share it, on one stream at a time.
 *
 * A thread watches it. If a peer dies, or an entry that uses it has not ended after
 * `timeout_seconds`, the NCCL communicator is revoked: the stream drains, what it computed is
 * undefined, and later calls give TE_PEER_ERROR. */
typedef struct te_communicator te_communicator;

enum { TE_UNIQUE_ID_BYTES = 128 };

/* One rank makes an id, and hands it to the others in any way. */
TE_RUNTIME_API te_status *te_communicator_unique_id(void *id);
/* Waits for all the ranks. NCCL takes at most `max_blocks` multiprocessors, unless that is 0. */
TE_RUNTIME_API te_status *te_communicator_create(const void *id, int32_t rank, int32_t ranks,
                                                 int32_t max_blocks, double timeout_seconds,
                                                 te_communicator **communicator);
/* Takes the caller's ncclComm_t, which the caller destroys after this and its programs. */
TE_RUNTIME_API te_status *te_communicator_wrap(void *nccl_comm, double timeout_seconds,
                                               te_communicator **communicator);
/* Fails if a peer has been lost. Call it after waiting for a stream, before trusting results. */
TE_RUNTIME_API te_status *te_communicator_check(const te_communicator *communicator);
/* For callers that enqueue work behind a run without waiting and checking first, such as an
 * optimizer's. From now on a lost peer is a fault of the CUDA context: nothing behind the broken
 * run starts, every later call of CUDA fails, and the reason is printed to stderr. Call it before
 * the first run. Since version 2. */
TE_RUNTIME_API te_status *te_communicator_make_loss_fatal(te_communicator *communicator);
/* Programs that are connected to it keep it alive. It does not wait for peers, so all ranks must
 * have finished their runs before any lets go of it. Accepts NULL. */
TE_RUNTIME_API void te_communicator_destroy(te_communicator *communicator);

/* Programs */

/* An artifact loaded into one CUDA context. */
typedef struct te_program te_program;

enum {
  /* For timing a sharded program on one GPU: it runs as rank 0 without communicators, and its
   * collectives copy its own data. The results mean nothing. */
  TE_LOAD_ALONE = 1,
  /* The caller knows that all ranks hold the same program, so te_program_connect neither sends nor
   * waits. Since version 2. */
  TE_LOAD_TRUST_PEERS = 2
};

enum {
  /* Casts add their amaxes to the delayed scaling state: set it to train, clear it to evaluate. */
  TE_RUN_RECORD = 1,
  /* Under TE_LOAD_ALONE, leaves out even those copies. */
  TE_RUN_SKIP_TRANSFERS = 2,
  /* Lets the runtime keep a CUDA graph of a run that repeats with the same pointers and sizes,
   * which takes a little device memory. Since version 2. */
  TE_RUN_REPLAY = 4
};

/* In bytes. cudaMalloc and the frameworks' allocators give both. */
enum { TE_TENSOR_ALIGNMENT = 16, TE_ARENA_ALIGNMENT = 256 };

typedef struct te_run_args {
  /* sizeof(te_run_args). Fields that a later version adds will do nothing when they are 0. */
  size_t struct_size;
  /* A cudaStream_t or CUstream of the program's context, or of a green context within that. NULL is
   * the legacy default stream: the calling thread's, if its context is on the program's device. */
  void *stream;
  /* A device pointer for each tensor of the artifact. Those that the entry neither reads nor
   * writes, and empty ones, may be NULL. */
  void *const *tensors;
  size_t num_tensors;
  /* The live size of each dimension. Backward takes the sizes that its forward took. */
  const int64_t *sizes;
  size_t num_sizes;
  /* Device memory and its length. An arena that the entry does not use may be NULL. */
  void *saved;
  size_t saved_bytes;
  void *workspace;
  size_t workspace_bytes;
  /* TE_RUN_* */
  uint32_t flags;
  /* If not NULL, called before each command is enqueued, for instance to record an event. All
   * commands then run on `stream`, one after another. */
  void (*before_command)(void *user_data, const char *label);
  void *user_data;
} te_run_args;

/* Loads into the calling thread's CUDA context, or without one into the primary context of device
 * 0, and prepares for the bounds. A green context stands for its primary one. `flags` are
 * TE_LOAD_*. */
TE_RUNTIME_API te_status *te_program_load(const te_artifact *artifact, uint32_t flags,
                                          te_program **program);
/* Waits for the device, so no stream may be capturing. Destroy graphs that captured its runs first,
 * and its context afterwards. Accepts NULL. */
TE_RUNTIME_API void te_program_destroy(te_program *program);

/* Gives the program a communicator for each of its groups, before its first run. Every rank calls
 * it, and waits for the others to check that they hold the same program. */
TE_RUNTIME_API te_status *te_program_connect(te_program *program,
                                             te_communicator *const *communicators,
                                             size_t num_communicators);

/* Makes the library descriptors for `sizes` now; otherwise the first run with them does. */
TE_RUNTIME_API te_status *te_program_prepare(te_program *program, const int64_t *sizes,
                                             size_t num_sizes);

/* Enqueues an entry on the stream. Once it has run at these sizes, it allocates no device memory
 * and never waits for the device. It can be captured in a CUDA graph. Bad arguments are refused
 * before any work starts. */
TE_RUNTIME_API te_status *te_program_run(te_program *program, size_t entry,
                                         const te_run_args *args);

/* A line for each command that runs in a slower way than was compiled, at the sizes last loaded,
 * prepared or run; "" if there is none. Valid until the next of those calls. That is a GEMM whose
 * tuned algorithm this cuBLASLt does not offer, or an attention that runs on the generic kernels.
 * If the artifact was compiled with --require-native, the latter makes those calls fail instead. */
TE_RUNTIME_API const char *te_program_fallbacks(const te_program *program);

#ifdef __cplusplus
}
#endif

#endif /* TE_RUNTIME_H */
