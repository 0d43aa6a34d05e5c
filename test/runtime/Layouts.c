/* What programs built against the first release rely on. Lines may be added, but never changed. */

#include "te-c/compiler.h"
#include "te/runtime.h"

#define FIELD(structure, field, type, offset)                                                      \
  _Static_assert(offsetof(structure, field) == (offset) &&                                         \
                     __builtin_types_compatible_p(__typeof__(((structure *)0)->field), type),      \
                 #structure "." #field)
#define VALUE(name, value) _Static_assert((name) == (value), #name)
#define FUNCTION(name, type)                                                                       \
  _Static_assert(__builtin_types_compatible_p(__typeof__(name), type), #name)

FIELD(te_artifact_info, target, const char *, 0);
FIELD(te_artifact_info, ir, const char *, 8);
FIELD(te_artifact_info, num_dimensions, size_t, 16);
FIELD(te_artifact_info, num_tensors, size_t, 24);
FIELD(te_artifact_info, num_entries, size_t, 32);
FIELD(te_artifact_info, saved_bytes, size_t, 40);
FIELD(te_artifact_info, workspace_bytes, size_t, 48);
FIELD(te_artifact_info, num_groups, size_t, 56);

FIELD(te_group_info, name, const char *, 0);
FIELD(te_group_info, ranks, int32_t, 8);
FIELD(te_group_info, max_blocks, int32_t, 12);

FIELD(te_dimension_info, name, const char *, 0);
FIELD(te_dimension_info, bound, int64_t, 8);

FIELD(te_tensor_info, name, const char *, 0);
FIELD(te_tensor_info, role, te_role, 8);
FIELD(te_tensor_info, type, te_data_type, 12);
FIELD(te_tensor_info, rank, size_t, 16);
FIELD(te_tensor_info, shape, const int64_t *, 24);
FIELD(te_tensor_info, dimensions, const int64_t *, 32);
FIELD(te_tensor_info, row_pitch, int64_t, 40);
FIELD(te_tensor_info, bytes, size_t, 48);
FIELD(te_tensor_info, initial_value, float, 56);

FIELD(te_entry_info, name, const char *, 0);
FIELD(te_entry_info, num_reads, size_t, 8);
FIELD(te_entry_info, reads, const uint32_t *, 16);
FIELD(te_entry_info, num_writes, size_t, 24);
FIELD(te_entry_info, writes, const uint32_t *, 32);
FIELD(te_entry_info, num_commands, size_t, 40);

FIELD(te_run_args, struct_size, size_t, 0);
FIELD(te_run_args, stream, void *, 8);
FIELD(te_run_args, tensors, void *const *, 16);
FIELD(te_run_args, num_tensors, size_t, 24);
FIELD(te_run_args, sizes, const int64_t *, 32);
FIELD(te_run_args, num_sizes, size_t, 40);
FIELD(te_run_args, saved, void *, 48);
FIELD(te_run_args, saved_bytes, size_t, 56);
FIELD(te_run_args, workspace, void *, 64);
FIELD(te_run_args, workspace_bytes, size_t, 72);
FIELD(te_run_args, flags, uint32_t, 80);
FIELD(te_run_args, before_command, void (*)(void *, const char *), 88);
FIELD(te_run_args, user_data, void *, 96);

VALUE(TE_OK, 0);
VALUE(TE_INVALID_ARGUMENT, 1);
VALUE(TE_INVALID_ARTIFACT, 2);
VALUE(TE_UNAVAILABLE, 3);
VALUE(TE_DEVICE_ERROR, 4);
VALUE(TE_INTERNAL_ERROR, 5);
VALUE(TE_PEER_ERROR, 6);
VALUE(TE_OUT_OF_MEMORY, 7);
VALUE(TE_F32, 0);
VALUE(TE_F16, 1);
VALUE(TE_BF16, 2);
VALUE(TE_F8E4M3, 3);
VALUE(TE_F8E5M2, 4);
VALUE(TE_I32, 5);
VALUE(TE_I64, 6);
VALUE(TE_F8E8M0, 7);
VALUE(TE_F4E2M1, 8);
VALUE(TE_BOOL, 9);
VALUE(TE_ROLE_INPUT, 0);
VALUE(TE_ROLE_PARAMETER, 1);
VALUE(TE_ROLE_OUTPUT, 2);
VALUE(TE_ROLE_OUTPUT_GRADIENT, 3);
VALUE(TE_ROLE_GRADIENT, 4);
VALUE(TE_ROLE_STATE, 5);
VALUE(TE_ROLE_PREPARED_WEIGHT, 6);
VALUE(TE_ROLE_STATISTIC, 7);
VALUE(TE_UNIQUE_ID_BYTES, 128);
VALUE(TE_LOAD_ALONE, 1);
VALUE(TE_RUN_RECORD, 1);
VALUE(TE_RUN_SKIP_TRANSFERS, 2);
VALUE(TE_RUN_REPLAY, 4);
VALUE(TE_TENSOR_ALIGNMENT, 16);
VALUE(TE_ARENA_ALIGNMENT, 256);

FUNCTION(te_runtime_version, uint32_t(void));
FUNCTION(te_status_code, te_code(const te_status *));
FUNCTION(te_status_message, const char *(const te_status *));
FUNCTION(te_status_destroy, void(te_status *));
FUNCTION(te_artifact_open_file, te_status *(const char *, te_artifact **));
FUNCTION(te_artifact_open_bytes, te_status *(const void *, size_t, te_artifact **));
FUNCTION(te_artifact_destroy, void(te_artifact *));
FUNCTION(te_artifact_describe, const te_artifact_info *(const te_artifact *));
FUNCTION(te_artifact_dimension, const te_dimension_info *(const te_artifact *, size_t));
FUNCTION(te_artifact_tensor, const te_tensor_info *(const te_artifact *, size_t));
FUNCTION(te_artifact_entry, const te_entry_info *(const te_artifact *, size_t));
FUNCTION(te_artifact_group, const te_group_info *(const te_artifact *, size_t));
FUNCTION(te_artifact_find_tensor, te_status *(const te_artifact *, const char *, size_t *));
FUNCTION(te_artifact_find_entry, te_status *(const te_artifact *, const char *, size_t *));
FUNCTION(te_artifact_tensor_bytes,
         te_status *(const te_artifact *, size_t, const int64_t *, size_t, size_t *));
FUNCTION(te_artifact_saved_bytes,
         te_status *(const te_artifact *, const int64_t *, size_t, size_t *));
FUNCTION(te_communicator_unique_id, te_status *(void *));
FUNCTION(te_communicator_create,
         te_status *(const void *, int32_t, int32_t, int32_t, double, te_communicator **));
FUNCTION(te_communicator_wrap, te_status *(void *, double, te_communicator **));
FUNCTION(te_communicator_check, te_status *(const te_communicator *));
FUNCTION(te_communicator_destroy, void(te_communicator *));
FUNCTION(te_program_load, te_status *(const te_artifact *, uint32_t, te_program **));
FUNCTION(te_program_destroy, void(te_program *));
FUNCTION(te_program_connect, te_status *(te_program *, te_communicator *const *, size_t));
FUNCTION(te_program_prepare, te_status *(te_program *, const int64_t *, size_t));
FUNCTION(te_program_run, te_status *(te_program *, size_t, const te_run_args *));
FUNCTION(te_program_fallbacks, const char *(const te_program *));
FUNCTION(te_compile, te_compilation *(const char *, const char *, const char *const *, size_t));
FUNCTION(te_compilation_error, const char *(const te_compilation *));
FUNCTION(te_compilation_artifact, const void *(const te_compilation *));
FUNCTION(te_compilation_artifact_size, size_t(const te_compilation *));
FUNCTION(te_compilation_report, const char *(const te_compilation *));
FUNCTION(te_compilation_destroy, void(te_compilation *));
