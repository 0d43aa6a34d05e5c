te_tablegen(TeAttentionPassesGen ${PROJECT_SOURCE_DIR}/include/te/Attention/Passes.td
  Passes.h.inc "-gen-pass-decls -name Attention")

te_library(TeAttentionPasses
  SOURCES FormAttentionKernels.cpp
  LINK TeDialect TeKernelDialect MLIRPass
  DEPENDS TeAttentionPassesGen)
