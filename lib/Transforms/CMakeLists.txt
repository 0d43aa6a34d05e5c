te_tablegen(TeTransformsGen ${PROJECT_SOURCE_DIR}/include/te/Transforms/Passes.td
  Passes.h.inc "-gen-pass-decls -name Transforms")
te_tablegen(TeDifferentiableGen Autodiff/Differentiable.td
  Differentiable.h.inc -gen-op-interface-decls Differentiable.cpp.inc -gen-op-interface-defs)

te_library(TeTransforms
  SOURCES CheckLowered.cpp Decompose.cpp EntryValues.cpp ErrorFlags.cpp InlineCalls.cpp
          LowerDense.cpp Pipeline.cpp PrepareInference.cpp Segments.cpp
          Autodiff/Activity.cpp Autodiff/Autodiff.cpp Autodiff/Differentiable.cpp
          Autodiff/Gradients.cpp Autodiff/LayerRules.cpp Autodiff/MapRule.cpp
          Autodiff/PrimitiveRules.cpp Autodiff/ScalarBodies.cpp
          Autodiff/ScalarDerivatives.cpp
          Autodiff/JoinStep.cpp Autodiff/Rematerialization.cpp Autodiff/SplitStep.cpp
          Quantize/ApplyRecipe.cpp Quantize/CutAtAmaxes.cpp Quantize/DelayedState.cpp
          Quantize/Fp8Results.cpp Quantize/FuseCasts.cpp Quantize/HoistWeights.cpp
          Quantize/Layers.cpp Quantize/QuantizeAttention.cpp Quantize/RoundingPoints.cpp
          Quantize/RefreshWeights.cpp Quantize/RowCodes.cpp Quantize/Statistics.cpp
          Quantize/Transfers.cpp
  LINK TeDialect MLIRPass MLIRTransforms
  DEPENDS TeDifferentiableGen TeTransformsGen)
