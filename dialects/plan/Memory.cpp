// Which commands touch which buffers.

#include "dialects/plan/Ops.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::plan;

bool plan::isCommand(Operation *op) {
  return isa<ZeroOp, LaunchOp, GemmOp, AttentionOp, AttentionGradOp>(op);
}

BufferOp plan::getBuffer(Value value) {
  if (isa_and_present<MatrixOp, ScalesOp>(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value.getDefiningOp<BufferOp>();
}

kernel::KernelOp plan::getKernel(LaunchOp launch) {
  return launch->getParentOfType<ModuleOp>().lookupSymbol<kernel::KernelOp>(launch.getKernel());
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
  llvm::MapVector<BufferOp, BufferUse> uses;
  int64_t step = 0;
  for (Operation &op : *entry.getBody()) {
    if (!isCommand(&op))
      continue;
    SmallVector<MemoryEffects::EffectInstance> effects;
    cast<MemoryEffectOpInterface>(op).getEffects(effects);
    for (const MemoryEffects::EffectInstance &effect : effects) {
      BufferUse &use = uses.insert({getBuffer(effect.getValue()), {step, step}}).first->second;
      bool writes = isa<MemoryEffects::Write>(effect.getEffect());
      use.last = step;
      use.readFirst |= !writes && use.first == step;
      use.written |= writes;
    }
    ++step;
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
