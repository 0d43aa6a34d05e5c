#include "Queues.h"

#include "runtime/core/Error.h"
#include "te/Interpreter/Tensor.h"

#include <cmath>
#include <cstring>

namespace te::host {
namespace {

namespace interpreter = mlir::te::interpreter;
using Devices = std::span<SimulatedDevice *const>;
using interpreter::Bytes;

/// The devices that form `group` with `device`, in the order of their ranks in it.
std::vector<SimulatedDevice *> getMembers(const format::Program &program, Devices devices,
                                          const SimulatedDevice &device, uint32_t group) {
  std::vector<SimulatedDevice *> members(program.groups()->Get(group)->ranks());
  for (SimulatedDevice *other : devices) {
    bool agrees = true;
    for (uint32_t axis = 0; axis < program.groups()->size(); ++axis)
      agrees &= axis == group || other->getRank(axis) == device.getRank(axis);
    if (agrees)
      members[other->getRank(group)] = other;
  }
  return members;
}

/// As NCCL's ring does, it rounds after each step.
Bytes reduce(const format::Transfer &transfer, std::span<const Bytes> chunks, bool takesMaximum) {
  using interpreter::DataType;
  DataType type = transfer.type() == format::DataType::F32   ? DataType::F32
                  : transfer.type() == format::DataType::F16 ? DataType::F16
                                                             : DataType::BF16;
  int64_t count = transfer.bytes() / format::getBytes(transfer.type(), 1);
  interpreter::Tensor total(type, {count}, chunks.front());
  for (const Bytes &chunk : chunks.subspan(1)) {
    interpreter::Floats values = total.toFloats();
    for (auto [value, other] :
         llvm::zip_equal(values, interpreter::Tensor(type, {count}, chunk).toFloats()))
      value = takesMaximum ? std::fmax(value, other) : value + other;
    total = interpreter::Tensor::fromFloats(type, {count}, values);
  }
  return total.getBytes().vec();
}

/// What rank `own` of `members` finds in its target.
Bytes receive(format::Pattern pattern, const format::Transfer &transfer, Devices members,
              int64_t own) {
  using enum format::Pattern;
  const int64_t bytes = transfer.bytes(), ranks = std::ssize(members);
  if (pattern == Exchange)
    return members[(own + transfer.shift()) % ranks]->read(*transfer.source(), 0, bytes);
  const int64_t offset = format::countChunks(pattern, ranks).source > 1 ? own * bytes : 0;
  std::vector<Bytes> chunks;
  for (SimulatedDevice *member : members)
    chunks.push_back(member->read(*transfer.source(), offset, bytes));
  if (pattern != AllGather && pattern != AllToAll)
    return reduce(transfer, chunks, pattern == AllReduceMax);
  Bytes joined;
  for (const Bytes &chunk : chunks)
    llvm::append_range(joined, chunk);
  return joined;
}

/// Of the chunk for `peer`, by the counts that `device` has at `address`.
int64_t countUsedBytes(const format::Collective &collective, const format::Transfer &transfer,
                       SimulatedDevice &device, const format::Address &address, int64_t peer) {
  std::vector<int32_t> counts(collective.counts_per_rank());
  const auto bytes = int64_t(std::span(counts).size_bytes());
  std::memcpy(counts.data(), device.read(address, peer * bytes, bytes).data(), bytes);
  return format::countUsedBytes(transfer, counts);
}

/// Leaves NaNs in the rows of an all-to-all that do not travel, so that any use of them shows.
void spoilUnusedRows(const format::Collective &collective, const format::Transfer &transfer,
                     Devices members, int64_t own, Bytes &received) {
  for (int64_t peer = 0; peer < std::ssize(members); ++peer) {
    const int64_t used =
        countUsedBytes(collective, transfer, *members[own], *collective.received_rows(), peer);
    if (used != countUsedBytes(collective, transfer, *members[peer], *collective.sent_rows(), own))
      runtime::fail(TE_PEER_ERROR, "ranks ", own, " and ", peer, " count different rows");
    std::fill_n(received.begin() + peer * transfer.bytes() + used, transfer.bytes() - used,
                std::byte(0xFF));
  }
}

class Drain {
public:
  Drain(const format::Program &program, Devices devices)
      : program(program), devices(devices), commands(devices.front()->getQueue()) {
    for (size_t index = 0; index < commands.size(); ++index)
      if (commands[index]->action_as_Signal())
        signals.push_back(index);
  }

  /// Runs the commands of `stream` that come before `end`.
  void advance(uint32_t stream, size_t end) {
    while (next[stream] < end) {
      const format::Command &command = *commands[next[stream]++];
      if (command.stream() != stream)
        continue;
      if (const format::Wait *wait = command.action_as_Wait())
        advance(commands[signals[wait->event()]]->stream(), signals[wait->event()]);
      else if (!format::isEvent(command))
        runtime::withContext([&] { run(command); }, "command '", command.label()->c_str(), "'");
    }
  }

private:
  void run(const format::Command &command) {
    const format::Collective *collective = command.action_as_Collective();
    if (!collective) {
      for (SimulatedDevice *device : devices)
        device->execute(command, device->getFrame());
      return;
    }
    for (const format::Transfer *transfer : *collective->transfers()) {
      std::vector<Bytes> received;
      for (SimulatedDevice *device : devices) {
        const std::vector members = getMembers(program, devices, *device, collective->group());
        const int64_t own = device->getRank(collective->group());
        received.push_back(receive(collective->pattern(), *transfer, members, own));
        if (collective->sent_rows())
          spoilUnusedRows(*collective, *transfer, members, own, received.back());
      }
      for (auto [device, bytes] : llvm::zip_equal(devices, received))
        device->write(*transfer->target(), bytes);
    }
  }

  const format::Program &program;
  Devices devices;
  std::span<const format::Command *const> commands;
  /// For each event, the index of its command.
  std::vector<size_t> signals;
  std::array<size_t, format::kStreams> next{};
};

} // namespace

void drainQueues(const format::Program &program, Devices devices) {
  Drain(program, devices).advance(0, devices.front()->getQueue().size());
  for (SimulatedDevice *device : devices)
    device->finishEntry();
}

} // namespace te::host
