find_package(GTest REQUIRED)

add_executable(te-runtime-test ArtifactTest.cpp CompilerTest.cpp ExecutorTest.cpp GemmStepsTest.cpp
                               GpuTest.cpp LibrariesTest.cpp LoadedProgram.cpp RanksTest.cpp
                               Support.cpp)
target_link_libraries(te-runtime-test PRIVATE TeMlir::compiler TeMlir::runtime TeCudaDriver
                                              TeRuntimeCore GTest::gmock_main)
add_test(NAME runtime COMMAND te-runtime-test)
set_tests_properties(runtime PROPERTIES ENVIRONMENT XDG_CACHE_HOME=${PROJECT_BINARY_DIR}/test/cache)
