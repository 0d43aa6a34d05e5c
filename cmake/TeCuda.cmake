# Finds the headers of CUDA 13, cuDNN 9, its frontend and NCCL, each in the toolkit or else in
# NVIDIA's wheels, and defines the target TeCudaHeaders. Nothing links to a CUDA library: they are
# opened at run time, and TE_CUDA_LIBRARY_DIRS lists the folders that lie beside the headers.

set(roots ${CUDAToolkit_ROOT} $ENV{CUDA_HOME} $ENV{CUDA_PATH} /usr/local/cuda)
foreach(packages IN LISTS TE_SITE_PACKAGES)
  list(APPEND roots ${packages}/nvidia/cu13 ${packages}/nvidia/cudnn ${packages}/nvidia/nccl
                    ${packages})
endforeach()

# Passes over an older toolkit, so that the wheels beside it are still found.
function(te_is_cuda_13 result folder)
  foreach(header cuda.h cudnn_version.h)
    if(EXISTS ${folder}/${header})
      file(STRINGS ${folder}/${header} too_old REGEX
           "^#define (CUDA_VERSION ([0-9]|1[0-2])[0-9][0-9][0-9]|CUDNN_MAJOR [0-8])$")
      if(too_old)
        set(${result} FALSE PARENT_SCOPE)
      endif()
    endif()
  endforeach()
  if(EXISTS ${folder}/nccl.h AND header_wanted STREQUAL nccl.h)
    file(STRINGS ${folder}/nccl.h recent REGEX "ncclCommRevoke")
    if(NOT recent)
      set(${result} FALSE PARENT_SCOPE)
    endif()
  endif()
endfunction()

add_library(TeCudaHeaders INTERFACE)
set(TE_CUDA_LIBRARY_DIRS)
foreach(header cuda.h crt/host_defines.h nvrtc.h cublasLt.h nvtx3/nvToolsExt.h cudnn.h
               cudnn_frontend.h nccl.h)
  string(MAKE_C_IDENTIFIER TE_FOLDER_OF_${header} folder)
  string(TOUPPER ${folder} folder)
  set(header_wanted ${header})
  find_path(${folder} ${header} HINTS ${roots} PATH_SUFFIXES include VALIDATOR te_is_cuda_13)
  if(NOT ${folder})
    message(FATAL_ERROR "${header} of CUDA 13, cuDNN 9 or NCCL 2.28 was not found. "
                        "Run `make setup`, or set CUDAToolkit_ROOT or ${folder}.")
  endif()
  target_include_directories(TeCudaHeaders SYSTEM INTERFACE ${${folder}})
  cmake_path(GET ${folder} PARENT_PATH root)
  foreach(libraries ${root}/lib64 ${root}/lib)
    if(IS_DIRECTORY ${libraries})
      list(APPEND TE_CUDA_LIBRARY_DIRS ${libraries})
    endif()
  endforeach()
endforeach()
list(REMOVE_DUPLICATES TE_CUDA_LIBRARY_DIRS)
