#include "dialects/te/EntryPoints.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/TypeUtilities.h"
#include "te/Support/Limits.h"
#include "te/Transforms/Passes.h"
#include "llvm/ADT/SmallVectorExtras.h"

namespace mlir::te {
#define GEN_PASS_DEF_INLINECALLSPASS
#include "te/Transforms/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;

static bool isHelper(func::FuncOp function) {
  return function.isPrivate() && !isEntryPoint(function);
}

static LogicalResult verifyCallee(func::CallOp call, func::FuncOp callee) {
  auto emitError = [&] { return mlir::emitError(call.getLoc()) << "@" << callee.getName(); };
  if (!isHelper(callee))
    return emitError() << " cannot be called; call only a private function that is no entry point";
  if (!callee.getBody().hasOneBlock() || !isa<func::ReturnOp>(callee.front().back()))
    return emitError() << " must have a body of one block that ends in a return";
  if (callee.getAllArgAttrs() || callee.getAllResultAttrs())
    return emitError() << " has attributes on its arguments or results, which only an entry point "
                          "takes; remove them";
  return success();
}

namespace {
/// Measures all calls before it copies anything, since a few lines can stand for 2^100 ops.
class Inliner {
public:
  explicit Inliner(ModuleOp module) : symbols(module) {}

  /// Adds `call` to what the program inlines. Fails if it cannot be inlined, or passes a limit.
  LogicalResult admit(func::CallOp call);
  /// Builds the ops that `call` stands for, and returns its results.
  SmallVector<Value> expand(OpBuilder &builder, func::CallOp call, ValueRange operands,
                            Location site);

private:
  struct Extent {
    /// Ops and their operands, up to one more than the limit.
    int64_t size = 0;
    /// Calls within calls, with this one.
    int64_t depth = 1;
  };

  FailureOr<Extent> measure(func::CallOp call, int64_t callers);
  void separateStream(Operation &original, Operation *copy);

  SymbolTable symbols;
  /// Empty while a function is being measured.
  DenseMap<func::FuncOp, std::optional<Extent>> extents;
  /// How often each op has been copied with each seed.
  DenseMap<std::pair<Operation *, Value>, uint64_t> draws;
  int64_t total = 0;
};
} // namespace

FailureOr<Inliner::Extent> Inliner::measure(func::CallOp call, int64_t callers) {
  auto callee = symbols.lookup<func::FuncOp>(call.getCallee());
  auto [known, isNew] = extents.try_emplace(callee);
  if (!isNew && !known->second)
    return emitError(call.getLoc()) << "@" << callee.getName()
                                    << " calls itself, but a program is straight-line code; write "
                                       "out each call";
  Extent extent = known->second.value_or(Extent());
  if (callers + extent.depth > limits::kNesting)
    return emitError(call.getLoc()) << "calls nest deeper than the limit of " << limits::kNesting
                                    << "; use fewer levels of functions";
  if (!isNew)
    return extent;
  if (failed(verifyCallee(call, callee)))
    return failure();

  for (Operation &op : callee.front()) {
    op.walk([&](Operation *part) { extent.size += 1 + part->getNumOperands(); });
    auto inner = dyn_cast<func::CallOp>(op);
    if (!inner)
      continue;
    FailureOr<Extent> called = measure(inner, callers + 1);
    if (failed(called))
      return failure();
    extent.size += called->size;
    extent.depth = std::max(extent.depth, called->depth + 1);
  }
  extent.size = std::min(extent.size, limits::kInlined + 1);
  extents[callee] = extent;
  return extent;
}

LogicalResult Inliner::admit(func::CallOp call) {
  FailureOr<Extent> extent = measure(call, /*callers=*/0);
  if (failed(extent))
    return failure();
  total += extent->size;
  if (total <= limits::kInlined)
    return success();
  return emitError(call.getLoc()) << "with this call of @" << call.getCallee()
                                  << ", the program's calls stand for more than the limit of "
                                  << limits::kInlined
                                  << " ops and operands; compile fewer layers at a time";
}

/// Layers that are calls of one helper would otherwise share their dropout masks.
void Inliner::separateStream(Operation &original, Operation *copy) {
  constexpr StringLiteral kStream = "stream";
  auto seed = llvm::find_if(copy->getOperands(), [](Value operand) {
    return getElementTypeOrSelf(operand).isSignlessInteger(64);
  });
  std::optional<Attribute> stream = copy->getInherentAttr(kStream);
  if (!stream || seed == copy->operand_end())
    return;
  uint64_t own = *stream ? cast<IntegerAttr>(*stream).getInt() : 0;
  if (uint64_t earlier = draws[{&original, *seed}]++)
    copy->setAttr(kStream, Builder(copy).getI64IntegerAttr(int64_t(own + (earlier << 32))));
}

SmallVector<Value> Inliner::expand(OpBuilder &builder, func::CallOp call, ValueRange operands,
                                   Location site) {
  Block &body = symbols.lookup<func::FuncOp>(call.getCallee()).front();
  IRMapping copies;
  copies.map(body.getArguments(), operands);
  auto getOperands = [&](Operation &op) {
    return llvm::map_to_vector(op.getOperands(), [&](Value value) { return copies.lookup(value); });
  };
  for (Operation &op : body.without_terminator()) {
    Location loc = CallSiteLoc::get(op.getLoc(), site);
    if (auto inner = dyn_cast<func::CallOp>(op)) {
      copies.map(op.getResults(), expand(builder, inner, getOperands(op), loc));
      continue;
    }
    Operation *copy = builder.clone(op, copies);
    copy->setLoc(loc);
    separateStream(op, copy);
  }
  return getOperands(body.back());
}

LogicalResult te::inlineCalls(ModuleOp module) {
  SmallVector<func::FuncOp> helpers;
  SmallVector<func::CallOp> calls;
  for (auto function : module.getOps<func::FuncOp>()) {
    if (isHelper(function))
      helpers.push_back(function);
    else
      llvm::append_range(calls, function.getOps<func::CallOp>());
  }
  Inliner inliner(module);
  for (func::CallOp call : calls)
    if (failed(inliner.admit(call)))
      return failure();
  for (func::CallOp call : calls) {
    OpBuilder builder(call);
    call.replaceAllUsesWith(inliner.expand(builder, call, call.getOperands(), call.getLoc()));
    call.erase();
  }
  for (func::FuncOp helper : helpers)
    helper.erase();
  return success();
}

namespace {
struct InlineCalls : te::impl::InlineCallsPassBase<InlineCalls> {
  void runOnOperation() override {
    if (failed(inlineCalls(getOperation())))
      signalPassFailure();
  }
};
} // namespace
