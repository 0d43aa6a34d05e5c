te_library(TeDriver
  SOURCES ArtifactWriter.cpp Compiler.cpp DescribePlan.cpp Diagnostics.cpp Flags.cpp
          KernelCache.cpp Nvrtc.cpp Options.cpp Outputs.cpp Phases.cpp Registration.cpp Report.cpp Source.cpp
          Timeline.cpp Tuning.cpp
  LINK TeCuda TeCudaDriver TeImport TeKernelPasses TePlanPasses TeRuntimeCore
       TeShardPasses TeSupport TeTransforms MLIRParser)
set_property(SOURCE Flags.cpp Tuning.cpp
             PROPERTY COMPILE_DEFINITIONS TE_VERSION="${PROJECT_VERSION}")
