te_executable(te-compile SOURCES main.cpp LINK TeDriver TeRunner)
