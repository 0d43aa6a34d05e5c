te_tablegen(TeTransformsGen ${PROJECT_SOURCE_DIR}/include/te/Transforms/Passes.td
  Passes.h.inc "-gen-pass-decls -name Transforms")

te_library(TeTransforms
  SOURCES Placeholder.cpp
  LINK TeDialect MLIRPass MLIRTransforms
  DEPENDS TeTransformsGen)
