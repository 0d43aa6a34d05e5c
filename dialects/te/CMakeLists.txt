te_tablegen(TeAttributesGen Attributes.td
  Dialect.h.inc "-gen-dialect-decls -dialect=te" Dialect.cpp.inc "-gen-dialect-defs -dialect=te"
  Enums.h.inc -gen-enum-decls Enums.cpp.inc -gen-enum-defs
  Attributes.h.inc "-gen-attrdef-decls -attrdefs-dialect=te"
  Attributes.cpp.inc "-gen-attrdef-defs -attrdefs-dialect=te")
te_tablegen(TeTypesGen Types.td
  Types.h.inc "-gen-typedef-decls -typedefs-dialect=te"
  Types.cpp.inc "-gen-typedef-defs -typedefs-dialect=te")
te_tablegen(TeInterfacesGen Interfaces.td
  Interfaces.h.inc -gen-op-interface-decls Interfaces.cpp.inc -gen-op-interface-defs)
te_tablegen(TeOpsGen Ops.td Ops.h.inc -gen-op-decls Ops.cpp.inc -gen-op-defs)
te_tablegen(TeStepOpsGen StepOps.td StepOps.h.inc -gen-op-decls StepOps.cpp.inc -gen-op-defs)

te_library(TeDialect
  SOURCES Attention.cpp Canonicalize.cpp Dialect.cpp Groups.cpp Ops.cpp Shape.cpp Signature.cpp Storage.cpp
          EntryPoints.cpp Types.cpp
          Verify.cpp VerifyDataOps.cpp VerifyExpertOps.cpp VerifyGemmOps.cpp VerifyLayerOps.cpp
          VerifyProgram.cpp VerifyScalingOps.cpp VerifyTypes.cpp
          Ranks.cpp VerifyAttentionOps.cpp
          VerifyCollectiveOps.cpp
          DimensionMapping.cpp GlobalNorm.cpp MapOp.cpp Primitives.cpp Scalar.cpp
          Decompose/Activations.cpp Decompose/Composites.cpp Decompose/CrossEntropy.cpp
          Decompose/Norms.cpp Decompose/RingAttention.cpp
  LINK TeSupport MLIRIR MLIRArithDialect MLIRFuncDialect MLIRInferTypeOpInterface MLIRMathDialect
       MLIRSideEffectInterfaces
  DEPENDS TeAttributesGen TeTypesGen TeInterfacesGen TeOpsGen TeStepOpsGen)
