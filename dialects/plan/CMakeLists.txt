te_tablegen(TePlanBaseGen Base.td
  Dialect.h.inc "-gen-dialect-decls -dialect=te_plan"
  Dialect.cpp.inc "-gen-dialect-defs -dialect=te_plan"
  Types.h.inc "-gen-typedef-decls -typedefs-dialect=te_plan"
  Types.cpp.inc "-gen-typedef-defs -typedefs-dialect=te_plan"
  Enums.h.inc -gen-enum-decls Enums.cpp.inc -gen-enum-defs)
te_tablegen(TePlanOpsGen Ops.td Ops.h.inc -gen-op-decls Ops.cpp.inc -gen-op-defs)

te_library(TePlanDialect
  SOURCES Dialect.cpp Memory.cpp Streams.cpp Verifiers.cpp
  LINK TeKernelDialect
  DEPENDS TePlanBaseGen TePlanOpsGen)
