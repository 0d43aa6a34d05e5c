te_tablegen(TePlanPassesGen ${PROJECT_SOURCE_DIR}/include/te/Plan/Passes.td
  Passes.h.inc "-gen-pass-decls -name Plan")

te_library(TePlanPasses
  SOURCES Placeholder.cpp
  LINK TeDialect MLIRPass MLIRTransforms
  DEPENDS TePlanPassesGen)
