te_tablegen(TeAttentionPassesGen ${PROJECT_SOURCE_DIR}/include/te/Attention/Passes.td
  Passes.h.inc "-gen-pass-decls -name Attention")

te_library(TeAttentionPasses
  SOURCES Placeholder.cpp
  LINK TeDialect MLIRPass MLIRTransforms
  DEPENDS TeAttentionPassesGen)
