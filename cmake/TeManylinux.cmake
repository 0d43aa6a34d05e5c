# With TE_LINK_SYSROOT, links what a wheel holds against the older glibc of that sysroot. Only the link
# changes: MLIR's archives are built for this system's headers, and so our objects are too.

set(TE_LINK_SYSROOT "" CACHE PATH "A sysroot with the oldest glibc that the binaries must run on")
if(NOT TE_LINK_SYSROOT)
  return()
endif()
set(libraries ${TE_LINK_SYSROOT}/usr/lib64)
if(NOT EXISTS ${libraries}/libc.so)
  message(FATAL_ERROR "TE_LINK_SYSROOT is no sysroot, since ${libraries}/libc.so does not exist.")
endif()

add_library(TeNewerGlibc OBJECT ${CMAKE_CURRENT_LIST_DIR}/NewerGlibc.cpp)
foreach(target IN LISTS TE_PROGRAMS ITEMS te_compiler te_runtime _native)
  if(TARGET ${target})
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:TeNewerGlibc>)
    # Each binary may have a libstdc++ of its own, since they meet only through C.
    target_link_options(${target} PRIVATE -B${libraries} -L${libraries}
                        LINKER:--sysroot=${TE_LINK_SYSROOT} -static-libstdc++ -pthread)
    # This system's libgcc_s needs this system's glibc, but the user's own copy will be loaded.
    target_link_options(${target} PRIVATE LINKER:--allow-shlib-undefined)
    target_link_libraries(${target} PRIVATE dl rt)
  endif()
endforeach()
