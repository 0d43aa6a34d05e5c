#include "te/Target/Target.h"

#include "mlir/IR/Operation.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace mlir::te;

// sm_80 also serves the cards of 8.6 to 8.9, which have less shared memory than an A100.
static constexpr Target kTargets[] = {
    {"sm_80", 80, 99 << 10},     {"sm_89", 89, 99 << 10},     {"sm_90a", 90, 227 << 10},
    {"sm_100a", 100, 227 << 10}, {"sm_100f", 100, 227 << 10}, {"sm_103a", 103, 227 << 10},
    {"sm_120a", 120, 99 << 10},  {"sm_120f", 120, 99 << 10},  {"sm_121a", 121, 99 << 10}};

llvm::Expected<Target> te::findTarget(StringRef name) {
  SmallVector<StringRef> known;
  for (const Target &target : kTargets) {
    if (target.name == name)
      return target;
    known.push_back(target.name);
  }
  return llvm::createStringError("unknown target '" + name + "'; the targets are " +
                                 llvm::join(known, ", "));
}

FailureOr<Target> te::findTarget(StringRef name, Operation *op) {
  llvm::Expected<Target> target = findTarget(name);
  if (!target)
    return emitError(op->getLoc(), llvm::toString(target.takeError()));
  return *target;
}
