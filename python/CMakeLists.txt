# The package te_mlir. In the build tree it is build/python/te_mlir, whose sources are links to
# those here. A wheel holds the whole installation inside the package, under _prefix/.

if(NOT SKBUILD AND NOT Python_EXECUTABLE AND EXISTS ${PROJECT_SOURCE_DIR}/.venv/bin/python)
  set(Python_EXECUTABLE ${PROJECT_SOURCE_DIR}/.venv/bin/python)
endif()
find_package(Python 3.11 COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(Python_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_package(nanobind 2.9 CONFIG)
endif()
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "The Python package needs Python 3.11 or later with its headers, and "
                      "nanobind. Run `make setup`, or set TE_BUILD_PYTHON=OFF.")
endif()

set(package ${PROJECT_BINARY_DIR}/python/te_mlir)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/native/Exports.map)

# A wheel takes the stable ABI where Python has it. It may hold its own libstdc++, and so must not
# share nanobind's C++ objects with other modules, such as JAX's.
set(abi)
if(SKBUILD)
  set(abi STABLE_ABI NB_DOMAIN te_mlir)
endif()
nanobind_add_module(_native ${abi} NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS
                    native/Ir.cpp native/Launcher.cpp native/Programs.cpp)
target_link_libraries(_native PRIVATE TeBindingsAPI TeCudaDriver te_runtime)
target_link_options(_native PRIVATE LINKER:--version-script=${exports})
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package}
                                         LINK_DEPENDS ${exports})

# JAX needs Python 3.12. Its handlers take only headers from jaxlib.
if(Python_VERSION VERSION_GREATER_EQUAL 3.12)
  find_path(TE_FOLDER_OF_XLA_FFI xla/ffi/api/collectives_api.h
            HINTS ${Python_SITELIB} ${TE_SITE_PACKAGES} PATH_SUFFIXES jaxlib/include)
  if(NOT TE_FOLDER_OF_XLA_FFI)
    message(FATAL_ERROR "The headers of jaxlib 0.11 were not found. "
                        "Run `make setup`, or set TE_FOLDER_OF_XLA_FFI.")
  endif()
  target_sources(_native PRIVATE native/Xla.cpp native/XlaPrograms.cpp)
  target_include_directories(_native SYSTEM PRIVATE ${TE_FOLDER_OF_XLA_FFI})
  target_compile_definitions(_native PRIVATE TE_WITH_XLA)
endif()

# A source that has moved leaves its link behind, which Python would still list as a module.
file(GLOB_RECURSE links ${package}/*.py ${package}/*.pyi ${package}/PKG-INFO)
foreach(link IN LISTS links)
  if(NOT EXISTS ${link})
    file(REMOVE ${link})
  endif()
endforeach()
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/te_mlir
     te_mlir/*.py te_mlir/*.pyi te_mlir/py.typed te_mlir/PKG-INFO)
foreach(source IN LISTS sources)
  cmake_path(GET source PARENT_PATH folder)
  file(MAKE_DIRECTORY ${package}/${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/te_mlir/${source} ${package}/${source} SYMBOLIC)
endforeach()

list(TRANSFORM MLIR_INCLUDE_DIRS PREPEND -I OUTPUT_VARIABLE includes)
set(generated)
function(te_python_bindings name source)
  set(output ${package}/dialects/${name})
  set(depfile ${CMAKE_CURRENT_BINARY_DIR}/${name}.d)
  add_custom_command(
    OUTPUT ${output} DEPENDS ${source} DEPFILE ${depfile} COMMENT "Generating ${name}"
    COMMAND ${LLVM_TOOLS_BINARY_DIR}/mlir-tblgen ${ARGN} ${includes} -I${PROJECT_SOURCE_DIR}
            ${source} -o ${output} -d ${depfile})
  set(generated ${generated} ${output} PARENT_SCOPE)
endfunction()
set(te_ops ${PROJECT_SOURCE_DIR}/dialects/te/Ops.td)
te_python_bindings(_te_ops_gen.py ${te_ops} -gen-python-op-bindings -bind-dialect=te)
te_python_bindings(_te_enum_gen.py ${te_ops} -gen-python-enum-bindings)
set(upstream ${MLIR_INSTALL_PREFIX}/include/mlir/Dialect)
te_python_bindings(_func_ops_gen.py ${upstream}/Func/IR/FuncOps.td
                   -gen-python-op-bindings -bind-dialect=func)
te_python_bindings(_arith_ops_gen.py ${upstream}/Arith/IR/ArithOps.td
                   -gen-python-op-bindings -bind-dialect=arith)
te_python_bindings(_arith_enum_gen.py ${upstream}/Arith/IR/ArithOps.td -gen-python-enum-bindings)
te_python_bindings(_math_ops_gen.py ${upstream}/Math/IR/MathOps.td
                   -gen-python-op-bindings -bind-dialect=math)
add_custom_target(te-python ALL DEPENDS _native ${generated})

if(SKBUILD)
  set(destination ${SKBUILD_PLATLIB_DIR}/te_mlir)
  set_target_properties(_native PROPERTIES INSTALL_RPATH $ORIGIN/_prefix/${CMAKE_INSTALL_LIBDIR})
else()
  set(destination python/te_mlir)
  set_target_properties(_native PROPERTIES INSTALL_RPATH $ORIGIN/../../${CMAKE_INSTALL_LIBDIR})
endif()
install(TARGETS _native DESTINATION ${destination})
install(DIRECTORY te_mlir/ DESTINATION ${destination} PATTERN __pycache__ EXCLUDE)
install(FILES ${generated} DESTINATION ${destination}/dialects)
