#include "Launcher.h"

#include "Errors.h"
#include "te/Support/Files.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/xxhash.h"

#include <random>
#include <thread>
#include <unistd.h>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::runner;
namespace fs = llvm::sys::fs;

namespace {

/// The names of one launcher's environment variables.
struct Variables {
  const char *rank, *localRank, *size;
  /// Together they tell its job from others that run at the same time.
  std::array<const char *, 3> job;
};

constexpr Variables kLaunchers[] = {
    {"RANK", "LOCAL_RANK", "WORLD_SIZE", {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"}},
    {"OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_SIZE",
     {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID"}}};

StringRef getVariable(const char *name) {
  const char *value = std::getenv(name);
  return value ? value : "";
}

llvm::Error readNumber(const char *name, int64_t end, int64_t &number) {
  if (getVariable(name).getAsInteger(10, number) || number < 0 || number >= end)
    return fail("{0} is '{1}', but must be a number from 0 to {2}", name, getVariable(name),
                end - 1);
  return llvm::Error::success();
}

std::string drawName() {
  std::random_device device;
  return llvm::utohexstr(uint64_t{device()} << 32 | device());
}

std::optional<std::string> tryReading(const std::string &path) {
  auto file = llvm::MemoryBuffer::getFile(path);
  return file ? std::optional((*file)->getBuffer().str()) : std::nullopt;
}

/// What cannot be removed is litter, and no reason to stop.
void discard(const std::string &path) { std::ignore = fs::remove(path); }

} // namespace

llvm::Expected<Launcher> Launcher::join(int64_t ranks, const PeerOptions &options) {
  const auto *names = llvm::find_if(
      kLaunchers, [](const Variables &each) { return !getVariable(each.size).empty(); });
  if (names == std::end(kLaunchers))
    return fail(
        "the program has {0} ranks: start a process for each with `torchrun --no-python "
        "--nproc-per-node {0} te-run ...` or `mpirun -n {0} te-run ...`, interpret them all "
        "with --device cpu, or time one with --alone",
        ranks);
  if (getVariable(names->size) != std::to_string(ranks))
    return fail("the program has {0} ranks, but {1} is {2}", ranks, names->size,
                getVariable(names->size));

  Launcher launcher;
  launcher.ranks = ranks;
  launcher.timeout = std::chrono::duration<double>(options.timeout);
  if (llvm::Error error = readNumber(names->rank, ranks, launcher.rank))
    return error;
  if (llvm::Error error = readNumber(names->localRank, ranks, launcher.localRank))
    return error;
  if (llvm::Error error = launcher.prepareFolder(options.rendezvous))
    return error;
  std::string job =
      llvm::utohexstr(llvm::xxh3_64bits(llvm::join(llvm::map_range(names->job, getVariable), "/")));
  if (llvm::Error error = launcher.rank == 0 ? launcher.nameRun(job) : launcher.askForRunName(job))
    return error;
  return launcher;
}

llvm::Error Launcher::prepareFolder(StringRef chosen) {
  SmallString<64> path(chosen);
  if (chosen.empty()) {
    llvm::sys::path::system_temp_directory(/*erasedOnReboot=*/true, path);
    llvm::sys::path::append(path, "te-run-" + Twine(getuid()));
  }
  folder = path.str();
  if (std::error_code error = fs::create_directories(folder, true, fs::owner_all))
    return fail("cannot create {0}: {1}", folder, error.message());
  fs::file_status status;
  if (chosen.empty() && (fs::status(folder, status, false) || status.getUser() != getuid()))
    return fail("{0} belongs to another user; name a folder with --rendezvous", folder);
  return llvm::Error::success();
}

// A run that was killed may have left files under the job's name. So each rank asks for an answer
// under a name that it has just drawn, and withdraws the question when it has that.
llvm::Error Launcher::askForRunName(StringRef job) {
  std::string question = getPath(job + "." + Twine(rank)), answer = drawName();
  if (llvm::Error error = writeFile(question, answer))
    return error;
  llvm::Error error = receive(0, getPath(answer)).moveInto(runName);
  discard(question);
  return error;
}

llvm::Error Launcher::nameRun(StringRef job) {
  runName = drawName();
  for (int64_t peer : llvm::seq<int64_t>(1, ranks)) {
    std::string answered;
    auto serve = [&]() -> llvm::Expected<bool> {
      std::optional<std::string> asked = tryReading(getPath(job + "." + Twine(peer)));
      if (!asked)
        return !answered.empty();
      if (*asked == answered || !llvm::all_of(*asked, llvm::isHexDigit))
        return false;
      if (!answered.empty())
        discard(getPath(answered));
      answered = *asked;
      if (llvm::Error error = writeFile(getPath(answered), runName))
        return error;
      return false;
    };
    if (llvm::Error error = poll(peer, serve))
      return error;
  }
  return llvm::Error::success();
}

llvm::Error Launcher::poll(int64_t peer, function_ref<llvm::Expected<bool>()> attempt) const {
  auto start = std::chrono::steady_clock::now();
  while (std::chrono::steady_clock::now() - start < timeout) {
    llvm::Expected<bool> done = attempt();
    if (!done || *done)
      return done.takeError();
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return fail("rank {0} of {1} has lost a peer (no word from rank {2} in {3} within {4:f1} s)",
              rank, ranks, peer, folder, timeout.count());
}

llvm::Expected<std::string> Launcher::receive(int64_t peer, const std::string &path) const {
  std::optional<std::string> message;
  if (llvm::Error error = poll(peer, [&]() -> llvm::Expected<bool> {
        message = tryReading(path);
        return message.has_value();
      }))
    return error;
  discard(path);
  return std::move(message).value_or("");
}

llvm::Expected<std::vector<std::string>> Launcher::gather(StringRef message) {
  auto getName = [&, number = messages++](int64_t from, int64_t to) {
    return getPath(llvm::formatv("{0}.{1}.{2}.{3}", runName, number, from, to));
  };
  // The message is stored once, with a link for each reader.
  std::string own = getName(rank, rank);
  if (llvm::Error error = writeFile(own, message))
    return error;
  for (int64_t peer : llvm::seq(ranks))
    if (std::error_code error =
            peer == rank ? std::error_code() : fs::create_hard_link(own, getName(rank, peer)))
      return fail("cannot link to {0}: {1}", own, error.message());

  std::vector<std::string> all(ranks);
  for (int64_t peer : llvm::seq(ranks))
    if (llvm::Error error = receive(peer, getName(peer, rank)).moveInto(all[peer]))
      return error;
  return all;
}
