te_executable(te-run SOURCES main.cpp LINK TeRunner)
