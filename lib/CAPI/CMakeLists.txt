te_library(TeCompilerAPI SOURCES Compiler.cpp LINK TeDriver)

add_library(te_compiler SHARED $<TARGET_OBJECTS:TeCompilerAPI>)
target_link_libraries(te_compiler PRIVATE TeDriver)
te_export_c_api(te_compiler compiler ${PROJECT_SOURCE_DIR}/include)

if(TE_BUILD_PYTHON)
  te_library(TeBindingsAPI SOURCES Dialects.cpp Interpreter.cpp
             LINK MLIRCAPIIR TeCompilerAPI TeRunner)
endif()
