# Finds MLIR, and defines te_library, te_executable and te_tablegen for code that uses it.

find_package(MLIR CONFIG HINTS /usr/lib/llvm-22/lib/cmake/mlir)
if(NOT MLIR_FOUND OR NOT LLVM_VERSION_MAJOR EQUAL 22)
  message(FATAL_ERROR "MLIR 22 was not found. Run `make setup` in a checkout, or set MLIR_DIR, or:\n"
                      "  apt-get install libmlir-22-dev llvm-22-dev mlir-22-tools")
endif()

# Debian's archives name the 150 MB libLLVM.so as a dependency; LLVMSupport is all they need.
foreach(target IN LISTS MLIR_EXPORTED_TARGETS)
  if(TARGET ${target})
    get_target_property(libraries ${target} INTERFACE_LINK_LIBRARIES)
    if(libraries)
      list(TRANSFORM libraries REPLACE "^LLVM$" "LLVMSupport")
      set_target_properties(${target} PROPERTIES INTERFACE_LINK_LIBRARIES "${libraries}")
    endif()
  endif()
endforeach()
set_target_properties(LLVMSupport PROPERTIES INTERFACE_LINK_LIBRARIES "LLVMDemangle;dl;m")
set_property(TARGET MLIRRemarkStreamer APPEND PROPERTY INTERFACE_LINK_LIBRARIES LLVMRemarks)
set_property(TARGET MLIRLspServerLib MLIRLspServerSupportLib
             APPEND PROPERTY INTERFACE_LINK_LIBRARIES LLVMSupportLSP)

set(TE_GENERATED_DIR ${PROJECT_BINARY_DIR}/generated)

add_library(TeHeaders INTERFACE)
target_include_directories(TeHeaders INTERFACE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_include_directories(TeHeaders SYSTEM INTERFACE
                           ${LLVM_INCLUDE_DIRS} ${MLIR_INCLUDE_DIRS} ${TE_GENERATED_DIR})

file(CONFIGURE OUTPUT ${TE_GENERATED_DIR}/Precompiled.cpp CONTENT "")
add_library(TePrecompiled OBJECT ${TE_GENERATED_DIR}/Precompiled.cpp)
target_link_libraries(TePrecompiled PRIVATE TeHeaders)
target_precompile_headers(TePrecompiled PRIVATE
  <llvm/ADT/TypeSwitch.h> <llvm/Support/FormatVariadic.h> <llvm/Support/JSON.h>
  <mlir/Dialect/Func/IR/FuncOps.h> <mlir/IR/Builders.h> <mlir/IR/BuiltinOps.h>
  <mlir/IR/DialectImplementation.h> <mlir/IR/IRMapping.h> <mlir/IR/PatternMatch.h>
  <mlir/Interfaces/InferTypeOpInterface.h> <mlir/Interfaces/SideEffectInterfaces.h>
  <mlir/Pass/Pass.h> <mlir/Pass/PassManager.h>)

# te_library(NAME SOURCES ... [LINK ...] [DEPENDS ...])
function(te_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LINK;DEPENDS" ${ARGN})
  add_library(${name} STATIC ${ARG_SOURCES})
  target_link_libraries(${name} PUBLIC TeHeaders ${ARG_LINK})
  target_precompile_headers(${name} REUSE_FROM TePrecompiled)
  if(ARG_DEPENDS)
    add_dependencies(${name} ${ARG_DEPENDS})
  endif()
endfunction()

# te_executable(NAME SOURCES ... [LINK ...])
function(te_executable name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LINK" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE TeHeaders ${ARG_LINK})
  # The precompiled header is built with -fPIC, and cannot be used under -fPIE.
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  target_compile_options(${name} PRIVATE -fPIC)
  target_precompile_headers(${name} REUSE_FROM TePrecompiled)
endfunction()

# te_tablegen(TARGET FILE.td [OUTPUT "FLAGS"]...) writes each OUTPUT under generated/, in the
# folder that FILE.td has in the source tree.
function(te_tablegen target source)
  cmake_path(ABSOLUTE_PATH source NORMALIZE)
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
  string(REGEX REPLACE "^include/" "" folder ${folder})
  file(MAKE_DIRECTORY ${TE_GENERATED_DIR}/${folder})
  list(TRANSFORM MLIR_INCLUDE_DIRS PREPEND -I OUTPUT_VARIABLE includes)
  set(outputs)
  while(ARGN)
    list(POP_FRONT ARGN name flags)
    separate_arguments(flags)
    set(output ${TE_GENERATED_DIR}/${folder}/${name})
    add_custom_command(
      OUTPUT ${output} DEPENDS ${source} DEPFILE ${output}.d COMMENT "Generating ${folder}/${name}"
      COMMAND ${LLVM_TOOLS_BINARY_DIR}/mlir-tblgen ${flags} ${includes} -I${PROJECT_SOURCE_DIR}
              ${source} --write-if-changed -o ${output} -d ${output}.d)
    list(APPEND outputs ${output})
  endwhile()
  add_custom_target(${target} DEPENDS ${outputs})
endfunction()
