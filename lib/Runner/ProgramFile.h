// The FILE of te-run, as IR for the interpreter.

#ifndef TE_LIB_RUNNER_PROGRAMFILE_H
#define TE_LIB_RUNNER_PROGRAMFILE_H

#include "RunOptions.h"
#include "mlir/IR/OwningOpRef.h"
#include "llvm/Support/MemoryBuffer.h"

namespace mlir::te::runner {

/// A Program with the memory that it refers to.
struct ProgramFile {
  std::unique_ptr<llvm::MemoryBuffer> buffer;
  OwningOpRef<ModuleOp> module;
  Program program;
};

llvm::Expected<ProgramFile> openProgram(MLIRContext &context, const RunOptions &options);

} // namespace mlir::te::runner

#endif // TE_LIB_RUNNER_PROGRAMFILE_H
