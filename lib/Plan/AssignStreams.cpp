#include "te/Plan/Passes.h"

#include "SideStreams.h"
#include "dialects/plan/Streams.h"

namespace mlir::te {
#define GEN_PASS_DEF_ASSIGNSTREAMSPASS
#include "te/Plan/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;

namespace {

/// All of an entry's collectives share a stream, so that every rank runs them in one order.
void separateCommunication(plan::EntryOp entry) {
  auto collectives = entry.getOps<plan::CollectiveOp>();
  if (llvm::any_of(collectives, [](plan::CollectiveOp op) { return op.getOverlapped(); }))
    for (plan::CollectiveOp collective : collectives)
      plan::setStream(collective, plan::kCommunicationStream);
}

/// The latest command that `index`, which may be one past the last, does not follow but has to, or
/// -1. A command on a side stream follows those before it on stream 0, so its place says when it
/// starts.
int64_t findUnawaited(const plan::StreamOrder &order, int64_t index) {
  ArrayRef<Operation *> commands = order.getCommands();
  for (int64_t earlier : order.getUnfinished(index))
    if (index == std::ssize(commands) || plan::getStream(commands[earlier]) == 0 ||
        order.dependOnEachOther(earlier, index))
      return earlier;
  return -1;
}

/// The event after `command`, or without one at the start of the entry.
Value signalAfter(plan::EntryOp entry, Operation *command) {
  int64_t stream = command ? plan::getStream(command) : 0;
  Operation *next = command ? command->getNextNode() : &entry.getBody()->front();
  if (auto signal = dyn_cast_if_present<plan::SignalOp>(next);
      signal && int64_t(signal.getStream()) == stream)
    return signal;
  OpBuilder builder = OpBuilder::atBlockBegin(entry.getBody());
  if (command)
    builder.setInsertionPointAfter(command);
  return plan::SignalOp::create(builder, command ? command->getLoc() : entry.getLoc(), stream);
}

void insertEvents(plan::EntryOp entry) {
  plan::StreamOrder order(entry);
  ArrayRef<Operation *> commands = order.getCommands();
  DenseMap<int64_t, int64_t> latestOf;
  for (int64_t index : llvm::seq_inclusive<int64_t>(0, std::ssize(commands))) {
    Operation *command = index < std::ssize(commands) ? commands[index] : nullptr;
    int64_t stream = command ? plan::getStream(command) : 0;
    if (auto [latest, isFirst] = latestOf.try_emplace(stream, index); !isFirst)
      order.addWait(index, std::exchange(latest->second, index));

    for (int64_t awaited = 0;
         (awaited = findUnawaited(order, index)) >= 0 || !order.followsCaller(index);) {
      Value event = signalAfter(entry, awaited >= 0 ? commands[awaited] : nullptr);
      OpBuilder builder = command ? OpBuilder(command) : OpBuilder::atBlockEnd(entry.getBody());
      plan::WaitOp::create(builder, event.getLoc(), event, stream);
      order.addWait(index, awaited);
    }
  }
}

void spareMultiprocessors(plan::EntryOp entry, int64_t count, bool always) {
  plan::StreamOrder order(entry);
  ArrayRef<Operation *> commands = order.getCommands();
  auto spare = [&](Operation *command) {
    if (isa<plan::LaunchOp, plan::GemmOp>(command))
      command->setAttr(plan::kSpareSmsAttr, Builder(entry).getI64IntegerAttr(count));
  };
  for (auto [index, command] : llvm::enumerate(commands)) {
    if (always)
      spare(command);
    for (int64_t earlier : order.getUnfinished(int64_t(index))) {
      if (isa<plan::CollectiveOp>(commands[earlier]))
        spare(command);
      if (isa<plan::CollectiveOp>(command))
        spare(commands[earlier]);
    }
  }
}

struct AssignStreamsPass : te::impl::AssignStreamsPassBase<AssignStreamsPass> {
  using Base::Base;

  void runOnOperation() override {
    for (auto entry : getOperation().getOps<plan::EntryOp>())
      assignStreams(entry);
  }

  void assignStreams(plan::EntryOp entry) {
    separateCommunication(entry);
    useSideStreams(entry, ProgramDims(getOperation()));
    insertEvents(entry);
    if (ncclSms > 0)
      spareMultiprocessors(entry, ncclSms, ncclSmsAlways);
  }
};

} // namespace
