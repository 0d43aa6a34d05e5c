te_library(TeTarget SOURCES Target.cpp LINK MLIRIR)
