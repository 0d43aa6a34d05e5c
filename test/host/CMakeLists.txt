# Generated kernels on the CPU: a simulator of GPU threads, and te-run over it.

find_package(Boost CONFIG REQUIRED COMPONENTS context)
find_package(GTest REQUIRED)

# Only kernels are instrumented, but the sanitizers' runtime must be in the program that loads them.
set(sanitizers -fsanitize=address,alignment,signed-integer-overflow -fno-sanitize-recover=all)
set(kernel_flags -std=c++20 -O0 -g1 -fPIC -shared -fvisibility=hidden -fno-exceptions
                 -ffp-contract=off -fno-strict-aliasing ${sanitizers})
list(JOIN kernel_flags " " kernel_flags)

# Shared, so that the kernels' libraries find its functions.
add_library(TeSimulator SHARED Arithmetic.cpp AsyncUnits.cpp Threads.cpp WarpProducts.cpp)
target_link_libraries(TeSimulator PRIVATE Boost::context)

# Not built with the precompiled header, in which LLVM defines the sanitizer's calls away.
add_library(TeSanitizers OBJECT Arena.cpp SanitizerOptions.cpp)
target_link_libraries(TeSanitizers PRIVATE TeRuntimeHeaders)
target_link_options(TeSanitizers INTERFACE ${sanitizers})

add_executable(te-simulator-test SimulatorTest.cpp)
target_compile_definitions(te-simulator-test PRIVATE TE_HOST_ARCH=90)
target_compile_options(te-simulator-test PRIVATE ${sanitizers})
target_link_libraries(te-simulator-test PRIVATE TeSanitizers TeSimulator GTest::gtest_main)
add_test(NAME simulator COMMAND te-simulator-test)

file(CONFIGURE OUTPUT ${TE_GENERATED_DIR}/test/host/Toolchain.h CONTENT [[
constexpr const char *kCompiler = "@CMAKE_CXX_COMPILER@";
constexpr const char *kCompilerVersion = "@CMAKE_CXX_COMPILER_VERSION@";
constexpr const char *kFlags = "@kernel_flags@";
constexpr const char *kSourceFolder = "@CMAKE_CURRENT_SOURCE_DIR@";
constexpr const char *kCacheFolder = "@CMAKE_CURRENT_BINARY_DIR@/cache";
]] @ONLY)

te_executable(te-host-run
  SOURCES Gemm.cpp HostCompiler.cpp Queues.cpp SimulatedDevice.cpp main.cpp
  LINK TeCuda TeDriver TeInterpreter TeRunner TeRuntimeCore TeSanitizers TeSimulator ${CMAKE_DL_LIBS})

te_executable(te-faulty-run SOURCES Faulty.cpp LINK TeInterpreter TeRunner)
