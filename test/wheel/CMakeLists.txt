find_package(GTest REQUIRED)

add_executable(te-newer-glibc-test NewerGlibcTest.cpp ${PROJECT_SOURCE_DIR}/cmake/NewerGlibc.cpp)
target_link_libraries(te-newer-glibc-test PRIVATE GTest::gtest_main)
add_test(NAME newer-glibc COMMAND te-newer-glibc-test)
