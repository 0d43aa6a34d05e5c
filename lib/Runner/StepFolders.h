// The folder of --checkpoints, in which a folder for a step appears whole or not at all.

#ifndef TE_LIB_RUNNER_STEPFOLDERS_H
#define TE_LIB_RUNNER_STEPFOLDERS_H

#include "mlir/Support/LLVM.h"
#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"

#include <set>

namespace mlir::te::runner {

class StepFolders {
public:
  /// Creates the folder, keeps other runs out of it, and removes what a killed run left half done.
  static llvm::Expected<StepFolders> open(StringRef root);

  std::optional<int64_t> getLast() const;
  std::string getPath(int64_t step) const;

  /// `fill` writes into the folder that it is given, which then gets the name of `step`.
  llvm::Error add(int64_t step, function_ref<llvm::Error(StringRef folder)> fill);

  /// Deletes all but the last `count`.
  llvm::Error keepLast(int64_t count);

private:
  std::string getPartialPath() const { return root + "/.partial"; }

  std::string root;
  std::set<int64_t> steps;
  /// The lock ends when this is closed, also by a kill.
  std::unique_ptr<llvm::raw_fd_ostream> lock;
};

/// Creates a file, and returns once the disk has what `write` wrote.
llvm::Error writeDurably(const Twine &path, function_ref<void(raw_ostream &)> write);

} // namespace mlir::te::runner

#endif // TE_LIB_RUNNER_STEPFOLDERS_H
