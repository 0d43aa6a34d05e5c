te_library(TeSupport SOURCES Files.cpp Remarks.cpp Text.cpp LINK MLIRIR MLIRSupport)
