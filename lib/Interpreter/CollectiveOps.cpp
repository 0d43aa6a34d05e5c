#include "CollectiveOps.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using llvm::Error;

static Held getHeld(const Frame &frame, Value value) {
  return {frame.get(value), frame.getScales(value)};
}

Peers interpreter::findLocalPeers(Operation &op, ArrayRef<Frame> frames, const RankGrid &grid,
                                  int64_t worldRank) {
  Peers peers{grid.getRank(worldRank, getRanks(&op))};
  if (!isCollective(&op))
    return peers;
  for (Value operand : op.getOperands()) {
    std::vector<Held> &held = peers.operands.emplace_back();
    for (int64_t member : grid.getMembers(worldRank, getRanks(&op)))
      held.push_back(getHeld(frames[member], operand));
  }
  return peers;
}

/// What each rank holds in the place of `own`.
static llvm::Expected<std::vector<Held>> gather(const Held &own, RankGroupAttr group,
                                                Communicator &communicator) {
  Tensor whole = Tensor::fromFloats(DataType::F32, {}, own.scales.whole);
  Bytes message(own.tensor.getBytes().vec());
  llvm::append_range(message, whole.getBytes());
  if (own.scales.blocks)
    llvm::append_range(message, own.scales.blocks->getBytes());
  Bytes messages(message.size() * group.getSize());
  if (Error error = communicator.allGather(group, message, messages))
    return error;

  ArrayRef<std::byte> unread = messages;
  auto read = [&](const Tensor &like) {
    Tensor tensor(like.getType(), like.getShape(), unread.take_front(like.getBytes().size()).vec());
    unread = unread.drop_front(like.getBytes().size());
    return tensor;
  };
  std::vector<Held> all;
  while (!unread.empty()) {
    Held &held = all.emplace_back(Held{read(own.tensor)});
    held.scales.whole = read(whole).toFloats();
    if (own.scales.blocks)
      held.scales.blocks = read(*own.scales.blocks);
  }
  return all;
}

llvm::Expected<Peers> interpreter::findRemotePeers(Operation &op, const Frame &frame,
                                                   Communicator &communicator) {
  Peers peers;
  if (Error error = communicator.getRank(getRanks(&op)).moveInto(peers.rank))
    return error;
  if (!isCollective(&op))
    return peers;
  for (Value operand : op.getOperands())
    if (Error error = gather(getHeld(frame, operand), getRanks(&op), communicator)
                          .moveInto(peers.operands.emplace_back()))
      return error;
  return peers;
}

static int64_t advance(int64_t rank, int64_t shift, RankGroupAttr group) {
  return llvm::mod(rank + shift % group.getSize(), group.getSize());
}

static Held getChunk(const Held &whole, int64_t index, RankGroupAttr group) {
  auto cut = [&](const Tensor &tensor) {
    int64_t length = tensor.getShape().front() / group.getSize();
    return tensor.slice(0, index * length, length);
  };
  Held chunk{cut(whole.tensor), {whole.scales.whole}};
  if (whole.scales.blocks)
    chunk.scales.blocks = cut(*whole.scales.blocks);
  return chunk;
}

/// Sets the result of `op` to `chunks`, one after the other.
static Error join(Operation *op, Frame &frame, ArrayRef<Held> chunks) {
  std::vector<Tensor> tensors, blocks;
  Scales scales{chunks.front().scales.whole};
  for (auto [index, chunk] : llvm::enumerate(chunks)) {
    if (chunk.scales.whole != scales.whole)
      return refuse(op,
                    "chunk {0} has another scale or amax than chunk 0; reduce the amax over the "
                    "group before the cast, and give all ranks the same scaling state",
                    index);
    tensors.push_back(chunk.tensor);
    if (chunk.scales.blocks)
      blocks.push_back(*chunk.scales.blocks);
  }
  if (!blocks.empty())
    scales.blocks = Tensor::concat(blocks, 0);
  frame.set(op->getResult(0), Tensor::concat(tensors, 0), scales);
  return Error::success();
}

/// What each rank holds for this one.
static std::vector<Held> getOwnChunks(const Peers &peers, RankGroupAttr group) {
  std::vector<Held> chunks;
  for (const Held &whole : peers.operands.front())
    chunks.push_back(getChunk(whole, peers.rank, group));
  return chunks;
}

static Floats reduce(ArrayRef<Held> terms, Reduction kind) {
  Floats result = terms.front().tensor.toFloats();
  for (const Held &held : terms.drop_front())
    for (auto [total, term] : llvm::zip_equal(result, held.tensor.toFloats()))
      total = kind == Reduction::Sum ? total + term : std::fmax(total, term);
  return result;
}

Error interpreter::evaluate(AllGatherOp op, Frame &frame, const Peers &peers) {
  return join(op, frame, peers.operands.front());
}

Error interpreter::evaluate(AllToAllOp op, Frame &frame, const Peers &peers) {
  return join(op, frame, getOwnChunks(peers, op.getRanks()));
}

/// The rows that `counts` give the chunk of `rank`, which has so much `room`.
static int64_t countRows(const Held &counts, int64_t rank, RankGroupAttr group, int64_t room) {
  int64_t rows = 0;
  for (int64_t count : getChunk(counts, rank, group).tensor.toIntegers())
    rows += std::max<int64_t>(count, 0);
  return std::min(rows, room);
}

Error interpreter::evaluate(AllToAllVOp op, Frame &frame, const Peers &peers) {
  std::vector<Held> chunks = getOwnChunks(peers, op.getRanks());
  for (auto [sender, chunk] : llvm::enumerate(chunks)) {
    int64_t room = chunk.tensor.getRows();
    int64_t sent = countRows(peers.operands[1][sender], peers.rank, op.getRanks(), room);
    int64_t awaited =
        countRows(peers.operands[2][peers.rank], int64_t(sender), op.getRanks(), room);
    if (sent != awaited)
      return refuse(op, "rank {0} sends {1} rows to rank {2}, which awaits {3}", sender, sent,
                    peers.rank, awaited);
    Bytes bytes = chunk.tensor.getBytes().vec();
    std::fill(bytes.begin() + std::ssize(bytes) / room * sent, bytes.end(), std::byte(0));
    chunk.tensor = Tensor(chunk.tensor.getType(), chunk.tensor.getShape(), std::move(bytes));
  }
  return join(op, frame, chunks);
}

Error interpreter::evaluate(AllReduceOp op, Frame &frame, const Peers &peers) {
  frame.setFloats(op, reduce(peers.operands.front(), op.getKind()));
  return Error::success();
}

Error interpreter::evaluate(ReduceScatterOp op, Frame &frame, const Peers &peers) {
  frame.setFloats(op, reduce(getOwnChunks(peers, op.getRanks()), Reduction::Sum));
  return Error::success();
}

Error interpreter::evaluate(RingExchangeOp op, Frame &frame, const Peers &peers) {
  for (auto [result, shift, inputs] :
       llvm::zip_equal(op.getOutputs(), op.getShifts(), peers.operands)) {
    const Held &arrived = inputs[advance(peers.rank, shift, op.getRanks())];
    frame.set(result, arrived.tensor, arrived.scales);
  }
  return Error::success();
}

Error interpreter::evaluate(ChunkOp op, Frame &frame, const Peers &peers) {
  int64_t index = advance(peers.rank, int64_t(op.getShift()), op.getRanks());
  Held chunk = getChunk(getHeld(frame, op.getInput()), index, op.getRanks());
  frame.set(op, chunk.tensor, chunk.scales);
  return Error::success();
}

Error interpreter::evaluate(AssembleOp op, Frame &frame, const Peers &peers) {
  std::vector<Held> chunks;
  for (int64_t index : llvm::seq(op.getRanks().getSize()))
    chunks.push_back(getHeld(frame, op.getInputs()[advance(index, -peers.rank, op.getRanks())]));
  return join(op, frame, chunks);
}

void interpreter::evaluate(WaitOp op, Frame &frame) {
  frame.set(op, frame.get(op.getInput()), frame.getScales(op.getInput()));
}

void interpreter::evaluate(FanOutOp op, Frame &frame) { frame.set(op, frame.get(op.getInput())); }

void interpreter::evaluate(SplitSeedOp op, Frame &frame) {
  std::vector<int64_t> seed = frame.get(op.getSeed()).toIntegers(), seeds;
  for (uint64_t index : llvm::seq<uint64_t>(getColumns(op.getType()) / 2))
    llvm::append_values(seeds, int64_t(uint64_t(seed[0]) * SplitSeedOp::kMultiplier + index + 1),
                        seed[1]);
  frame.setIntegers(op, seeds);
}
