#include "dialects/te/EntryPoints.h"
#include "te/Transforms/Passes.h"

namespace mlir::te {
#define GEN_PASS_DEF_CHECKLOWEREDPASS
#include "te/Transforms/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;

static LogicalResult checkLowered(Operation &op) {
  if (!isa_and_present<TEDialect>(op.getDialect()))
    return emitForeignOpError(&op);
  if (isa<DenseOp, GroupedDenseOp>(op))
    return op.emitOpError() << "was left behind; run te-lower-dense";
  if (isa<LinearCrossEntropyOp, RingAttentionOp>(op))
    return op.emitOpError() << "was left behind; run te-apply-recipe";
  auto gemm = dyn_cast<GemmOpInterface>(op);
  if (gemm && gemm.getRecipeAttr() && gemm.getRecipeAttr().getKind() != RecipeKind::Bf16)
    return op.emitOpError() << "was left behind with its recipe; run te-apply-recipe";
  return success();
}

/// Beside a backward pass, a gradient that nothing computes has a misspelt name or a frozen tensor.
static LogicalResult checkGradientsAreComputed(ModuleOp module) {
  if (!module.lookupSymbol(kBackwardEntry))
    return success();
  DenseSet<StringAttr> computed;
  for (auto entry : module.getOps<func::FuncOp>()) {
    DenseSet<StringAttr> results;
    for (unsigned index : llvm::seq(entry.getNumResults()))
      results.insert(getEntryResult(entry, index).name);
    // An optimizer that zeroes a gradient does not compute it.
    if (entry.getName() != kBackwardEntry)
      for (BlockArgument argument : entry.getArguments())
        results.erase(getEntryValue(argument).name);
    computed.insert_range(results);
  }
  for (auto entry : module.getOps<func::FuncOp>())
    for (BlockArgument argument : entry.getArguments())
      if (EntryValue entryValue = getEntryValue(argument);
          entryValue.role == Role::Gradient && !computed.contains(entryValue.name))
        return emitError(entry.getLoc())
               << "@" << entry.getName() << " takes the gradient " << entryValue.name
               << ", which no entry point computes; @backward returns grad.NAME for each input and "
                  "parameter of @forward that is not te.frozen";
  return success();
}

static LogicalResult checkLowered(ModuleOp module) {
  if (failed(verifyProgram(module)) || failed(checkGradientsAreComputed(module)))
    return failure();
  for (Operation &member : *module.getBody()) {
    auto entry = dyn_cast<func::FuncOp>(member);
    if (!entry)
      return member.emitOpError() << "is not supported; a program holds only its entry points";
    for (Operation &op : entry.front().without_terminator())
      if (failed(checkLowered(op)))
        return failure();
  }
  return success();
}

namespace {
struct CheckLowered : te::impl::CheckLoweredPassBase<CheckLowered> {
  void runOnOperation() override {
    if (failed(checkLowered(getOperation())))
      signalPassFailure();
    markAllAnalysesPreserved();
  }
};
} // namespace
