#include "runtime/cuda/Peers.h"
#include "runtime/core/Error.h"

#include <algorithm>

namespace te::runtime {

/// Of what ranks must agree on: the computation and its transfers, but not the tuning of kernels.
static uint64_t getFingerprint(const format::Program &program) {
  std::string text = program.ir()->str();
  for (const format::Entry *entry : *program.entries())
    for (const format::Command *command : *entry->commands())
      if (const format::Collective *collective = command->action_as_Collective())
        for (const format::Transfer *transfer : *collective->transfers())
          text += join(command->label()->c_str(), " ", transfer->bytes(), " ", transfer->shift());
  return format::computeChecksum({reinterpret_cast<const uint8_t *>(text.data()), text.size()});
}

void Peers::connect(std::vector<std::shared_ptr<Communicator>> given) {
  if (alone)
    fail(TE_INVALID_ARGUMENT, "a program that was loaded with TE_LOAD_ALONE takes no communicator");
  const uint32_t groups = format::getSize(program.groups());
  if (given.size() != groups)
    fail(TE_INVALID_ARGUMENT, "got ", given.size(), " communicators for a program with ", groups,
         " groups of ranks");
  for (uint32_t index = 0; index < groups; ++index) {
    const format::Group &group = *program.groups()->Get(index);
    if (given[index]->getRanks() != int64_t{group.ranks()})
      fail(TE_INVALID_ARGUMENT, "group '", group.name()->c_str(), "' has ", group.ranks(),
           " ranks, but its communicator has ", given[index]->getRanks());
    if (given[index]->getContext() != driver.getContext())
      fail(TE_INVALID_ARGUMENT, "the communicator of group '", group.name()->c_str(),
           "' was made in another CUDA context than the program");
  }
  if (!trustsPeers)
    requireSameProgram(given);
  communicators = std::move(given);
  watched.reserve(groups);
}

void Peers::requireSameProgram(std::span<const std::shared_ptr<Communicator>> given) const {
  // Every group is asked, so that no peer is left waiting for one that has already found a fault.
  const uint64_t own = getFingerprint(program);
  std::string mismatch;
  for (uint32_t index = 0; index < given.size(); ++index) {
    const std::vector<uint64_t> all = given[index]->share(own);
    const auto other = std::ranges::find_if(all, [&](uint64_t theirs) { return theirs != own; });
    if (other != all.end() && mismatch.empty())
      mismatch = join("ranks ", given[index]->getRank(), " and ", other - all.begin(),
                      " of group '", program.groups()->Get(index)->name()->c_str(), "'");
  }
  if (!mismatch.empty())
    fail(TE_PEER_ERROR, mismatch,
         " hold different programs; compile both from the same source with the same options");
}

Communicator &Peers::get(uint32_t group) const {
  if (communicators.empty())
    fail(TE_INVALID_ARGUMENT, "group '", program.groups()->Get(group)->name()->c_str(),
         "' has no communicator; call te_program_connect first");
  return *communicators[group];
}

int64_t Peers::getRank(uint32_t group) const { return alone ? 0 : get(group).getRank(); }

void Peers::beginEntry(const format::Entry &entry, const Frame &frame) {
  if (frame.skipTransfers && !alone)
    fail(TE_INVALID_ARGUMENT, "TE_RUN_SKIP_TRANSFERS needs a program loaded with TE_LOAD_ALONE");
  if (alone || format::getSize(program.groups()) == 0)
    return;
  for (const format::Command *command : *entry.commands()) {
    const format::Collective *collective = command->action_as_Collective();
    if (!collective)
      continue;
    Communicator &communicator = get(collective->group());
    if (std::ranges::count(watched, &communicator) > 0)
      continue;
    communicator.check();
    communicator.beginWatch(static_cast<CUstream>(frame.stream));
    watched.push_back(&communicator);
  }
}

void Peers::endEntry(CUstream stream) noexcept {
  for (Communicator *communicator : watched) {
    try {
      communicator->endWatch(stream);
    } catch (const Error &) { // NOLINT(bugprone-empty-catch)
      // The stream has failed, which the caller learns from its next use.
    }
  }
  watched.clear();
}

void Peers::communicate(const format::Collective &collective, const Frame &frame) {
  if (!alone)
    get(collective.group()).enqueue(collective, frame);
  else if (!frame.skipTransfers)
    mirror(collective, frame);
}

void Peers::mirror(const format::Collective &collective, const Frame &frame) const {
  const int64_t ranks = program.groups()->Get(collective.group())->ranks();
  const int64_t chunks = format::countChunks(collective.pattern(), ranks).target;
  for (const format::Transfer *transfer : *collective.transfers()) {
    const CUdeviceptr source = toDevicePointer(frame.resolve(transfer->source()));
    const CUdeviceptr target = toDevicePointer(frame.resolve(transfer->target()));
    for (int64_t chunk = 0; chunk < chunks && source != target; ++chunk)
      TE_CHECKED(driver, cuMemcpyDtoDAsync, target + chunk * transfer->bytes(), source,
                 transfer->bytes(), static_cast<CUstream>(frame.stream));
  }
}

} // namespace te::runtime
