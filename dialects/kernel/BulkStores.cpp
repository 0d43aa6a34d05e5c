#include "dialects/kernel/BulkStores.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

/// Whether `store` writes plain, aligned rows of the product's own type, after a mainloop that has
/// bulk copies.
static bool takesWholeRows(StoreOp store) {
  auto tileProgram = dyn_cast<TileProgramOp>(store->getParentOp());
  if (!tileProgram || store.getTransposed() || store.getPadded() || store.getGrouped())
    return false;
  MainloopOp gemm = tileProgram->getParentOfType<KernelOp>().getMainloop();
  Type format = gemm.getFormat();
  auto elements = int64_t(store.getOffset() | store.getPitch() | tileProgram.getColumns());
  return !gemm.getMmaSync() && elements * getElementBytes(format) % 16 == 0 &&
         store.getBuffer().getType().getElementType() == format;
}

AccumulatorOp kernel::findCopiedAccumulator(StoreOp store) {
  auto accumulator = store.getValue().getDefiningOp<AccumulatorOp>();
  // The copy starts first, and would overwrite an argument that is updated in place too early.
  if (!accumulator || llvm::any_of(store.getBuffer().getUsers(), llvm::IsaPred<LoadOp>))
    return nullptr;
  return takesWholeRows(store) ? accumulator : nullptr;
}

static ComputeOp findCall(Value value, Function function) {
  auto compute = value.getDefiningOp<ComputeOp>();
  return compute && compute.getFunction() == function ? compute : nullptr;
}

static bool isUniform(Value value) {
  return cast<TileType>(value.getType()).getVariation() == Variation::Uniform;
}

static bool loadsWhatIsStored(LoadOp load, StoreOp store) {
  return load && load.getBuffer() == store.getBuffer() && load.getOffset() == store.getOffset() &&
         load.getRowStride() == store.getPitch() && load.getColumnStride() == 1 &&
         !load.getColumnMap() && !load.getSources() && !load.getGrouped();
}

std::optional<BulkAddition> BulkAddition::find(TileProgramOp tileProgram) {
  auto stores = tileProgram.getOps<StoreOp>();
  if (!llvm::hasSingleElement(stores))
    return std::nullopt;
  StoreOp store = *stores.begin();
  auto round = store.getValue().getDefiningOp<RoundOp>();
  if (round && round.getFormat() != store.getBuffer().getType().getElementType())
    return std::nullopt;
  ComputeOp choice = findCall(round ? round.getInput() : store.getValue(), Function::Select);
  if (!choice || !isUniform(choice.getOperand(0)))
    return std::nullopt;
  ComputeOp sum = findCall(choice.getOperand(1), Function::Add);
  auto product = choice.getOperand(2).getDefiningOp<AccumulatorOp>();
  if (!sum || !product || !llvm::is_contained(sum.getInputs(), product.getResult()))
    return std::nullopt;
  auto old = sum.getOperand(sum.getOperand(0) == product ? 1 : 0).getDefiningOp<LoadOp>();
  if (!loadsWhatIsStored(old, store) || !takesWholeRows(store))
    return std::nullopt;

  std::array<Operation *, 6> own = {product, old, sum, choice, round, store};
  auto isNeeded = [&](Operation &op) {
    return llvm::is_contained(own, &op) || (op.getNumResults() == 1 && isUniform(op.getResult(0)));
  };
  if (!llvm::all_of(*tileProgram.getBody(), isNeeded))
    return std::nullopt;
  return BulkAddition{product, choice.getOperand(0)};
}
