// te-generate-attention: calls of the device library's forward.cuh and backward.cuh, whose
// parameter lists this follows.

#include "AttentionCalls.h"
#include "dialects/kernel/Annotations.h"
#include "dialects/te/Scalar.h"
#include "lib/Kernel/CallBuilder.h"
#include "te/Kernel/Passes.h"

namespace mlir::te {
#define GEN_PASS_DEF_GENERATEATTENTIONPASS
#include "te/Kernel/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

static constexpr int64_t kWarpGroup = 128, kWarpGroupRows = 64, kBackwardKeys = 128;

namespace {

/// Builds the kernel of one op, and its call.
class Generator {
public:
  template <class Op>
  Generator(Op op, SymbolTable &symbols, const ProgramDims &dims)
      : op(op), operands(op), symbols(symbols), dims(dims), builder(op.getLoc(), op),
        call(op.getLoc()), constants(operands.getConstants(builder.getI32Type())) {
    for (NamedAttribute setting :
         op->template getAttrOfType<DictionaryAttr>(kGeneratedAttentionAttr))
      constants.set(setting.getName(), setting.getValue());
  }

  void generate(AttentionOp forward) {
    int64_t queries = get("tile_queries");
    addMap(operands.query, queries);
    addMap(operands.key, get("tile_keys"));
    addMap(operands.value, get("tile_keys"));
    Value counter = makeCounters(1);
    addOptionals(operands.getOptionals(), counter);
    buffers.append({call.write(forward.getOutput()), call.write(forward.getLogSumExp()), counter});
    finish("attention_forward", "attention/forward.cuh",
           countTiles(operands.shape.queries, queries) * operands.config.getHeads(),
           kWarpGroup * (1 + queries / kWarpGroupRows));
  }

  void generate(AttentionGradOp backward, bool deterministic) {
    constants.set("deterministic", builder.getBoolAttr(deterministic));
    constants.set("has_log_sum_exp_grad", builder.getBoolAttr(bool(backward.getLogSumExpGrad())));
    auto [deltas, zeros] = prepare(backward);
    Value sums = makeResult(zeros.getType());

    int64_t queries = get("tile_queries");
    addMap(operands.query, queries);
    addMap(operands.key, kBackwardKeys);
    addMap(operands.value, kBackwardKeys);
    addMap(backward.getGrad(), queries);
    addMap(zeros, kWarpGroupRows, /*sliding=*/false);
    Value counters = makeCounters(1 + (deterministic ? countSemaphores(queries) : 0));
    addOptionals(operands.getOptionals(), counters);
    buffers.append({read(backward.getLogSumExp()), read(deltas)});
    addOptionals(Value(backward.getLogSumExpGrad()), counters);
    buffers.append({call.update(zeros, sums), call.write(backward.getKeyGrad()),
                    call.write(backward.getValueGrad()), counters});

    float scale = operands.config.getScaleFor(operands.shape.keySize);
    backward.getQueryGrad().replaceAllUsesWith(
        label(map(
                  builder, backward.getQueryGrad().getType(),
                  [&](Scalar sum) { return sum * scale; }, sums)[0],
              "convert"));
    finish("attention_backward", "attention/backward.cuh",
           countTiles(operands.shape.keys, kBackwardKeys) * operands.config.getKvHeads(),
           3 * kWarpGroup);
  }

private:
  int64_t get(StringRef key) const { return cast<IntegerAttr>(constants.get(key)).getInt(); }

  Value label(Value result, StringRef name) {
    result.getDefiningOp()->setAttr(kLabelAttr, builder.getStringAttr(name));
    return result;
  }

  /// For each head of each row, the product of the output and its gradient; and FP32 zeros for the
  /// queries' gradient. They come from one map, so that both can join the GEMM before.
  std::pair<Value, Value> prepare(AttentionGradOp backward) {
    Type wide = withElementType(backward.getGrad().getType(), builder.getF32Type());
    ValueRange both = map(
        builder, {wide, wide},
        [](Scalar grad, Scalar output) {
          return Scalars{grad * output, getConstantBeside(grad, 0)};
        },
        backward.getGrad(), backward.getOutput());
    Shape heads = getRowShape(wide);
    heads.push_back({operands.config.getHeads()});
    Value deltas =
        ReduceOp::create(builder, getTensorType(heads, builder.getF32Type()), Reduction::Sum,
                         label(both[0], "attention_delta"), ReductionScope::PerRow,
                         builder.getI64IntegerAttr(operands.shape.valueSize));
    return {label(deltas, "attention_delta"), both[1]};
  }

  /// Stands for a result of the call that the op does not have.
  Value makeResult(Type type) {
    placeholders.push_back(UnrealizedConversionCastOp::create(builder, type, ValueRange()));
    return placeholders.back()->getResult(0);
  }

  Value makeCounters(int64_t count) {
    return call.accumulate(makeResult(getTensorType(Dim{count}, builder.getI32Type())));
  }

  /// Two for each head of each tile of queries. Each sequence may add a partial tile.
  int64_t countSemaphores(int64_t tileQueries) const {
    int64_t sequences = operands.queryOffsets
                            ? getMaxElements(getShape(operands.queryOffsets.getType())) + 1
                            : operands.shape.batch.bound;
    return 2 * operands.config.getHeads() *
           (getMaxRows(operands.query.getType()) / tileQueries + sequences);
  }

  AffineExpr countTiles(Dim length, int64_t tileRows) const {
    return dims.getElements(operands.shape.batch) * dims.getElements(length).ceilDiv(tileRows);
  }

  Value read(Value value) { return call.read(resolveView(value).source); }

  void addMap(Value matrix, int64_t boxRows, bool sliding = true) {
    View view = resolveView(matrix);
    AffineMap rows = dims.getMap(dims.getElements(getRowShape(matrix.getType())));
    buffers.push_back(call.read(view.source));
    maps.push_back(TensorMapAttr::get(builder.getContext(), view.offset, AffineMapAttr::get(rows),
                                      getColumns(matrix.getType()), view.pitch, boxRows, sliding));
  }

  void addOptionals(ArrayRef<Value> values, Value standIn) {
    for (Value value : values)
      buffers.push_back(value ? read(value) : standIn);
  }

  void finish(StringRef callee, StringRef header, AffineExpr tiles, int64_t threads) {
    int64_t bytes = 0;
    for (Value value : llvm::concat<Value>(op->getOperands(), op->getResults()))
      bytes += getStorage(value.getType()).front().bytes;
    const AttentionShape &shape = operands.shape;
    // Only the GPU knows how long packed sequences are.
    int64_t flops = operands.queryOffsets
                        ? 0
                        : countAttentionFlops(operands.config, shape.batch.bound,
                                              shape.queries.bound, shape.keys.bound, shape.keySize,
                                              shape.valueSize, isa<AttentionGradOp>(op));
    auto body = OpBuilder::atBlockEnd(call.getBody());
    for (Value capture : operands.captures)
      buffers.push_back(read(capture));
    operands.addScores(DeviceCallOp::create(
        body, op->getLoc(), callee, operands.getParameters(constants), buffers,
        operands.getSizes(dims), dims.getMap(tiles), threads, bytes, header, get("shared_bytes"),
        flops, /*persistent=*/true, builder.getArrayAttr(maps)));

    builder.setInsertionPoint(placeholders.back());
    StringRef name = op->getName().stripDialect();
    CallOp made = call.finish(builder, symbols, name, builder.getStrArrayAttr(name));
    for (auto [original, result] : llvm::zip_equal(call.getOriginals(), made.getResults()))
      original.replaceAllUsesWith(result);
    for (Operation *placeholder : placeholders)
      placeholder->erase();
    op->erase();
  }

  Operation *op;
  AttentionOperands operands;
  SymbolTable &symbols;
  const ProgramDims &dims;
  ImplicitLocOpBuilder builder;
  CallBuilder call;
  NamedAttrList constants;
  SmallVector<Value> buffers;
  SmallVector<Attribute> maps;
  SmallVector<Operation *> placeholders;
};

struct GenerateAttention : te::impl::GenerateAttentionPassBase<GenerateAttention> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    SmallVector<Operation *> marked;
    for (auto entry : module.getOps<func::FuncOp>())
      for (Operation &op : entry.getOps())
        if (isa<AttentionOp, AttentionGradOp>(op) &&
            op.hasAttrOfType<DictionaryAttr>(kGeneratedAttentionAttr))
          marked.push_back(&op);
    if (marked.empty())
      return markAllAnalysesPreserved();
    SymbolTable symbols(module);
    ProgramDims dims(module);
    for (Operation *op : marked) {
      if (auto forward = dyn_cast<AttentionOp>(op))
        Generator(forward, symbols, dims).generate(forward);
      else if (auto backward = cast<AttentionGradOp>(op))
        Generator(backward, symbols, dims).generate(backward, deterministic);
    }
  }
};

} // namespace
