te_executable(te-translate SOURCES main.cpp LINK TeDriver)
