add_library(te_compiler SHARED Compiler.cpp)
target_link_libraries(te_compiler PRIVATE TeDriver)
target_precompile_headers(te_compiler REUSE_FROM TePrecompiled)
# The precompiled header is built without the te_compiler_EXPORTS macro.
set_target_properties(te_compiler PROPERTIES DEFINE_SYMBOL "")
te_export_c_api(te_compiler compiler ${PROJECT_SOURCE_DIR}/include)
