te_library(TeDriver
  SOURCES Registration.cpp
  LINK TeAttentionPasses TeKernelDialect TeKernelPasses TePlanPasses TeTransforms)
