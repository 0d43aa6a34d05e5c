# Nothing in this folder uses LLVM.

include(TeCuda)
include(TeSharedLibrary)
find_program(TE_FLATC flatc REQUIRED)
# The headers must be those of this flatc, which need not be the system's.
cmake_path(GET TE_FLATC PARENT_PATH flatc_folder)
find_path(TE_FLATBUFFERS_INCLUDE_DIR flatbuffers/flatbuffers.h HINTS ${flatc_folder}/../include
          REQUIRED)
find_path(TE_XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

set(schema_header ${TE_GENERATED_DIR}/runtime/schema/artifact_generated.h)
add_custom_command(
  OUTPUT ${schema_header} DEPENDS schema/artifact.fbs COMMENT "Generating the artifact schema"
  COMMAND ${TE_FLATC} --cpp --cpp-std c++17 --scoped-enums --gen-object-api
          -o ${TE_GENERATED_DIR}/runtime/schema ${CMAKE_CURRENT_SOURCE_DIR}/schema/artifact.fbs)

add_library(TeRuntimeHeaders INTERFACE)
target_include_directories(TeRuntimeHeaders INTERFACE ${PROJECT_SOURCE_DIR} include)

# What the compiler and the runtime share.
add_library(TeFormat STATIC format/Format.cpp format/Libraries.cpp format/Targets.cpp
                            ${schema_header})
target_include_directories(TeFormat SYSTEM PUBLIC ${TE_GENERATED_DIR} ${TE_FLATBUFFERS_INCLUDE_DIR}
                                           PRIVATE ${TE_XXHASH_INCLUDE_DIR})
target_link_libraries(TeFormat PUBLIC TeRuntimeHeaders)

add_library(TeRuntimeCore STATIC
            core/Artifact.cpp core/Executor.cpp core/GemmSteps.cpp core/SavedLayout.cpp
            core/Sizes.cpp core/Validation.cpp)
target_link_libraries(TeRuntimeCore PUBLIC TeFormat)

add_library(TeCudaDriver STATIC cuda/Driver.cpp cuda/DynamicLibrary.cpp)
target_link_libraries(TeCudaDriver PUBLIC TeRuntimeHeaders TeCudaHeaders ${CMAKE_DL_LIBS})
# pip deletes the CUDA that it builds a wheel with, and any user may then make a folder of that name.
if(SKBUILD)
  set(definitions TE_CUDA_LIBRARY_PATH="" TE_IN_WHEEL)
else()
  list(JOIN TE_CUDA_LIBRARY_DIRS : library_path)
  set(definitions TE_CUDA_LIBRARY_PATH="${library_path}")
endif()
set_source_files_properties(cuda/DynamicLibrary.cpp PROPERTIES COMPILE_DEFINITIONS "${definitions}")

# The tuner asks it for algorithms too.
add_library(TeCublas STATIC cuda/Gemm.cpp)
target_link_libraries(TeCublas PUBLIC TeCudaDriver TeRuntimeCore)

add_library(te_runtime SHARED
            api/ArtifactApi.cpp api/CommunicatorApi.cpp api/ProgramApi.cpp api/Status.cpp
            cuda/Attention.cpp cuda/Communicator.cpp cuda/CudaBackend.cpp cuda/EntryGraph.cpp
            cuda/Kernels.cpp cuda/LibraryPlans.cpp cuda/Nccl.cpp cuda/Peers.cpp cuda/Replays.cpp
            cuda/RunScope.cpp cuda/Streams.cpp cuda/Trap.cpp)
# A thread that was left waiting inside NCCL must outlive a dlclose.
target_link_options(te_runtime PRIVATE LINKER:-z,nodelete)
target_link_libraries(te_runtime PRIVATE TeCublas TeCudaDriver TeRuntimeCore)
te_export_c_api(te_runtime runtime ${CMAKE_CURRENT_SOURCE_DIR}/include)
