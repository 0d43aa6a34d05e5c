# te_export_c_api(TARGET NAME INCLUDE_DIR) makes the shared library TARGET export its te_* symbols
# alone, and makes it known as TeMlir::NAME.
function(te_export_c_api target name include_dir)
  set(script ${PROJECT_SOURCE_DIR}/cmake/TeExports.map)
  target_link_options(${target} PRIVATE LINKER:--version-script=${script} LINKER:--no-undefined)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${include_dir}>
                                              $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name} LINK_DEPENDS ${script}
                        VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
  add_library(TeMlir::${name} ALIAS ${target})
endfunction()
