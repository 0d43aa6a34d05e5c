te_library(TeSupport SOURCES Files.cpp ModelFiles.cpp Remarks.cpp Text.cpp LINK MLIRIR MLIRSupport)
