find_package(GTest REQUIRED)

add_library(TeRuntimeTestSupport OBJECT Support.cpp)
target_link_libraries(TeRuntimeTestSupport PUBLIC TeMlir::compiler TeMlir::runtime TeFormat
                                                  GTest::gmock_main)

add_executable(te-runtime-test ArtifactTest.cpp CompilerTest.cpp ExecutorTest.cpp GemmStepsTest.cpp
                               GpuTest.cpp Layouts.c LibrariesTest.cpp LoadedProgram.cpp
                               RanksTest.cpp)
target_link_libraries(te-runtime-test PRIVATE TeRuntimeTestSupport TeCudaDriver TeRuntimeCore)
add_test(NAME runtime COMMAND te-runtime-test)
set_tests_properties(runtime PROPERTIES ENVIRONMENT XDG_CACHE_HOME=${PROJECT_BINARY_DIR}/test/cache)

add_executable(te-fake-cuda-test FakeCuda.cpp FakeCudaTest.cpp)
target_link_libraries(te-fake-cuda-test PRIVATE TeRuntimeTestSupport TeCudaHeaders)
add_test(NAME fake-cuda COMMAND te-fake-cuda-test)

foreach(version v1 v2)
  add_test(NAME schema-${version}
           COMMAND ${TE_FLATC} --cpp -o ${CMAKE_CURRENT_BINARY_DIR}/${version}
                   --conform ${PROJECT_SOURCE_DIR}/test/compatibility/artifact-${version}.fbs
                   ${PROJECT_SOURCE_DIR}/runtime/schema/artifact.fbs)
endforeach()
