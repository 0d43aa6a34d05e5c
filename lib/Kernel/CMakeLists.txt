te_tablegen(TeKernelPassesGen ${PROJECT_SOURCE_DIR}/include/te/Kernel/Passes.td
  Passes.h.inc "-gen-pass-decls -name Kernel")

te_library(TeKernelPasses
  SOURCES Placeholder.cpp
  LINK TeKernelDialect MLIRPass MLIRTransforms
  DEPENDS TeKernelPassesGen)
