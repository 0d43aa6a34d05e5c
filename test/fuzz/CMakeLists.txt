# libFuzzer harnesses. The tests replay the seeds through the ordinary libraries, which is cheap.
# `make fuzz` builds the sources under test again, with coverage and sanitizers.

if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  message(STATUS "The fuzzers are left out: libFuzzer needs Clang")
  return()
endif()

set(seeds ${CMAKE_CURRENT_BINARY_DIR}/seeds)
te_executable(te-fuzz-seeds SOURCES Seeds.cpp LINK TeDriver TeSafetensors)
set_property(SOURCE Seeds.cpp PROPERTY COMPILE_DEFINITIONS TE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
add_test(NAME fuzz-seeds COMMAND te-fuzz-seeds ${seeds})
set_tests_properties(fuzz-seeds PROPERTIES FIXTURES_SETUP seeds)
add_custom_target(fuzzers DEPENDS te-fuzz-seeds)

# te_fuzzer(NAME HARNESS LIBRARY...) instruments the harness and the sources of each LIBRARY.
function(te_fuzzer name harness)
  te_executable(te-replay-${name} SOURCES ${harness} LINK ${ARGN} MLIRIR)
  target_link_options(te-replay-${name} PRIVATE -fsanitize=fuzzer)
  add_test(NAME fuzz-${name} COMMAND te-replay-${name} -runs=0 ${seeds}/${name})
  set_tests_properties(fuzz-${name} PROPERTIES FIXTURES_REQUIRED seeds)

  set(fuzzer te-fuzz-${name})
  add_executable(${fuzzer} EXCLUDE_FROM_ALL ${harness})
  foreach(library IN LISTS ARGN)
    get_target_property(folder ${library} SOURCE_DIR)
    get_target_property(sources ${library} SOURCES)
    list(FILTER sources INCLUDE REGEX [[\.cpp$]])
    list(TRANSFORM sources PREPEND ${folder}/)
    target_sources(${fuzzer} PRIVATE ${sources})
  endforeach()
  # MLIR has no run-time types for the check of vptr.
  set(flags -fsanitize=fuzzer,address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all)
  target_compile_options(${fuzzer} PRIVATE ${flags} -g1 -UNDEBUG)
  target_link_options(${fuzzer} PRIVATE ${flags})
  target_link_libraries(${fuzzer} PRIVATE ${ARGN})
  add_dependencies(fuzzers ${fuzzer})
endfunction()

te_fuzzer(artifact ArtifactFuzzer.cpp TeRuntimeCore TeFormat)
te_fuzzer(safetensors SafetensorsFuzzer.cpp TeSafetensors TeSupport)
te_fuzzer(config ConfigFuzzer.cpp TeImport TeSupport)
te_fuzzer(model-files ModelFilesFuzzer.cpp TeTokenFile TeSupport)
