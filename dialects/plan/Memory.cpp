// Which commands touch which buffers.

#include "dialects/plan/Streams.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::plan;

bool plan::isCommand(Operation *op) {
  return isa<ZeroOp, LaunchOp, GemmOp, AttentionOp, AttentionGradOp, CollectiveOp>(op);
}

Value plan::getMemory(Value value) {
  Operation *view = value.getDefiningOp();
  return isa_and_present<MatrixOp, ScalesOp>(view) ? view->getOperand(0) : value;
}

int64_t plan::getMemoryBytes(Value value) {
  value = getMemory(value);
  if (auto piece = value.getDefiningOp<PieceOp>())
    return int64_t(piece.getBytes());
  auto buffer = value.getDefiningOp<BufferOp>();
  return buffer ? int64_t(buffer.getBytes()) : 0;
}

BufferOp plan::getBuffer(Value value) {
  value = getMemory(value);
  while (auto piece = value.getDefiningOp<PieceOp>())
    value = piece.getBuffer();
  return value.getDefiningOp<BufferOp>();
}

SmallVector<Access> plan::getAccesses(Operation *command) {
  SmallVector<MemoryEffects::EffectInstance> effects;
  cast<MemoryEffectOpInterface>(command).getEffects(effects);
  SmallVector<Access> accesses;
  for (const MemoryEffects::EffectInstance &effect : effects)
    accesses.push_back({effect.getValue(), isa<MemoryEffects::Write>(effect.getEffect())});
  return accesses;
}

int64_t CollectiveOp::getSentBytes() {
  int64_t ranks = getRanks().getSize(), sent = 0;
  for (auto [index, bytes] : llvm::enumerate(getBytes())) {
    if (getPattern() == Pattern::Exchange)
      sent += getShiftsAttr()[index] == 0 ? 0 : bytes;
    else if (getPattern() == Pattern::AllReduceSum || getPattern() == Pattern::AllReduceMax)
      sent += 2 * bytes * (ranks - 1) / ranks;
    else if (getRowBytesAttr() && getRowBytesAttr()[index] > 0)
      sent += bytes * (ranks - 1) / ranks;
    else
      sent += bytes * (ranks - 1);
  }
  return sent;
}

kernel::KernelOp plan::getKernel(LaunchOp launch, const SymbolTable &symbols) {
  return symbols.lookup<kernel::KernelOp>(launch.getKernelAttr().getAttr());
}

void LaunchOp::getEffects(SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  for (OpOperand &input : getInputsMutable())
    if (isa<kernel::BufferType>(input.get().getType()))
      effects.emplace_back(MemoryEffects::Read::get(), &input);
  for (int64_t index : getUpdated().value_or(ArrayRef<int64_t>()))
    effects.emplace_back(MemoryEffects::Write::get(), &getInputsMutable()[index]);
  for (OpOperand &output : getOutputsMutable())
    effects.emplace_back(MemoryEffects::Write::get(), &output);
}

llvm::MapVector<BufferOp, BufferUse> plan::getBufferUses(EntryOp entry) {
  return getBufferUses(StreamOrder(entry));
}

llvm::MapVector<BufferOp, BufferUse> plan::getBufferUses(const StreamOrder &order) {
  llvm::MapVector<BufferOp, BufferUse> uses;
  for (auto [index, command] : llvm::enumerate(order.getCommands())) {
    auto step = int64_t(index);
    int64_t end = order.getLastOverlap(step);
    for (auto [memory, writes] : getAccesses(command)) {
      BufferUse &use = uses.insert({getBuffer(memory), {step, end}}).first->second;
      use.last = std::max(use.last, end);
      use.readFirst |= !writes && use.first == step;
      use.written |= writes;
    }
  }
  return uses;
}

int64_t plan::getArenaBytes(ModuleOp module, Space space) {
  uint64_t end = 0;
  for (EntryOp entry : module.getOps<EntryOp>())
    for (BufferOp buffer : entry.getOps<BufferOp>())
      if (std::optional<uint64_t> offset = buffer.getOffset(); offset && buffer.getSpace() == space)
        end = std::max(end, *offset + buffer.getBytes());
  return int64_t(llvm::alignTo(end, kArenaAlignment));
}
