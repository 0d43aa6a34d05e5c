te_tablegen(TeKernelPassesGen ${PROJECT_SOURCE_DIR}/include/te/Kernel/Passes.td
  Passes.h.inc "-gen-pass-decls -name Kernel")

te_library(TeKernelPasses
  SOURCES Activations.cpp BatchKernels.cpp CallBuilder.cpp Choices.cpp DefaultSchedules.cpp
          Demands.cpp Evaluator.cpp FormAttentionKernels.cpp
          FormKernels.cpp Formulas.cpp Fusion.cpp GemmCost.cpp GemmKernel.cpp GemmRules.cpp GemmTiling.cpp
          GenerateGemms.cpp MergeSections.cpp Outliner.cpp Overrides.cpp
          Partition.cpp Parts.cpp Pipeline.cpp PlainGroupedGemms.cpp Routines.cpp Scales.cpp Schedule.cpp ScheduleKernels.cpp Slots.cpp
          Tile.cpp TileOps.cpp
  LINK TeKernelDialect TeTarget MLIRPass MLIRTransforms
  DEPENDS TeKernelPassesGen)
