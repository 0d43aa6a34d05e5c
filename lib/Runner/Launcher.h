// The processes that torchrun or mpirun has started, one for each rank.

#ifndef TE_LIB_RUNNER_LAUNCHER_H
#define TE_LIB_RUNNER_LAUNCHER_H

#include "te/Runner/Backend.h"

#include <chrono>

namespace mlir::te::runner {

/// This process's place among them, and messages to the others. Those are files in a folder that
/// all can reach, and each is removed by its reader.
class Launcher {
public:
  /// Reads the launcher's variables, and waits until all of `ranks` processes are there.
  static llvm::Expected<Launcher> join(int64_t ranks, const PeerOptions &options);

  int64_t getRank() const { return rank; }
  /// Among the processes of this machine.
  int64_t getLocalRank() const { return localRank; }

  /// The `message` of each rank. All of them call it.
  llvm::Expected<std::vector<std::string>> gather(StringRef message);

private:
  llvm::Error prepareFolder(StringRef chosen);
  llvm::Error nameRun(StringRef job);
  llvm::Error askForRunName(StringRef job);

  std::string getPath(const Twine &name) const { return (folder + "/" + name).str(); }
  /// Calls `attempt` until it succeeds, or gives up on `peer` after the time-out.
  llvm::Error poll(int64_t peer, function_ref<llvm::Expected<bool>()> attempt) const;
  llvm::Expected<std::string> receive(int64_t peer, const std::string &path) const;

  int64_t rank = 0, localRank = 0, ranks = 0;
  std::chrono::duration<double> timeout{};
  std::string folder;
  /// Starts the name of each message, and is new in each run.
  std::string runName;
  int64_t messages = 0;
};

} // namespace mlir::te::runner

#endif // TE_LIB_RUNNER_LAUNCHER_H
