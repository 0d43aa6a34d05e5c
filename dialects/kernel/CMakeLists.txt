# The ops also see the enumerations of te, which are generated there.
te_tablegen(TeKernelEnumsGen Base.td Enums.h.inc -gen-enum-decls Enums.cpp.inc -gen-enum-defs)
te_tablegen(TeKernelOpsGen Ops.td
  Dialect.h.inc "-gen-dialect-decls -dialect=te_kernel"
  Dialect.cpp.inc "-gen-dialect-defs -dialect=te_kernel"
  Attributes.h.inc "-gen-attrdef-decls -attrdefs-dialect=te_kernel"
  Attributes.cpp.inc "-gen-attrdef-defs -attrdefs-dialect=te_kernel"
  Types.h.inc "-gen-typedef-decls -typedefs-dialect=te_kernel"
  Types.cpp.inc "-gen-typedef-defs -typedefs-dialect=te_kernel"
  Ops.h.inc -gen-op-decls Ops.cpp.inc -gen-op-defs)

te_library(TeKernelDialect
  SOURCES BulkStores.cpp Dialect.cpp Groups.cpp Mainloop.cpp Resources.cpp ResultTypes.cpp
          ScalarCalls.cpp Verifiers.cpp
  LINK TeDialect MLIRInferTypeOpInterface
  DEPENDS TeKernelEnumsGen TeKernelOpsGen)
