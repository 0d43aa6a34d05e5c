te_tablegen(TePlanPassesGen ${PROJECT_SOURCE_DIR}/include/te/Plan/Passes.td
  Passes.h.inc "-gen-pass-decls -name Plan")

te_library(TePlanPasses
  SOURCES ArenaAllocator.cpp AssignStreams.cpp ChunkLayout.cpp CopyKernel.cpp LowerCollectives.cpp
          BlockScales.cpp EntryMemory.cpp Legalize.cpp LegalizeGemms.cpp LowerToPlan.cpp
          FoldClears.cpp MergeKernels.cpp PlanMemory.cpp SideStreams.cpp
  LINK TeTarget TeFormat TeKernelPasses TePlanDialect MLIRPass MLIRTransforms
  DEPENDS TePlanPassesGen)
