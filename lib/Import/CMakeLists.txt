te_library(TeImport
  SOURCES BlockBuilder.cpp Cache.cpp Config.cpp Documents.cpp EntryBuilder.cpp Families.cpp
          HuggingFace.cpp Losses.cpp ModelBuilder.cpp Models.cpp Optimizer.cpp Rope.cpp
          StochasticRounding.cpp
  LINK TeDialect TeSupport)
