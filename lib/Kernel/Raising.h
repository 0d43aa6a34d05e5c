// Calls that only raise maxima in an amax history, and so may run in any order.

#ifndef TE_LIB_KERNEL_RAISING_H
#define TE_LIB_KERNEL_RAISING_H

#include "lib/Kernel/CallBuilder.h"

namespace mlir::te::kernel {

/// Whether `op` loads the newest amax of a history, which no kernel raises.
inline bool loadsNewestAmax(Operation *op) {
  return isa<LoadOp>(op) && llvm::all_of(op->getUses(), [](OpOperand &use) {
           if (auto rehearse = dyn_cast<RehearseOp>(use.getOwner()))
             return use.get() == rehearse.getNewest();
           auto compute = dyn_cast<ComputeOp>(use.getOwner());
           return compute && compute.getFunction() == Function::DelayedScale &&
                  use.getOperandNumber() == 1;
         });
}

/// Whether all that `call` does to an input is to raise maxima in it.
inline bool onlyRaises(CallOp call, unsigned input, const SymbolTable &symbols) {
  CallArguments arguments(call, symbols.lookup<KernelOp>(call.getCallee()));
  return llvm::is_contained(call.getTied(), input) &&
         llvm::all_of(arguments.inputs[input].front().getUsers(), [](Operation *user) {
           return isa<AtomicAmaxOp>(user) || loadsNewestAmax(user);
         });
}

/// Follows a history back through the calls that only raised it, as long as `isLate` holds of them.
inline Value getBeforeRaising(Value history, const SymbolTable &symbols,
                              function_ref<bool(Operation *)> isLate) {
  for (CallOp call; (call = history.getDefiningOp<CallOp>()) && isLate(call);) {
    int64_t input = call.getTied()[cast<OpResult>(history).getResultNumber()];
    if (input == -1 || !history.hasOneUse() || !onlyRaises(call, input, symbols))
      break;
    history = call.getOperand(input);
  }
  return history;
}

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_RAISING_H
