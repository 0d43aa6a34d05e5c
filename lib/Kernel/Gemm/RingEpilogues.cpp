// A chunk's kernel has the tile programs of the whole one, with fewer rows. They keep their
// strides, so they write straight into the whole results, even if those are transposed.
//
// One more kernel follows the last chunk. It writes the scalars, and joins the chunks' sums and
// amaxes. A cold slot needs the amax of all chunks, for which the first cannot wait. So the chunks
// take their slots to be warm, and that kernel casts the whole again if one is not.

#include "RingEpilogues.h"

#include "dialects/kernel/Annotations.h"
#include "dialects/te/Ranks.h"
#include "lib/Kernel/Fusion/Tile.h"
#include "lib/Kernel/KernelName.h"
#include "lib/Kernel/Raising.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

/// What kernels expect of the start of every buffer, in bytes.
constexpr int64_t kAlignment = 16;

static bool isScalar(TileProgramOp tileProgram) {
  return tileProgram.getColumns() == 1 && tileProgram.getRowCount() == 1;
}

static bool isReadyAt(Value value, Operation *op) {
  return !value.getDefiningOp() || value.getDefiningOp()->isBeforeInBlock(op);
}

static Value reshape(OpBuilder &builder, Value value, Type type) {
  return value.getType() == type ? value : ReshapeOp::create(builder, value.getLoc(), type, value);
}

static void eraseIf(TileProgramOp tileProgram, function_ref<bool(Operation *)> isUnwanted) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(*tileProgram.getBody())))
    if (isUnwanted(&op) || isOpTriviallyDead(&op))
      op.erase();
}

/// Makes the casts of `tileProgram` that would be rehearsed take their slots' scales as they are.
static void assumeWarm(TileProgramOp tileProgram) {
  for (ComputeOp scale : tileProgram.getOps<ComputeOp>()) {
    if (scale.getFunction() != Function::DelayedScale)
      continue;
    auto amax = scale.getInputs()[2].getDefiningOp<LoadOp>();
    if (amax && llvm::any_of(amax.getBuffer().getUsers(), llvm::IsaPred<RehearseOp>))
      scale.replaceAllUsesWith(scale.getInputs().front());
  }
  eraseIf(tileProgram, llvm::IsaPred<RehearseOp>);
}

namespace {

class EpilogueCutter {
public:
  EpilogueCutter(AssembleOp product, CallOp reader, SymbolTable &symbols, const ProgramDims &dims)
      : product(product), reader(reader), callee(symbols.lookup<KernelOp>(reader.getCallee())),
        symbols(symbols), dims(dims), ranks(product.getRanks()),
        rows(getMaxRows(product.getType())) {
    CallArguments arguments(reader, callee);
    auto list = [&](ValueRange values, ArrayRef<ValueRange> parts) {
      for (auto [value, own] : llvm::zip_equal(values, parts))
        for (auto [part, argument] : llvm::enumerate(own))
          buffers.try_emplace(argument, Buffer{value, unsigned(part)});
    };
    list(reader.getInputs(), arguments.inputs);
    list(reader.getResults(), arguments.results);
    for (auto [result, input] : llvm::zip_equal(reader.getResults(), reader.getTied()))
      if (input != -1)
        histories[reader.getOperand(input)] = result;
  }

  bool canCut() {
    Operation *first = getGemm(0);
    for (OpOperand &input : reader->getOpOperands()) {
      Value value = input.get();
      if (histories.contains(value)) {
        value = getHistoryAt(value, first);
        if (!onlyRaises(reader, input.getOperandNumber(), symbols) || !value.hasOneUse())
          return false;
      }
      if (value != product && !isReadyAt(value, first))
        return false;
    }
    return llvm::all_of(*callee.getBody(), [&](Operation &part) {
      auto tileProgram = dyn_cast<TileProgramOp>(part);
      if (!tileProgram || tileProgram.getGroups())
        return false;
      return isScalar(tileProgram) ||
             (tileProgram.getRowCount() == rows &&
              !tileProgram.getBody()
                   ->walk([&](Operation *op) { return WalkResult(success(classify(op))); })
                   .wasInterrupted());
    });
  }

  /// Whether `isTaken` holds of the first chunk's call.
  bool tryFirst(function_ref<bool(CallOp)> isTaken) {
    Chunk first = buildChunk(0);
    // The GEMM does not store a product that only its epilogue reads.
    Value own = product.getOperand(0);
    if (product->hasOneUse() && callee.getRehearsals().empty())
      product.setOperand(0, product.getInputs().back());
    bool result = isTaken(first.call);
    product.setOperand(0, own);
    symbols.erase(symbols.lookup(first.call.getCallee()));
    for (Operation *op = first.call; op != getGemm(0);)
      std::exchange(op, op->getPrevNode())->erase();
    return result;
  }

  void cut() {
    for (int64_t shift : llvm::seq(ranks.getSize())) {
      Chunk chunk = buildChunk(shift);
      for (auto [original, result, input] :
           llvm::zip_equal(chunk.originals, chunk.call.getResults(), chunk.call.getTied())) {
        if (input == -1)
          parts[original].push_back(result);
        else
          chunk.call.getOperand(input).replaceAllUsesExcept(result, chunk.call);
      }
    }
    OpBuilder builder(reader);
    for (Value result : reader.getResults()) {
      if (!matrices.contains(result))
        continue;
      auto whole = AssembleOp::create(builder, reader.getLoc(), getChunkedType(result),
                                      parts[result], ranks);
      whole->setAttr(kWrittenInPlaceAttr, builder.getUnitAttr());
      wholes[result] = reshape(builder, whole, result.getType());
    }
    buildLast(builder);
    for (auto [result, input] : llvm::zip_equal(reader.getResults(), reader.getTied()))
      if (!result.use_empty())
        result.replaceAllUsesWith(input == -1 ? wholes.at(result) : reader.getOperand(input));
    reader.erase();
    symbols.erase(callee);
    if (product->use_empty())
      product.erase();
  }

private:
  /// A part of one of the reader's inputs or results, as they were before the cut.
  struct Buffer {
    Value value;
    unsigned part;
  };

  struct Chunk {
    CallOp call;
    /// The reader's result for each of the call's.
    SmallVector<Value> originals;
  };

  Operation *getGemm(int64_t shift) { return product.getOperand(shift).getDefiningOp(); }

  /// What has become of one of `histories` by the end of `gemm`, and by the start of the reader.
  Value getHistoryAt(Value history, Operation *gemm) {
    return getBeforeRaising(getLatest(history), symbols,
                            [&](Operation *call) { return gemm->isBeforeInBlock(call); });
  }

  Value getLatest(Value history) {
    return reader.getOperand(reader.getTied()[histories.at(history).getResultNumber()]);
  }

  /// Chunks lie along the first dimension, which for one sequence does not count the rows.
  Type getChunkedType(Value matrix) const {
    auto type = dyn_cast<RankedTensorType>(matrix.getType());
    return type ? type.clone({rows, getMaxElements(getShape(type)) / rows}) : matrix.getType();
  }

  /// Whether each chunk of a value of this type starts at an aligned address, and has no padding.
  bool hasChunks(Type type) const {
    auto codes = dyn_cast<QuantizedType>(type);
    if (!codes)
      return getStorage(type).front().bytes % (ranks.getSize() * kAlignment) == 0;
    int64_t own = rows / ranks.getSize();
    return getShape(type).front().bound % ranks.getSize() == 0 && own % kQuantizedPadding == 0 &&
           (codes.isPerTensor() || (codes.getScaleType().isF32() && !codes.hasSquareBlocks() &&
                                    own % codes.getBlockRows() == 0));
  }

  /// Whether a primitive can run on chunks. Notes what that makes of its buffer.
  bool classify(Operation *primitive) {
    auto getValue = [&](auto op) { return buffers.at(op.getBuffer()).value; };
    return TypeSwitch<Operation *, bool>(primitive)
        .Case([&](LoadOp load) {
          auto stride = int64_t(load.getRowStride());
          if (stride == 0)
            return true;
          Type type = getValue(load).getType();
          matrices.insert(getValue(load));
          return isa<RankedTensorType>(type) && hasChunks(type) && !load.getSources() &&
                 getMaxElements(getShape(type)) == rows * stride &&
                 llvm::all_of(load.getBuffer().getUsers(), [&](Operation *user) {
                   auto other = dyn_cast<LoadOp>(user);
                   return other && int64_t(other.getRowStride()) == stride;
                 });
        })
        .Case<StoreOp, StoreScalesOp>([&](auto store) {
          Type type = getValue(store).getType();
          matrices.insert(getValue(store));
          return hasChunks(type) && getMaxRows(type) == rows;
        })
        .Case([&](ColumnReduceOp reduce) {
          reductions[getValue(reduce)] = reduce.getKind();
          return true;
        })
        .Case([&](AtomicAmaxOp amax) {
          if (histories.contains(getValue(amax)))
            return true;
          reductions[getValue(amax)] = Reduction::Max;
          return getShape(getValue(amax).getType()).empty();
        })
        .Default(llvm::IsaPred<SplatOp, TableOp, ColumnIndexOp, CompareOp, ComputeOp, RoundOp,
                               TileRotateHalfOp, BlockAmaxOp, TransposedOp, RehearseOp>);
  }

  /// Gives the primitives in `call`, which are copies of the reader's, the arguments of `locate`.
  void bindBuffers(CallBuilder &call, function_ref<Value(Buffer)> locate) {
    call.getBody()->walk([&](Operation *op) {
      for (OpOperand &operand : op->getOpOperands())
        if (auto found = buffers.find(operand.get()); found != buffers.end())
          operand.set(locate(found->second));
    });
  }

  /// Right after the chunk's GEMM. Its histories are not yet passed on.
  Chunk buildChunk(int64_t shift) {
    Location loc = reader.getLoc();
    CallBuilder call(loc);
    OpBuilder inKernel = OpBuilder::atBlockEnd(call.getBody());
    for (TileProgramOp whole :
         llvm::make_filter_range(callee.getOps<TileProgramOp>(), std::not_fn(isScalar))) {
      auto own = cast<TileProgramOp>(inKernel.clone(*whole));
      own.setRows(dims.getMap(inKernel.getAffineConstantExpr(rows / ranks.getSize())));
      assumeWarm(own);
    }

    Operation *gemm = getGemm(shift);
    OpBuilder builder(gemm->getNextNode());
    // A result that the call is yet to give needs a value to stand for.
    Block standIns;
    DenseMap<Value, Value> chunks = {{product, gemm->getResult(0)}}, originals;
    bindBuffers(call, [&](Buffer buffer) -> Value {
      auto [whole, part] = buffer;
      if (auto history = histories.find(whole); history != histories.end())
        return call.update(getHistoryAt(whole, gemm), history->second);
      bool isMatrix = matrices.contains(whole), isResult = whole.getDefiningOp() == reader;
      if (!isMatrix && !isResult)
        return call.read(whole, part);
      Type type = isMatrix ? getChunkType(getChunkedType(whole), ranks.getSize())
                           : withElementType(whole.getType(), builder.getF32Type());
      Value &own = chunks[whole];
      if (!own && isResult)
        own = standIns.addArgument(type, loc);
      else if (!own)
        own = ChunkOp::create(builder, loc, type, reshape(builder, whole, getChunkedType(whole)),
                              ranks, shift);
      if (!isResult)
        return call.read(own, part);
      originals[own] = whole;
      return isZeroed(whole) ? call.accumulate(own, part) : call.write(own, part);
    });
    return {
        call.finish(builder, symbols, callee.getName(), reader.getFused()),
        llvm::map_to_vector(call.getOriginals(), [&](Value own) { return originals.lookup(own); })};
  }

  bool isZeroed(Value result) {
    return llvm::is_contained(reader.getZeroed(), cast<OpResult>(result).getResultNumber());
  }

  void joinReductions(CallBuilder &call) {
    for (auto [result, kind] : reductions) {
      Location loc = result.getLoc();
      int64_t columns = getMaxElements(getShape(result.getType()));
      OpBuilder builder = OpBuilder::atBlockEnd(call.getBody());
      auto tileProgram = TileProgramOp::create(
          builder, loc, dims.getMap(builder.getAffineConstantExpr(1)), columns, nullptr, nullptr);
      builder.createBlock(&tileProgram.getRegion());
      Tile total;
      for (Value part : parts[result]) {
        Tile term(LoadOp::create(builder, loc, call.read(part), 0, columns, 1));
        Function join = kind == Reduction::Sum ? Function::Add : Function::Maximum;
        total = total.getValue() ? compute(join, {total, term}) : term;
      }
      StoreOp::create(builder, loc, total.getValue(), call.write(result), 0, columns);
    }
  }

  /// The kernel after the last chunk, if there is any work for it.
  void buildLast(OpBuilder &builder) {
    CallBuilder call(reader.getLoc());
    OpBuilder inKernel = OpBuilder::atBlockEnd(call.getBody());
    for (TileProgramOp whole : callee.getOps<TileProgramOp>()) {
      if (isScalar(whole)) {
        inKernel.clone(*whole);
      } else if (!whole.getOps<RehearseOp>().empty()) {
        auto again = cast<TileProgramOp>(inKernel.clone(*whole));
        again->setAttr(kIfColdAttr, inKernel.getUnitAttr());
        eraseIf(again, [&](Operation *op) {
          auto store = dyn_cast<StoreOp>(op);
          return isa<AtomicAmaxOp, ColumnReduceOp>(op) ||
                 (store && !isa<QuantizedType>(buffers.at(store.getBuffer()).value.getType()));
        });
      }
    }
    bindBuffers(call, [&](Buffer buffer) -> Value {
      auto [value, part] = buffer;
      if (auto history = histories.find(value); history != histories.end())
        return call.update(getLatest(value), history->second);
      if (value.getDefiningOp() != reader)
        return call.read(value, part);
      if (Value whole = wholes.lookup(value)) {
        call.update(whole, value);
        return call.read(whole, part);
      }
      return isZeroed(value) ? call.accumulate(value, part) : call.write(value, part);
    });
    joinReductions(call);
    if (call.getBody()->empty())
      return;

    SmallVector<StringRef> fused = {"join_chunks"};
    if (!callee.getRehearsals().empty())
      fused.push_back("cast_if_cold");
    StringRef entry = reader->getParentOfType<func::FuncOp>().getName();
    CallOp last = call.finish(builder, symbols, toKernelName((entry + "_" + fused.back()).str()),
                              builder.getStrArrayAttr(fused));
    for (auto [original, result] : llvm::zip_equal(call.getOriginals(), last.getResults()))
      original.replaceAllUsesWith(result);
  }

  AssembleOp product;
  CallOp reader;
  KernelOp callee;
  SymbolTable &symbols;
  const ProgramDims &dims;
  RankGroupAttr ranks;
  int64_t rows;
  /// By the callee's argument.
  DenseMap<Value, Buffer> buffers;
  /// The reader's tied inputs, with their results.
  DenseMap<Value, OpResult> histories;
  /// The inputs and results of which each chunk has its own rows.
  DenseSet<Value> matrices;
  /// The results to which every row contributes. Each chunk gives its term in FP32.
  llvm::MapVector<Value, Reduction> reductions;
  /// For a result, what the chunks give, and for a matrix also the whole of that.
  DenseMap<Value, SmallVector<Value>> parts;
  DenseMap<Value, Value> wholes;
};

} // namespace

void kernel::cutEpilogue(AssembleOp product, CallOp reader, SymbolTable &symbols,
                         const ProgramDims &dims, function_ref<bool(CallOp)> isTaken) {
  EpilogueCutter cutter(product, reader, symbols, dims);
  if (cutter.canCut() && cutter.tryFirst(isTaken))
    cutter.cut();
}
