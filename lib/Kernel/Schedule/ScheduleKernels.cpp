// te-schedule-kernels: schedules each kernel, and splits the sums that then span several CTAs.

#include "lib/Kernel/CallBuilder.h"
#include "lib/Kernel/Routines/DeviceCalls.h"
#include "lib/Kernel/TuningConfig.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "te/Kernel/Passes.h"

namespace mlir::te {
#define GEN_PASS_DEF_SCHEDULEKERNELSPASS
#include "te/Kernel/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

static bool spansCtas(Operation *op) {
  auto sum = dyn_cast<ColumnReduceOp>(op);
  return sum && !sum.getPartial() &&
         cast<TileProgramOp>(sum->getParentOp()).getScheduleAttr().getTileRows() != 0;
}

/// The rows of `period` columns that a partial reduction writes.
static AffineExpr getPartialRows(ColumnReduceOp sum) {
  auto tileProgram = cast<TileProgramOp>(sum->getParentOp());
  return sum.isTotal()
             ? tileProgram.getCtas()
             : tileProgram.getNumRowTiles() * int64_t(tileProgram.getColumns() / sum.getPeriod());
}

/// Makes `sum` write its partial rows to a new last argument, whose tensor type is returned.
static Type makePartial(ColumnReduceOp sum, const ProgramDims &dims) {
  auto tileProgram = cast<TileProgramOp>(sum->getParentOp());
  Type f32 = Float32Type::get(sum.getContext());
  sum.getBufferMutable().assign(
      tileProgram->getBlock()->addArgument(BufferType::get(f32), sum.getLoc()));
  sum.setOffset(0);
  sum.setPartial(true);
  using Sizes = std::array<int64_t, 2>;
  return RankedTensorType::get(sum.isTotal() ? Sizes{dims.getBound(tileProgram.getCtas()), 1}
                                             : Sizes{dims.getBound(tileProgram.getNumRowTiles()),
                                                     int64_t(tileProgram.getColumns())},
                               f32);
}

namespace {

/// The partial sums for one range of a result.
struct Fold {
  Reduction kind;
  Value result;
  int64_t offset, period;
  AffineMap rows;
  /// For sums by group, the call's input that is their table.
  Value table;
  int64_t tileRows, groupStride;
};

} // namespace

static void addFold(CallBuilder &call, const Fold &fold, Value partials, const ProgramDims &dims) {
  if (fold.table) {
    addGroupFold({partials, fold.table, fold.result, kGroupTileRows / fold.tileRows, fold.period,
                  fold.offset, fold.groupStride},
                 dims, call);
    return;
  }
  Location loc = partials.getLoc();
  OpBuilder builder = OpBuilder::atBlockEnd(call.getBody());
  auto tileProgram =
      TileProgramOp::create(builder, loc, fold.rows, fold.period, nullptr, ScheduleAttr());
  builder.createBlock(&tileProgram.getRegion());
  Value terms = LoadOp::create(builder, loc, call.read(partials), 0, fold.period, 1);
  ColumnReduceOp::create(builder, loc, terms, fold.kind, call.write(fold.result), fold.offset,
                         fold.period);
}

static Operation *getFirstUser(ArrayRef<Value> values, Block *block) {
  Operation *first = block->getTerminator();
  for (Value value : values)
    for (Operation *user : value.getUsers())
      if (user->isBeforeInBlock(first))
        first = user;
  return first;
}

/// Replaces `call` by one that gives partial sums and one that folds them, which is returned.
/// There is none if no sum spans CTAs.
static FailureOr<CallOp> splitSums(CallOp call, KernelOp kernel, SymbolTable &symbols,
                                   const ProgramDims &dims) {
  CallArguments arguments(call, kernel);
  SmallVector<Value> kept;
  SmallVector<int64_t> tied, zeroed;
  SmallVector<std::pair<ColumnReduceOp, Value>> sums;
  BitVector dropped(kernel.getBody()->getNumArguments());
  for (auto [index, result] : llvm::enumerate(call.getResults())) {
    auto buffer = cast<BlockArgument>(arguments.results[index].front());
    if (llvm::none_of(buffer.getUsers(), spansCtas)) {
      if (llvm::is_contained(call.getZeroed(), int64_t(index)))
        zeroed.push_back(int64_t(kept.size()));
      kept.push_back(result);
      tied.push_back(call.getTied()[index]);
      continue;
    }
    // The sums of its other ranges are folded too, even those that one CTA could finish.
    if (!llvm::all_of(buffer.getUsers(), llvm::IsaPred<ColumnReduceOp>) ||
        call.getTied()[index] != -1)
      return call.emitOpError("has a result that holds both sums over columns and other data");
    for (Operation *user : buffer.getUsers())
      sums.emplace_back(cast<ColumnReduceOp>(user), result);
    dropped.set(buffer.getArgNumber());
  }
  if (sums.empty())
    return CallOp();

  SmallVector<Type> types(ValueRange(kept).getTypes());
  SmallVector<Fold> folds;
  for (auto [sum, result] : sums) {
    auto tileProgram = cast<TileProgramOp>(sum->getParentOp());
    AffineExpr rows = getPartialRows(sum);
    Value table;
    for (auto [input, parts] : llvm::zip(call.getInputs(), arguments.inputs))
      if (parts.front() == tileProgram.getTable())
        table = input;
    folds.push_back({sum.getKind(), result, int64_t(sum.getOffset()), int64_t(sum.getPeriod()),
                     AffineMap::get(0, tileProgram.getRows().getNumSymbols(), rows), table,
                     tileProgram.getScheduleAttr().getTileRows(), int64_t(sum.getGroupStride())});
  }
  // New arguments move the old ones, so this comes after all use of `arguments`.
  for (ColumnReduceOp sum : llvm::make_first_range(sums)) {
    types.push_back(makePartial(sum, dims));
    tied.push_back(-1);
  }
  dropped.resize(kernel.getBody()->getNumArguments());
  kernel.getBody()->eraseArguments(dropped);

  OpBuilder builder(call);
  auto first = CallOp::create(builder, call.getLoc(), types, call.getCallee(), call.getInputs(),
                              tied, zeroed, call.getFused());
  CallBuilder folder(call.getLoc());
  for (auto [fold, partials] : llvm::zip(folds, first.getResults().drop_front(kept.size())))
    addFold(folder, fold, partials, dims);
  builder.setInsertionPoint(getFirstUser(folder.getOriginals(), call->getBlock()));
  CallOp second =
      folder.finish(builder, symbols, "fold_sums", builder.getStrArrayAttr({"fold_sums"}));

  for (auto [original, result] : llvm::zip(kept, first.getResults()))
    original.replaceAllUsesWith(result);
  for (auto [original, result] : llvm::zip(folder.getOriginals(), second.getResults()))
    original.replaceAllUsesWith(result);
  call.erase();
  return second;
}

LogicalResult kernel::foldSums(CallOp call, SymbolTable &symbols, const ProgramDims &dims,
                               const Target &target) {
  FailureOr<CallOp> fold =
      splitSums(call, symbols.lookup<KernelOp>(call.getCallee()), symbols, dims);
  if (failed(fold) || !*fold)
    return fold;
  return scheduleKernel(symbols.lookup<KernelOp>(fold->getCallee()), dims, target, {},
                        /*folds=*/true);
}

namespace {

struct ScheduleKernels : te::impl::ScheduleKernelsPassBase<ScheduleKernels> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(scheduleModule(getOperation())))
      signalPassFailure();
  }

  LogicalResult scheduleModule(ModuleOp module) {
    FailureOr<Target> found = findTarget(target, module);
    if (failed(found))
      return failure();
    llvm::Expected<Overrides> overrides = Overrides::parse(schedule);
    if (!overrides)
      return emitError(module.getLoc(), llvm::toString(overrides.takeError()));
    FailureOr<TuningConfig> config = TuningConfig::read(module);
    if (failed(config))
      return failure();
    ProgramDims dims(module);
    SmallVector<CallOp> calls;
    llvm::StringMap<std::string> keys;
    for (auto entry : module.getOps<func::FuncOp>())
      entry.walk([&](CallOp call) {
        calls.push_back(call);
        keys[call.getCallee()] = getKernelKey(call);
      });
    for (auto kernel : module.getOps<KernelOp>()) {
      StringRef name = kernel.getName(), key = keys[name];
      if (!kernel.isScheduled())
        config->markKeys(kernel, key);
      if (failed(scheduleKernel(kernel, dims, *found,
                                config->getSchedule(key, overrides->getFor(name)), false)))
        return failure();
    }

    SymbolTable symbols(module);
    for (CallOp call : calls)
      if (failed(foldSums(call, symbols, dims, *found)))
        return failure();
    return success();
  }
};

} // namespace
