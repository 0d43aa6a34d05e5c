#include "te/Plan/Passes.h"

#include "dialects/plan/Ops.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::te {
#define GEN_PASS_DEF_MERGEKERNELSPASS
#include "te/Plan/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;

namespace {

/// The offset of an op that touches one element of a buffer, or one for each group.
std::optional<uint64_t> getSlot(Operation *op) {
  auto load = dyn_cast<kernel::LoadOp>(op);
  if (isa<kernel::AtomicAmaxOp, kernel::CountOp>(op) ||
      (load && load.getRowStride() == 0 && load.getColumnStride() == 0 &&
       load.getBuffer().getType().getElementType().isF32()))
    return op->getAttrOfType<IntegerAttr>("offset").getInt();
  return std::nullopt;
}

/// Each layer has its own slots in the scaling state and the statistics. Where the launch points at
/// the first of them, the layers' kernels are equal.
/// `launches` have the same operands.
void passSlotsByAddress(ArrayRef<plan::LaunchOp> launches, kernel::KernelOp kernel) {
  plan::LaunchOp launch = launches.front();
  OpBuilder builder(launch);
  for (auto [operand, argument] :
       llvm::zip_equal(launch->getOpOperands(), kernel.getBody()->getArguments())) {
    // Any other kind of use sorts first.
    auto slots = llvm::map_to_vector(argument.getUsers(), getSlot);
    uint64_t first = slots.empty() ? 0 : llvm::min_element(slots)->value_or(0);
    if (first == 0 || !operand.get().getDefiningOp<plan::BufferOp>())
      continue;
    for (auto [user, slot] : llvm::zip_equal(argument.getUsers(), slots))
      user->setAttr("offset", builder.getI64IntegerAttr(int64_t(*slot - first)));
    Value slot =
        plan::MatrixOp::create(builder, launch.getLoc(), operand.get(), first, /*pitch=*/1);
    for (plan::LaunchOp each : launches)
      each->setOperand(operand.getOperandNumber(), slot);
  }
}

/// Tells kernels apart by their bodies alone.
struct BodyInfo : DenseMapInfo<kernel::KernelOp> {
  static unsigned getHashValue(kernel::KernelOp kernel) {
    llvm::hash_code hash = 0;
    kernel.getBody()->walk([&](Operation *op) {
      using Equivalence = OperationEquivalence;
      hash = llvm::hash_combine(hash, Equivalence::computeHash(op, Equivalence::ignoreHashValue,
                                                               Equivalence::ignoreHashValue,
                                                               Equivalence::IgnoreLocations));
    });
    return hash;
  }

  static bool isEqual(kernel::KernelOp lhs, kernel::KernelOp rhs) {
    if (lhs == rhs || rhs == getEmptyKey() || rhs == getTombstoneKey())
      return lhs == rhs;
    return OperationEquivalence::isRegionEquivalentTo(&lhs.getRegion(), &rhs.getRegion(),
                                                      OperationEquivalence::IgnoreLocations);
  }
};

struct MergeKernelsPass : te::impl::MergeKernelsPassBase<MergeKernelsPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    SymbolTable symbols(module);
    llvm::MapVector<kernel::KernelOp, SmallVector<plan::LaunchOp, 1>> launches;
    for (auto entry : module.getOps<plan::EntryOp>())
      entry.walk([&](plan::LaunchOp launch) {
        launches[plan::getKernel(launch, symbols)].push_back(launch);
      });

    DenseSet<Operation *> used;
    for (auto function : module.getOps<func::FuncOp>())
      if (auto uses = SymbolTable::getSymbolUses(function))
        for (const SymbolTable::SymbolUse &use : *uses)
          used.insert(symbols.lookup(use.getSymbolRef().getRootReference()));

    DenseSet<kernel::KernelOp, BodyInfo> distinct;
    for (auto &[kernel, own] : launches) {
      auto isAlike = [&](plan::LaunchOp launch) {
        return launch->getOperands() == own.front()->getOperands();
      };
      if (llvm::all_of(own, isAlike) && isa<plan::EntryOp>(own.front()->getParentOp()))
        passSlotsByAddress(own, kernel);
      kernel::KernelOp first = *distinct.insert(kernel).first;
      for (plan::LaunchOp launch : own)
        launch.setKernel(first.getSymName());
      // Erasing it is cheapest while it is in the cache.
      if (first != kernel && !used.contains(kernel))
        kernel.erase();
    }

    used.insert_range(distinct);
    for (auto kernel : llvm::make_early_inc_range(module.getOps<kernel::KernelOp>()))
      if (!used.contains(kernel))
        kernel.erase();
  }
};

} // namespace
