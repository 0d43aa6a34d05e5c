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
void separateCommunication(ArrayRef<plan::CollectiveOp> collectives) {
  if (llvm::any_of(collectives, [](plan::CollectiveOp op) { return op.getOverlapped(); }))
    for (plan::CollectiveOp collective : collectives)
      plan::setStream(collective, plan::kCommunicationStream);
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
  if (order.isSequential())
    return;
  ArrayRef<Operation *> commands = order.getCommands();
  plan::HazardTracker hazards;
  plan::PerStream latest = plan::kNoCommands;
  for (int64_t index : llvm::seq_inclusive<int64_t>(0, std::ssize(commands))) {
    // The end of the entry follows everything. A command on a side stream follows those before it
    // on stream 0, so its place says when it starts.
    Operation *command = index < std::ssize(commands) ? commands[index] : nullptr;
    plan::PerStream needed = command ? hazards.add(command) : latest;
    needed[0] = latest[0];
    int64_t stream = command ? plan::getStream(command) : 0;
    if (int64_t previous = std::exchange(latest[stream], index); previous >= 0)
      order.addWait(index, previous);

    for (int64_t awaited = 0;
         (awaited = order.findUnfinished(needed, index)) >= 0 || !order.followsCaller(index);) {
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
  std::array<SmallVector<int64_t, 0>, plan::kStreams> collectives;
  for (auto [index, command] : llvm::enumerate(commands))
    if (isa<plan::CollectiveOp>(command))
      collectives[plan::getStream(command)].push_back(int64_t(index));
  for (int64_t index : llvm::seq(std::ssize(commands))) {
    // If any of a stream's collectives may run beside a command, one of the two nearest may.
    auto runsBeside = [&](ArrayRef<int64_t> own) {
      const int64_t *next = llvm::lower_bound(own, index);
      return (next != own.end() && !order.precedes(index, *next)) ||
             (next != own.begin() && !order.precedes(next[-1], index));
    };
    if (isa<plan::LaunchOp, plan::GemmOp>(commands[index]) &&
        (always || llvm::any_of(collectives, runsBeside)))
      commands[index]->setAttr(plan::kSpareSmsAttr, Builder(entry).getI64IntegerAttr(count));
  }
}

struct AssignStreamsPass : te::impl::AssignStreamsPassBase<AssignStreamsPass> {
  using Base::Base;

  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    ProgramDims dims(getOperation());
    for (auto entry : getOperation().getOps<plan::EntryOp>()) {
      auto collectives = llvm::to_vector(entry.getOps<plan::CollectiveOp>());
      separateCommunication(collectives);
      useSideStreams(entry, symbols, dims);
      insertEvents(entry);
      if (ncclSms > 0 && (ncclSmsAlways || !collectives.empty()))
        spareMultiprocessors(entry, ncclSms, ncclSmsAlways);
    }
  }
};

} // namespace
