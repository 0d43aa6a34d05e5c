te_library(TeImport
  SOURCES BlockBuilder.cpp Config.cpp Families.cpp HuggingFace.cpp Rope.cpp
  LINK TeDialect TeSupport)
