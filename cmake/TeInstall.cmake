# Installs the programs, the two C libraries and their CMake package. The result can be moved.

include(CMakePackageConfigHelpers)

set(TE_PROGRAMS te-compile te-lsp-server te-opt te-run te-translate)
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_LIBDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_BINDIR}
           OUTPUT_VARIABLE bin_to_lib)
set_target_properties(${TE_PROGRAMS} PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib})
install(TARGETS ${TE_PROGRAMS})

install(TARGETS te_compiler te_runtime EXPORT TeMlir)
install(DIRECTORY include/te-c runtime/include/te TYPE INCLUDE)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/TeMlir)
install(EXPORT TeMlir NAMESPACE TeMlir:: FILE TeMlirConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(${TE_GENERATED_DIR}/TeMlirConfigVersion.cmake
                                 COMPATIBILITY SameMajorVersion)
install(FILES ${TE_GENERATED_DIR}/TeMlirConfigVersion.cmake DESTINATION ${package_dir})

# `cmake --install --component tests` adds what a GPU machine without LLVM needs to test the rest.
if(TE_BUILD_TESTS)
  set_target_properties(te-runtime-test PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib})
  install(TARGETS te-runtime-test COMPONENT tests EXCLUDE_FROM_ALL)
endif()
