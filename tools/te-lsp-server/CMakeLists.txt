te_executable(te-lsp-server SOURCES main.cpp LINK TeDriver MLIRLspServerLib)
