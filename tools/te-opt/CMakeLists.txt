te_executable(te-opt SOURCES main.cpp LINK TeDriver MLIROptLib)
