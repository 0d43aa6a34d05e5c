// The buffers through which one kernel reaches the slots of delayed scaling.

#ifndef TE_LIB_KERNEL_FUSION_SLOTS_H
#define TE_LIB_KERNEL_FUSION_SLOTS_H

#include "Histories.h"
#include "lib/Kernel/CallBuilder.h"

namespace mlir::te::kernel {

class Slots {
public:
  /// `formed` has the results of earlier kernels, by the values that they stand for. Kernels hand a
  /// history on in the order in which they are formed.
  Slots(CallBuilder &call, const Histories &histories, const llvm::MapVector<Value, Value> &formed)
      : call(call), histories(histories), formed(formed) {}

  /// The history that `record` raises.
  Value getRaised(RecordAmaxOp record) { return getRaised(histories.getRun(record)); }

  /// A buffer that holds `history`, but for its pending amaxes.
  Value getHistory(Value history);

  /// The buffer of the te_kernel.rehearse ops that find the amax of `read`.
  Value getRehearsal(ReadScaleOp read);

private:
  Value getRaised(const Histories::Run &run);

  CallBuilder &call;
  const Histories &histories;
  const llvm::MapVector<Value, Value> &formed;
  /// Values that nothing reads, for results of the call to stand for.
  DenseMap<Operation *, Value> rehearsals;
};

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_FUSION_SLOTS_H
