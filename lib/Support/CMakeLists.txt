te_library(TeSupport SOURCES Files.cpp Text.cpp LINK MLIRSupport)
