#include "Slots.h"

#include "Fusion.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

Value Slots::getRaised(RecordAmaxOp record) {
  Value last = getLastHistory(record), latest = formed.lookup(last);
  return call.update(latest ? latest : getFirstHistory(record), last);
}

Value Slots::getHistory(Value history) {
  // Recording overwrites it in place, so a reader takes its turn among the kernels that record.
  for (Operation *user : history.getUsers())
    if (auto record = dyn_cast<RecordAmaxOp>(user))
      return getRaised(record);
  return call.read(history);
}

Value Slots::getRehearsal(ReadScaleOp read) {
  Value &result = rehearsals[read];
  if (!result) {
    OpBuilder builder(read);
    Dim elements{RehearseOp::kOffset + getColumns(read.getType())};
    result = UnrealizedConversionCastOp::create(builder, read.getLoc(),
                                                getTensorType(elements, builder.getF32Type()),
                                                ValueRange())
                 .getResult(0);
  }
  return call.write(result);
}
