#include "Slots.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

Value Slots::getRaised(const Histories::Run &run) {
  Value latest = formed.lookup(run.last);
  return call.update(latest ? latest : run.first, run.last);
}

Value Slots::getHistory(Value history) {
  // Recording overwrites it in place, so a reader takes its turn among the kernels that record.
  const Histories::Run *run = histories.findRunFrom(history);
  return run ? getRaised(*run) : call.read(history);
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
