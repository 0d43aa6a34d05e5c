te_tablegen(TeTransformsGen ${PROJECT_SOURCE_DIR}/include/te/Transforms/Passes.td
  Passes.h.inc "-gen-pass-decls -name Transforms")

te_library(TeTransforms
  SOURCES ApplyRecipe.cpp Autodiff.cpp CheckLowered.cpp CutAtAmaxes.cpp DelayedState.cpp
          ErrorFlags.cpp Fp8Results.cpp FuseCasts.cpp GradientRules.cpp Gradients.cpp
          HoistWeights.cpp JoinedStep.cpp Layers.cpp LowerDense.cpp Pipeline.cpp Ports.cpp
          PrepareInference.cpp Recompute.cpp RoundingPoints.cpp RowCodes.cpp Statistics.cpp
          Transfers.cpp
  LINK TeDialect MLIRPass MLIRTransforms
  DEPENDS TeTransformsGen)
