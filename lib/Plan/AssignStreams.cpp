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

/// The latest command that `index`, which may be one past the last, does not follow but has to. A
/// command on a side stream follows those before it on stream 0, so its place says when it starts.
Operation *findUnawaited(const plan::StreamOrder &order, int64_t index) {
  ArrayRef<Operation *> commands = order.getCommands();
  for (int64_t earlier : llvm::reverse(llvm::seq(index)))
    if (!order.precedes(earlier, index) &&
        (index == std::ssize(commands) || plan::getStream(commands[earlier]) == 0 ||
         plan::dependOnEachOther(commands[earlier], commands[index])))
      return commands[earlier];
  return nullptr;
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
  int64_t end = std::ssize(order.getCommands());
  for (int64_t index = 0; index <= end;) {
    Operation *awaited = findUnawaited(order, index);
    if (!awaited && order.followsCaller(index)) {
      ++index;
      continue;
    }
    Value event = signalAfter(entry, awaited);
    OpBuilder builder = OpBuilder::atBlockEnd(entry.getBody());
    Operation *command = index < end ? order.getCommands()[index] : nullptr;
    if (command)
      builder.setInsertionPoint(command);
    plan::WaitOp::create(builder, event.getLoc(), event, command ? plan::getStream(command) : 0);
    order = plan::StreamOrder(entry);
  }
}

void spareMultiprocessors(plan::EntryOp entry, int64_t count, bool always) {
  plan::StreamOrder order(entry);
  ArrayRef<Operation *> commands = order.getCommands();
  for (int64_t index : llvm::seq(std::ssize(commands))) {
    auto isInFlight = [&](int64_t other) {
      return isa<plan::CollectiveOp>(commands[other]) && order.mayOverlap(index, other);
    };
    if (isa<plan::LaunchOp, plan::GemmOp>(commands[index]) &&
        (always || llvm::any_of(llvm::seq(std::ssize(commands)), isInFlight)))
      commands[index]->setAttr(plan::kSpareSmsAttr, Builder(entry).getI64IntegerAttr(count));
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
