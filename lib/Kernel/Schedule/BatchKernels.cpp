// te-batch-kernels: merges launches that are too small to be worth one of their own.

#include "dialects/kernel/Annotations.h"
#include "dialects/te/EntryPoints.h"
#include "dialects/te/Ops.h"
#include "dialects/te/Ranks.h"
#include "dialects/te/Signature.h"
#include "lib/Kernel/Raising.h"
#include "lib/Kernel/SharedKernels.h"
#include "te/Kernel/Passes.h"

namespace mlir::te {
#define GEN_PASS_DEF_BATCHKERNELSPASS
#include "te/Kernel/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

namespace {

/// Kernels of one kind need similar registers and shared memory.
enum class Kind : uint8_t { Tiles, Folds, ScaleUpdates, Other };

/// More would pass the limit on a kernel's parameters, and take NVRTC longer than they save.
constexpr int64_t kMostTilePrograms = 24;
/// Each has only two parameters, and little code.
constexpr int64_t kMostScaleUpdates = 128;
/// A kernel that moves so much fills the card by itself.
constexpr int64_t kLargeBytes = 64 << 20;

/// The order of a block's ops. MLIR would number them all again after each move.
class Positions {
public:
  explicit Positions(Block &block) {
    for (auto [index, op] : llvm::enumerate(block))
      positions[&op] = {index, kUnmoved};
  }

  bool isBefore(Operation *a, Operation *b) const { return positions.at(a) < positions.at(b); }

  /// `anchor` must not have moved itself.
  void moveBefore(Operation *op, Operation *anchor) {
    op->moveBefore(anchor);
    positions[op] = {positions.at(anchor).first, moves++};
  }

  void replace(Operation *old, Operation *successor) {
    positions[successor] = positions.lookup(old);
  }

private:
  static constexpr size_t kUnmoved = SIZE_MAX;
  /// An index in the block as it was, and a rank among the ops that were moved there.
  DenseMap<Operation *, std::pair<size_t, size_t>> positions;
  size_t moves = 0;
};

class Batcher {
public:
  Batcher(func::FuncOp entry, SymbolTable &symbols, const llvm::StringSet<> &shared)
      : entry(entry), symbols(symbols), shared(shared), positions(entry.front()),
        dims(symbols.getOp()), isSharded(!getRankGroups(cast<ModuleOp>(symbols.getOp())).empty()) {}

  void run() {
    bool hasSeenAttention = false;
    for (Operation *op : llvm::to_vector(llvm::make_pointer_range(entry.front()))) {
      auto call = dyn_cast<CallOp>(op);
      if (call && !getKernel(call).getPersistentCall()) {
        add(call);
      } else if (call || isa<AttentionOp, AttentionGradOp>(op)) {
        covered = isa<AttentionOp>(op) && isWorthCovering(op) ? op : nullptr;
        // Stacked blocks then get equal batches, which compile once.
        if (std::exchange(hasSeenAttention, true) || covered)
          hosts.clear();
      }
    }
    if (isDeclaredEntryPoint(entry))
      joinNeighbours();
  }

private:
  /// An optimizer has a kernel for each weight, and most are too small to fill the card. A batch
  /// ends where its first kernel comes again, so that stacked blocks get equal ones.
  void joinNeighbours() {
    CallOp host;
    SmallVector<Type> firstTypes;
    for (CallOp call : llvm::to_vector(entry.getOps<CallOp>())) {
      // Joined, the updates that also cast took three times the registers.
      if (getKind(call) != Kind::Tiles || !getKernel(call).getRehearsals().empty() ||
          getKernel(call).getBytesMoved(dims) >= kLargeBytes) {
        host = nullptr;
        continue;
      }
      if (host && host == call->getPrevNode() && !llvm::equal(call.getOperandTypes(), firstTypes) &&
          canJoin(call, host, /*mayUpdate=*/true) &&
          countTilePrograms(host) + countTilePrograms(call) <= kMostTilePrograms) {
        host = join(call, host);
      } else {
        host = call;
        firstTypes = llvm::to_vector(call.getOperandTypes());
      }
    }
  }

  void add(CallOp call) {
    for (auto [result, input] : llvm::zip_equal(call.getResults(), call.getTied()))
      if (input != -1 && result.hasOneUse() && onlyRaises(call, input, symbols) &&
          isWeight(call.getOperand(input)))
        weights.insert(result);
    Kind kind = getKind(call);
    if (kind == Kind::Other)
      return;
    // Moving anything else up would make activations live longer.
    bool onWeights = llvm::all_of(call.getInputs(), [&](Value input) { return isWeight(input); });
    if (onWeights)
      weights.insert_range(call.getResults());
    if (covered && onWeights && tilesParameters(call))
      hoist(call, covered);
    CallOp *host = llvm::find_if(hosts, [&](CallOp host) {
      bool mayMove = onWeights || kind == Kind::Folds || kind == Kind::ScaleUpdates ||
                     (host == call->getPrevNode() && isGrouped(call) && isGrouped(host));
      return mayMove && canJoin(call, host);
    });
    if (host == hosts.end())
      hosts.push_back(call);
    else if (countTilePrograms(*host) + countTilePrograms(call) >
             (kind == Kind::ScaleUpdates ? kMostScaleUpdates : kMostTilePrograms))
      hosts.assign({call});
    else
      *host = join(call, *host);
  }

  KernelOp getKernel(CallOp call) { return symbols.lookup<KernelOp>(call.getCallee()); }

  int64_t countTilePrograms(CallOp call) {
    return std::ssize(getKernel(call).getBody()->getOperations());
  }

  Kind getKind(CallOp call) {
    KernelOp kernel = getKernel(call);
    auto tilePrograms = kernel.getOps<TileProgramOp>();
    if (!shared.contains(call.getCallee()) && llvm::all_of(*kernel.getBody(), [](Operation &op) {
          auto routine = dyn_cast<DeviceCallOp>(op);
          return routine && routine.getCallee() == "update_scale";
        }))
      return Kind::ScaleUpdates;
    if (!kernel.isScheduled() || kernel.getMainloop() || !kernel.getOps<DeviceCallOp>().empty() ||
        shared.contains(call.getCallee()) ||
        llvm::any_of(tilePrograms, [](TileProgramOp tileProgram) {
          return tileProgram.getSegment().has_value();
        }))
      return Kind::Other;
    return (*tilePrograms.begin()).getScheduleAttr().getTileRows() == 0 ? Kind::Folds : Kind::Tiles;
  }

  bool isGrouped(CallOp call) {
    return llvm::all_of(getKernel(call).getOps<TileProgramOp>(), [](TileProgramOp tileProgram) {
      return tileProgram.getGroups().has_value();
    });
  }

  /// Whether the casts of weights from `attention` to the next are worth a launch and a stream.
  bool isWorthCovering(Operation *attention) {
    constexpr int64_t kLeastBytes = 64 << 20;
    int64_t bytes = 0;
    for (Operation *op = attention->getNextNode(); op && !isa<AttentionOp>(op);
         op = op->getNextNode())
      if (auto call = dyn_cast<CallOp>(op); call && tilesParameters(call))
        bytes += getKernel(call).getBytesMoved(dims);
    return !isSharded && bytes >= kLeastBytes;
  }

  /// Whether `call` casts matrices of parameters, or takes their amaxes.
  bool tilesParameters(CallOp call) {
    return getKind(call) == Kind::Tiles && llvm::any_of(call.getInputs(), [&](Value input) {
             auto argument = dyn_cast<BlockArgument>(input);
             return argument && getEntryValue(argument).role == Role::Parameter &&
                    getShape(input.getType()).size() > 1;
           });
  }

  /// Moves `call` before `first` if its inputs are ready there. It then raises its histories ahead
  /// of the calls that it has passed.
  void hoist(CallOp call, Operation *first) {
    SmallVector<Value> inputs(call.getInputs());
    for (int64_t input :
         llvm::make_filter_range(call.getTied(), [](int64_t i) { return i >= 0; })) {
      inputs[input] = getBeforeRaising(inputs[input], first);
      if (!onlyRaises(call, input, symbols) || !inputs[input].hasOneUse())
        return;
    }
    if (!llvm::all_of(inputs, [&](Value input) { return isReadyAt(input, first); }))
      return;
    for (auto [result, input] : llvm::zip_equal(call.getResults(), call.getTied())) {
      if (input == -1)
        continue;
      result.replaceAllUsesWith(call.getOperand(input));
      inputs[input].replaceAllUsesWith(result);
      call.setOperand(input, inputs[input]);
    }
    positions.moveBefore(call, first);
  }

  bool isReadyAt(Value value, Operation *op) const {
    Operation *producer = value.getDefiningOp();
    return !producer || positions.isBefore(producer, op);
  }

  /// Whether a value depends on no activation, but for the maxima that were raised in it.
  bool isWeight(Value value) {
    auto argument = dyn_cast<BlockArgument>(value);
    if (!argument)
      return weights.contains(value);
    EntryValue entryValue = getEntryValue(argument);
    auto tensor = dyn_cast<RankedTensorType>(entryValue.type);
    return llvm::is_contained({Role::Parameter, Role::State, Role::Record}, entryValue.role) ||
           (tensor && tensor.getRank() == 0);
  }

  /// Follows a history back through the calls that only raised it, from `first` on.
  Value getBeforeRaising(Value value, Operation *first) {
    return kernel::getBeforeRaising(
        value, symbols, [&](Operation *call) { return !positions.isBefore(call, first); });
  }

  /// The input of `host` that holds the history which `call` goes on raising, if there is one.
  Value getSharedHistory(CallOp call, unsigned input, CallOp host) {
    if (!onlyRaises(call, input, symbols))
      return {};
    Value earlier = getBeforeRaising(call.getOperand(input), host);
    for (OpOperand &held : host->getOpOperands())
      if (held.get() == earlier && onlyRaises(host, held.getOperandNumber(), symbols))
        return earlier;
    return {};
  }

  bool canJoin(CallOp call, CallOp host, bool mayUpdate = false) {
    if (positions.isBefore(call, host) || getKind(host) != getKind(call) ||
        getKernel(host).getThreads() != getKernel(call).getThreads() ||
        getKernel(host).getOccupancy() != getKernel(call).getOccupancy())
      return false;
    for (auto [index, input] : llvm::enumerate(call.getInputs())) {
      if (getSharedHistory(call, index, host))
        continue;
      // What is overwritten earlier must have no other reader.
      bool mayOverwrite = input.hasOneUse() && (getKind(call) == Kind::ScaleUpdates ||
                                                (mayUpdate && isa<BlockArgument>(input)));
      if ((llvm::is_contained(call.getTied(), int64_t(index)) && !mayOverwrite) ||
          !isReadyAt(input, host))
        return false;
    }
    return true;
  }

  /// Moves the tile programs of `call` into `merged`. `histories` replaces some of its inputs;
  /// their results are then left to the host.
  void absorb(CallBuilder &merged, CallOp call, ArrayRef<Value> histories) {
    KernelOp kernel = getKernel(call);
    CallArguments arguments(call, kernel);
    for (auto [input, history, parts] : llvm::zip(call.getInputs(), histories, arguments.inputs))
      for (auto [part, argument] : llvm::enumerate(parts))
        Value(argument).replaceAllUsesWith(merged.read(history ? history : input, part));
    for (auto [index, result] : llvm::enumerate(call.getResults())) {
      if (int64_t input = call.getTied()[index]; input != -1) {
        if (histories[input])
          result.replaceAllUsesWith(call.getOperand(input));
        else
          merged.update(call.getOperand(input), result);
        continue;
      }
      if (llvm::is_contained(call.getZeroed(), int64_t(index)))
        merged.accumulate(result);
      for (auto [part, argument] : llvm::enumerate(arguments.results[index]))
        Value(argument).replaceAllUsesWith(merged.write(result, part));
    }
    merged.getBody()->getOperations().splice(merged.getBody()->end(),
                                             kernel.getBody()->getOperations());
    symbols.erase(kernel);
  }

  CallOp join(CallOp call, CallOp host) {
    SmallVector<Value> histories;
    for (unsigned input : llvm::seq(call.getNumOperands()))
      histories.push_back(getSharedHistory(call, input, host));
    SmallVector<Attribute> keys;
    for (CallOp old : {host, call})
      if (auto own = getKernel(old)->getAttrOfType<ArrayAttr>(kTuningKeysAttr))
        llvm::append_range(keys, own);
    CallBuilder merged(host.getLoc());
    absorb(merged, host, SmallVector<Value>(host.getNumOperands()));
    absorb(merged, call, histories);

    OpBuilder builder(host);
    SmallVector<Attribute> fused(host.getFused().getValue());
    llvm::append_range(fused, call.getFused());
    CallOp joined = merged.finish(builder, symbols, host.getCallee(), builder.getArrayAttr(fused));
    positions.replace(host, joined);
    if (!keys.empty())
      getKernel(joined)->setAttr(kTuningKeysAttr, builder.getArrayAttr(keys));
    for (auto [original, result] : llvm::zip(merged.getOriginals(), joined.getResults())) {
      original.replaceAllUsesWith(result);
      if (weights.erase(original))
        weights.insert(result);
    }
    for (CallOp old : {call, host}) {
      for (Value result : old.getResults())
        weights.erase(result);
      old.erase();
    }
    return joined;
  }

  func::FuncOp entry;
  SymbolTable &symbols;
  const llvm::StringSet<> &shared;
  Positions positions;
  ProgramDims dims;
  bool isSharded;
  /// The calls that later ones may join.
  SmallVector<CallOp> hosts;
  /// The attention before which casts of weights gather, if any.
  Operation *covered = nullptr;
  DenseSet<Value> weights;
};

struct BatchKernels : te::impl::BatchKernelsPassBase<BatchKernels> {
  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    llvm::StringSet<> shared = findSharedKernels(getOperation());
    for (auto entry : llvm::to_vector(getOperation().getOps<func::FuncOp>()))
      Batcher(entry, symbols, shared).run();
  }
};

} // namespace
