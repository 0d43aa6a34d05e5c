te_tablegen(TeTransformsGen ${PROJECT_SOURCE_DIR}/include/te/Transforms/Passes.td
  Passes.h.inc "-gen-pass-decls -name Transforms")

te_library(TeTransforms
  SOURCES CheckLowered.cpp Decompose.cpp EntryValues.cpp ErrorFlags.cpp LowerDense.cpp
          Pipeline.cpp PrepareInference.cpp
          Autodiff/Autodiff.cpp Autodiff/GradientRules.cpp Autodiff/Gradients.cpp
          Autodiff/JoinedStep.cpp Autodiff/Recompute.cpp
          Quantize/ApplyRecipe.cpp Quantize/CutAtAmaxes.cpp Quantize/DelayedState.cpp
          Quantize/Fp8Results.cpp Quantize/FuseCasts.cpp Quantize/HoistWeights.cpp
          Quantize/Layers.cpp Quantize/RoundingPoints.cpp Quantize/RowCodes.cpp
          Quantize/Statistics.cpp Quantize/Transfers.cpp
  LINK TeDialect MLIRPass MLIRTransforms
  DEPENDS TeTransformsGen)
