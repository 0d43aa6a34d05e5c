# Compiler and linker settings shared by every target.

# Assertions stay on unless a build type says otherwise: they guard the compiler's invariants.
if(NOT CMAKE_BUILD_TYPE)
  add_compile_options(-O1)
endif()

# Contraction would make the interpreter's rounding depend on the host.
add_compile_options(-Wall -Wextra -Wno-unused-parameter -Wno-missing-field-initializers
                    -ffp-contract=off -ffunction-sections -fdata-sections)
add_link_options(-Wl,--gc-sections -Wl,--as-needed)

find_program(TE_CCACHE ccache)
if(TE_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # With a base folder, several checkouts share their objects.
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime ${TE_CCACHE})
endif()

if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:SHELL:-Xclang -fno-pch-timestamp>")
  include(CheckLinkerFlag)
  check_linker_flag(CXX -fuse-ld=lld TE_HAS_LLD)
  if(TE_HAS_LLD)
    add_link_options(-fuse-ld=lld)
  endif()
endif()
