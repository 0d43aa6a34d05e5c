# A project that uses an installed TE-MLIR. It needs neither LLVM nor the CUDA toolkit.
#
#   cmake --install build --prefix PREFIX
#   cmake -S examples/cmake-consumer -B consumer -DCMAKE_PREFIX_PATH=PREFIX
#   cmake --build consumer && consumer/consumer && consumer/train

cmake_minimum_required(VERSION 3.25)
project(Consumer LANGUAGES C)

find_package(TeMlir 0.1 REQUIRED)

add_executable(consumer main.c device.c support.c)
target_compile_features(consumer PRIVATE c_std_11)
target_link_libraries(consumer PRIVATE TeMlir::compiler TeMlir::runtime ${CMAKE_DL_LIBS})

add_executable(train train.c device.c support.c)
target_compile_features(train PRIVATE c_std_11)
target_link_libraries(train PRIVATE TeMlir::compiler TeMlir::runtime ${CMAKE_DL_LIBS})
