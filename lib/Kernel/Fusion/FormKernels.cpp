// te-form-kernels: replaces tile ops by calls, and puts each call where it is first needed.

#include "InPlace.h"
#include "Outliner.h"
#include "lib/Kernel/KernelName.h"
#include "lib/Kernel/Routines/DeviceCalls.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/Dominance.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/Transforms/CSE.h"
#include "te/Kernel/Passes.h"
#include "llvm/ADT/StringExtras.h"

namespace mlir::te {
#define GEN_PASS_DEF_FORMKERNELSPASS
#include "te/Kernel/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

static void eraseDeadOps(Block &block) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(block)))
    if (isOpTriviallyDead(&op))
      op.erase();
    else if (op.getNumRegions() == 1 && op.getRegion(0).hasOneBlock())
      eraseDeadOps(op.getRegion(0).front());
}

/// Comes as soon as a kernel is formed, so that the next one reuses the memory that this frees.
static void simplify(Block &body) {
  IRRewriter rewriter(body.getParentOp()->getContext());
  DominanceInfo dominance;
  eliminateCommonSubExpressions(rewriter, dominance, body.getParentOp());
  eraseDeadOps(body);
  llvm::for_each(body.getOps<TileProgramOp>(), mergeRowReductions);
}

/// Whether `op` is an amax that a warm step never takes.
static bool isOnlyRehearsed(Operation *op) {
  return isa<AmaxOp>(op) && llvm::all_of(op->getUsers(), [](Operation *user) {
           auto read = dyn_cast<ReadScaleOp>(user);
           return read && isRehearsed(read);
         });
}

namespace {

class KernelFormer {
public:
  KernelFormer(func::FuncOp entry, SymbolTable &symbols, const ProgramDims &dims,
               const Target &target)
      : entry(entry), block(entry.front()), symbols(symbols), dims(dims), target(target) {}

  void run() {
    eraseDeadOps(block);
    prepareGathers();
    Fusion fusion(block, target);
    for (const FusionGroup &group : fusion.getGroups())
      formTileKernel(fusion, group);
    for (Operation &op : llvm::make_early_inc_range(block))
      formDeviceCall(&op);

    for (auto [original, result] : replacements)
      original.replaceAllUsesWith(result);
    eraseDeadOps(block);
    updateInPlace(entry, symbols, dims);
    eraseDeadOps(block);
  }

private:
  /// A tile program goes over the result of a te.permute, so it needs the token of each row. From
  /// here until they are erased, these ops hold the inverse of their `rows`.
  void prepareGathers() {
    DenseMap<Value, Value> inverses;
    for (PermuteOp permute : block.getOps<PermuteOp>()) {
      OpBuilder builder(permute);
      Value &inverse = inverses[permute.getRows()];
      if (!inverse) {
        CallBuilder call(permute.getLoc());
        addInversion(permute.getRows(), dims, call);
        inverse =
            call.finish(builder, symbols, "invert_rows", builder.getStrArrayAttr({"invert_rows"}))
                .getResult(0);
      }
      permute.getRowsMutable().assign(inverse);
      if (Value weights = permute.getWeights();
          weights && resolveView(weights).pitch != getColumns(weights.getType())) {
        auto copy = CopyOp::create(builder, weights.getLoc(), weights.getType(), weights);
        permute.getWeightsMutable().assign(decompose(builder, copy));
        copy.erase();
      }
    }
  }

  void formTileKernel(const Fusion &fusion, const FusionGroup &group) {
    SmallVector<Operation *> ops(group.repeated.getArrayRef());
    llvm::erase_if(ops, [&](Operation *op) {
      return llvm::all_of(op->getResults(), [&](Value result) { return fusion.isStored(result); });
    });
    llvm::append_range(ops, llvm::make_filter_range(group.members, std::not_fn(isOnlyRehearsed)));
    if (ops.empty())
      return;
    llvm::sort(ops, [](Operation *a, Operation *b) { return a->isBeforeInBlock(b); });

    CallBuilder call(ops.front()->getLoc());
    Slots slots(call, fusion.getHistories(), replacements);
    outlineGroup(fusion, group, dims, target, slots, call);
    if (!call.getBody()->empty())
      finish(call, ops);
  }

  void formDeviceCall(Operation *op) {
    CallBuilder call(op->getLoc());
    if (addDeviceCall(op, dims, call))
      finish(call, op);
  }

  /// Names the kernel after its entry point and the ops that tell it from others.
  std::string getName(ArrayRef<Operation *> ops) {
    SetVector<std::string, SmallVector<std::string>, std::set<std::string>> words;
    for (Operation *op : ops)
      if (std::string word = getShortName(op);
          !isRepeatable(op) && !isa<ConcatOp, RecordAmaxOp>(op) && word != "convert")
        words.insert(word);
    if (words.empty())
      words.insert(getShortName(ops.back()));
    return toKernelName(entry.getName() + "_" + llvm::join(words, "_"));
  }

  void finish(CallBuilder &call, ArrayRef<Operation *> ops) {
    OpBuilder builder(ops.back());
    SmallVector<Attribute> fused;
    // The primitives of one composite count once.
    DenseSet<std::pair<Attribute, Location>> composites;
    for (Operation *op : ops)
      if (Attribute label = op->getAttr(kLabelAttr);
          !label || composites.insert({label, op->getLoc()}).second)
        fused.push_back(builder.getStringAttr(getShortName(op)));
    simplify(*call.getBody());
    CallOp op = call.finish(builder, symbols, getName(ops), builder.getArrayAttr(fused));
    for (auto [original, result] : llvm::zip(call.getOriginals(), op.getResults()))
      replacements[original] = result;
  }

  func::FuncOp entry;
  Block &block;
  SymbolTable &symbols;
  const ProgramDims &dims;
  const Target &target;
  llvm::MapVector<Value, Value> replacements;
};

/// Sorts a block so that library calls keep their order where they can, and a kernel runs just
/// before the first op that needs it, when its results are most likely to stay in cache.
class Sequencer {
public:
  LogicalResult run(Block &block) {
    bool overlaps = !block.getOps<WaitOp>().empty();
    for (Operation *op : llvm::to_vector(llvm::make_pointer_range(block)))
      if ((!waitsForAUser(op) || (overlaps && hidesTransfer(op))) && failed(place(op)))
        return failure();
    return success();
  }

private:
  /// Such as the sum of its squares. A GEMM that took a later kernel as its epilogue would keep its
  /// operands until then.
  static bool summarizesWeightGradient(Operation *op) {
    auto isGradient = [](Value operand) {
      auto gemm = operand.getDefiningOp<GemmOpInterface>();
      return gemm && gemm.getRole() == GemmRole::Wgrad;
    };
    return op->getNumOperands() == 1 && isGradient(op->getOperand(0)) && op->getNumResults() == 1 &&
           getShape(op->getResult(0).getType()).empty();
  }

  /// Whether `op` keeps the place that te-overlap-collectives gave it: attention, or what sums up
  /// the steps of a ring.
  static bool hidesTransfer(Operation *op) {
    auto call = dyn_cast<CallOp>(op);
    if (!call)
      return false;
    auto isStep = [](StringRef name) {
      return name == "attention" || name == "attention_grad" || name == "ring_merge";
    };
    return llvm::any_of(call.getFused().getAsValueRange<StringAttr>(), isStep);
  }

  static bool waitsForAUser(Operation *op) {
    if (summarizesWeightGradient(op))
      return false;
    return isView(op) || (isa<CallOp>(op) && llvm::any_of(op->getUsers(), [](Operation *user) {
                            return !user->hasTrait<OpTrait::IsTerminator>();
                          }));
  }

  /// What computes the operands of `op`, and what reads those that it overwrites.
  static SmallVector<Operation *> getPredecessors(Operation *op) {
    SmallVector<Operation *> before;
    for (Value operand : op->getOperands())
      before.push_back(operand.getDefiningOp());
    if (auto call = dyn_cast<CallOp>(op))
      for (int64_t input : call.getTied())
        if (input != -1)
          llvm::append_range(before, getReaders(call.getOperand(input)));
    llvm::erase_if(before, [&](Operation *other) { return !other || other == op; });
    return before;
  }

  /// Depth first, without recursion: a chain of kernels may be as long as the program.
  LogicalResult place(Operation *root) {
    SmallVector<Operation *> stack = {root};
    while (!stack.empty()) {
      Operation *op = stack.back();
      if (!started.insert(op).second) {
        if (placed.insert(op).second)
          op->moveBefore(op->getBlock(), op->getBlock()->end());
        stack.pop_back();
        continue;
      }
      SmallVector<Operation *> before = getPredecessors(op);
      for (Operation *other : llvm::reverse(before)) {
        if (!started.contains(other))
          stack.push_back(other);
        else if (!placed.contains(other))
          return other->emitError(
              "state is read after it has been updated in place; read it first");
      }
    }
    return success();
  }

  DenseSet<Operation *> started, placed;
};

struct FormKernels : te::impl::FormKernelsPassBase<FormKernels> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    FailureOr<Target> found = findTarget(target, module);
    if (failed(found))
      return signalPassFailure();
    SymbolTable symbols(module);
    ProgramDims dims(module);
    for (auto entry : llvm::to_vector(module.getOps<func::FuncOp>())) {
      if (!entry.getBody().hasOneBlock()) {
        entry.emitOpError("needs a body of one block");
        return signalPassFailure();
      }
      if (auto composites = entry.getOps<CompositeOpInterface>(); !composites.empty()) {
        (*composites.begin())->emitOpError("is a composite; run te-decompose first");
        return signalPassFailure();
      }
      KernelFormer(entry, symbols, dims, *found).run();
      if (failed(Sequencer().run(entry.front())))
        return signalPassFailure();
    }
  }
};

} // namespace
