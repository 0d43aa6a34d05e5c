// Builds a kernel and its call together, adding an argument whenever a value is first needed.

#ifndef TE_LIB_KERNEL_CALLBUILDER_H
#define TE_LIB_KERNEL_CALLBUILDER_H

#include "dialects/kernel/Ops.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SetVector.h"

namespace mlir::te::kernel {

class CallBuilder {
public:
  explicit CallBuilder(Location loc);

  Block *getBody() { return kernel->getBody(); }

  /// The argument for part `part` of an input.
  Value read(Value input, unsigned part = 0);

  /// The argument for part `part` of the result that will stand for `original`.
  Value write(Value original, unsigned part = 0);

  /// As write, for a result that must start from zeros.
  Value accumulate(Value original, unsigned part = 0);

  /// The argument for a result that stands for `original` and overwrites `input`.
  Value update(Value input, Value original);

  /// Adds the kernel to the module, under `name` or a variation of it, and creates the call.
  CallOp finish(OpBuilder &builder, SymbolTable &symbols, const Twine &name, ArrayAttr fused);

  /// What the call's results stand for, in order.
  SmallVector<Value> getOriginals() const { return llvm::to_vector(results.keys()); }

private:
  struct Result {
    SmallVector<Value, 2> arguments;
    Value overwritten;
    bool zeroed = false;
  };

  OwningOpRef<KernelOp> kernel;
  llvm::MapVector<Value, SmallVector<Value, 2>> inputs;
  unsigned inputArguments = 0;
  llvm::MapVector<Value, Result> results;
};

/// The arguments of the callee that stand for each input of a call, and for each result.
struct CallArguments {
  CallArguments(CallOp call, KernelOp callee);

  SmallVector<ValueRange> inputs, results;
};

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_CALLBUILDER_H
