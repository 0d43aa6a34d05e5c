te_tablegen(TeKernelPassesGen ${PROJECT_SOURCE_DIR}/include/te/Kernel/Passes.td
  Passes.h.inc "-gen-pass-decls -name Kernel")

te_library(TeKernelPasses
  SOURCES CallBuilder.cpp Pipeline.cpp TuningConfig.cpp TuningKey.cpp
          Attention/AttentionCalls.cpp Attention/ChooseAttention.cpp
          Attention/FormAttentionKernels.cpp Attention/GenerateAttention.cpp Attention/Heads.cpp
          Fusion/FormKernels.cpp Fusion/Fusion.cpp Fusion/Histories.cpp Fusion/InPlace.cpp
          Fusion/MapLowering.cpp Fusion/MergeTilePrograms.cpp Fusion/Outliner.cpp
          Fusion/Partition.cpp Fusion/Recomputation.cpp Fusion/Scales.cpp Fusion/Slots.cpp
          Fusion/Tile.cpp Fusion/TileLowering.cpp Fusion/TileOps.cpp
          Gemm/GemmCost.cpp Gemm/GemmKernel.cpp Gemm/GemmRules.cpp Gemm/GemmTiling.cpp
          Gemm/GenerateGemms.cpp Gemm/MmaSyncTiling.cpp Gemm/PlainGroupedGemms.cpp
          Gemm/RingEpilogues.cpp
          Routines/DeviceCalls.cpp
          Schedule/BatchKernels.cpp Schedule/DefaultSchedules.cpp Schedule/Overrides.cpp
          Schedule/Schedule.cpp Schedule/ScheduleConstraints.cpp Schedule/ScheduleKernels.cpp
  LINK TeFormat TeKernelDialect TeTarget MLIRPass MLIRTransforms
  DEPENDS TeKernelPassesGen)
