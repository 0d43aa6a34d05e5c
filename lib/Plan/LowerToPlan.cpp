#include "te/Plan/Passes.h"

#include "BlockScales.h"
#include "FoldClears.h"
#include "LowerCollectives.h"
#include "dialects/kernel/Annotations.h"
#include "dialects/plan/Streams.h"
#include "dialects/te/Ops.h"
#include "lib/Kernel/Attention/AttentionCalls.h"
#include "lib/Kernel/Attention/Cudnn.h"
#include "lib/Kernel/Raising.h"
#include "lib/Kernel/SharedKernels.h"
#include "runtime/format/Libraries.h"
#include "te/Support/Remarks.h"
#include "te/Target/Target.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::te {

#define GEN_PASS_DEF_LOWERTOPLANPASS
#include "te/Plan/Passes.h.inc"

namespace {

namespace format = ::te::format;

void copyParts(Operation *source, Operation *command) {
  if (Attribute keys = source->getAttr(kTuningKeysAttr))
    command->setAttr(kTuningKeysAttr, keys);
}

/// New ops fill the holes that earlier passes left all over the heap. Those of a copy then lie in
/// order, which halves the time of every later pass over a plan that outgrows the cache.
plan::EntryOp compact(plan::EntryOp entry) {
  auto copy = cast<plan::EntryOp>(OpBuilder(entry).clone(*entry));
  entry.erase();
  return copy;
}

/// Turns the body of one entry point into a te_plan.entry.
class EntryLowering {
public:
  EntryLowering(func::FuncOp function, SymbolTable &symbols, const ProgramDims &dims, Target target,
                bool deterministic)
      : function(function), symbols(symbols), dims(dims), target(target),
        deterministic(deterministic), builder(function.getContext()), memory(function, builder),
        collectives(builder, memory, symbols, dims,
                    [this](const Twine &name) { return makeLabel(name); }) {}

  LogicalResult run(const llvm::StringSet<> &shared) {
    builder.setInsertionPointAfter(function);
    auto entry = plan::EntryOp::create(builder, function.getLoc(), function.getSymName());
    builder.createBlock(&entry.getRegion());
    CollectiveLowering::bypassWaits(function);
    if (failed(memory.bindResults()))
      return failure();
    collectives.assembleInPlace(function);
    clearZeroedResults();
    for (Operation &op : function.front().without_terminator())
      if (!isView(&op) && failed(lowerCommand(&op)))
        return failure();
    entry = compact(entry);
    function.eraseBody();
    function.setPrivate();
    foldClears(entry, symbols, shared, dims);
    return success();
  }

private:
  LogicalResult lowerCommand(Operation *op) {
    if (CollectiveLowering::handles(op))
      return collectives.lower(op);
    if (!isa<kernel::CallOp, GemmOp, ScaledGemmOp, AttentionOp, AttentionGradOp>(op))
      return op->emitOpError("is left after kernel generation, which must leave only kernel calls, "
                             "views, GEMMs and attention");
    if (failed(memory.recordAccesses(op)))
      return failure();
    return TypeSwitch<Operation *, LogicalResult>(op)
        .Case<kernel::CallOp, GemmOp, ScaledGemmOp>([&](auto typed) { return lower(typed); })
        .Case<AttentionOp, AttentionGradOp>([&](auto typed) { return lowerAttention(typed); });
  }

  /// One command for each arena, and one for each of the caller's tensors.
  void clearZeroedResults() {
    llvm::MapVector<std::pair<unsigned, StringAttr>, SmallVector<Value>> groups;
    for (auto call : function.getOps<kernel::CallOp>()) {
      for (int64_t index : call.getZeroed()) {
        // Of a quantized value, only the padding of the scales is left unwritten.
        Value result = call.getResult(index);
        bool isQuantized = isa<QuantizedType>(result.getType());
        Value value = memory.getBuffers(result)[isQuantized ? kScalesPart : 0];
        plan::BufferOp buffer = plan::getBuffer(value);
        bool alone = buffer.getSpace() == plan::Space::Tensor;
        groups[{unsigned(buffer.getSpace()), alone ? buffer.getNameAttr() : nullptr}].push_back(
            value);
      }
    }
    for (ArrayRef<Value> buffers : llvm::make_second_range(groups))
      plan::ZeroOp::create(builder, function.getLoc(), makeLabel("zero"), buffers);
  }

  LogicalResult lower(kernel::CallOp call) {
    SmallVector<Value> inputs, outputs;
    SmallVector<int64_t> updated, raised;
    for (auto [index, input] : llvm::enumerate(call.getInputs())) {
      if (input.getDefiningOp<SliceOp>())
        return call.emitOpError("takes a slice; a kernel must be given the whole tensor");
      if (llvm::is_contained(call.getTied(), int64_t(index)) &&
          isa<RankedTensorType>(input.getType()) && kernel::onlyRaises(call, index, symbols))
        raised.push_back(int64_t(inputs.size()));
      for (Value buffer : memory.getBuffers(input)) {
        if (llvm::is_contained(call.getTied(), int64_t(index)))
          updated.push_back(int64_t(inputs.size()));
        inputs.push_back(buffer);
      }
    }
    for (auto [result, tied] : llvm::zip_equal(call.getResults(), call.getTied()))
      if (tied < 0)
        llvm::append_range(outputs, memory.getBuffers(result));
    auto kernel = symbols.lookup<kernel::KernelOp>(call.getCallee());
    DenseI64ArrayAttr written = updated.empty() ? nullptr : builder.getDenseI64ArrayAttr(updated);
    if (kernel.getRehearsalMark())
      plan::LaunchOp::create(builder, call.getLoc(), makeLabel(call.getCallee() + ".rehearsal"),
                             /*signature=*/nullptr, call.getCalleeAttr(), inputs, outputs, written,
                             builder.getStrArrayAttr({"rehearsal"}), builder.getUnitAttr());
    auto launch = plan::LaunchOp::create(builder, call.getLoc(), makeLabel(call.getCallee()),
                                         getSignature(call), call.getCalleeAttr(), inputs, outputs,
                                         written, call.getFused());
    if (!raised.empty())
      launch->setAttr(plan::kRaisesAttr, builder.getDenseI64ArrayAttr(raised));
    copyParts(kernel, launch);
    return success();
  }

  LogicalResult lower(GemmOp gemm) {
    plan::GemmOp command = createGemm(gemm);
    command.setATransposed(gemm.getLhsDirection() == Direction::Columnwise);
    command.setBTransposed(gemm.getRhsDirection() == Direction::Columnwise);
    return success();
  }

  LogicalResult lower(ScaledGemmOp gemm) {
    QuantizedType lhs = gemm.getLhs().getType();
    if (!findEmulationReason(gemm, target).empty() || needsSwizzle(lhs) ||
        needsSwizzle(gemm.getRhs().getType()) || (lhs.isFp4() && !gemm.getAlpha()) ||
        getColumns(gemm.getType()) % kQuantizedPadding != 0)
      return gemm.emitOpError("cannot run on ") << target.name << " as it is; run te-legalize";
    // Columnwise codes are stored transposed, so both operands have rows along the sum.
    plan::GemmOp command = createGemm(gemm);
    OpBuilder::InsertionGuard guard(builder);
    builder.setInsertionPoint(command);
    command.getAScaleMutable().assign(getScales(gemm.getLhs()));
    command.getBScaleMutable().assign(getScales(gemm.getRhs()));
    command.setFastAccumulation(gemm.getFastAccumulation());
    if (format::hasFp32Blocks(getScaleMode(lhs))) {
      auto bound = [&](unsigned size) { return dims.getBound(command.getSizes().getResult(size)); };
      int64_t pitchBytes =
          resolveView(gemm.getResult()).pitch * getElementBytes(getElementType(gemm.getType()));
      format::GemmStaging staging(bound(0), bound(1), bound(2), pitchBytes);
      command.getStagingMutable().assign(
          memory.allocateScratch(gemm.getLoc(), builder.getF32Type(), staging.end));
    }
    return success();
  }

  Value getScales(TypedValue<QuantizedType> codes) {
    Value buffer = memory.getBuffers(codes)[kScalesPart];
    if (codes.getType().isPerTensor())
      return buffer;
    View view = resolveView(codes);
    ScaleLayout layout = getScaleLayout(cast<QuantizedType>(view.source.getType()), dims);
    int64_t line = view.offset / view.pitch / (layout.columnwise ? layout.columns : layout.rows);
    AffineExpr lineStride = layout.columnwise ? layout.columnStride : layout.rowStride;
    AffineExpr blockStride = layout.columnwise ? layout.rowStride : layout.columnStride;
    // Swizzled scales are cut only between tiles.
    AffineExpr offset =
        layout.swizzled ? layout.tiles * (line * kSwizzleBlocks) : lineStride * line;
    format::ScaleMode mode = getScaleMode(codes.getType());
    SmallVector<AffineExpr, 2> place = {offset};
    if (mode == format::ScaleMode::Vector128)
      place.push_back(blockStride);
    return plan::ScalesOp::create(builder, codes.getLoc(), plan::ScaleMode(mode), buffer,
                                  dims.getMap(place));
  }

  plan::GemmOp createGemm(GemmOpInterface gemm) {
    Value product = gemm->getResult(0);
    Type lhs = gemm.getLhs().getType();
    AffineExpr m = dims.getElements(getRowShape(lhs));
    AffineExpr k = dims.getElements(getShape(lhs).back());
    if (gemm.getLhsDirection() == Direction::Columnwise)
      std::swap(m, k);
    AffineExpr n = dims.getElements(getShape(product.getType()).back());

    SmallVector<Value> matrices = getMatrices({gemm.getLhs(), gemm.getRhs(), product});
    Value bias = gemm.getBias() ? memory.getMatrix(gemm.getBias()) : Value();
    Value alpha = gemm.getAlpha() ? memory.getBuffers(gemm.getAlpha()).front() : Value();
    Value scratch = memory.allocateScratch(gemm.getLoc(), builder.getF32Type(),
                                           format::getGemmScratchBytes(target.architecture));
    auto label = gemm->getAttrOfType<StringAttr>(kGemmLabelAttr);
    auto command = plan::GemmOp::create(
        builder, gemm.getLoc(), makeLabel(label ? label.str() : gemm.getLabel()),
        getSignature(gemm), getSizes({m, n, k}), matrices[0], matrices[1], /*a_scale=*/Value(),
        /*b_scale=*/Value(), alpha, bias, matrices[2], scratch, /*staging=*/Value(),
        /*a_transposed=*/UnitAttr());
    if (auto algorithm = gemm->getAttrOfType<StringAttr>(kAlgorithmAttr))
      command.setAlgorithmAttr(algorithm);
    copyParts(gemm, command);
    return command;
  }

  template <class Op>
  LogicalResult lowerAttention(Op op) {
    constexpr bool isBackward = std::is_same_v<Op, AttentionGradOp>;
    if (op.getQuantized())
      return op.emitOpError("is quantized; run te-choose-attention and te-generate-attention");
    auto kernels = op->template getAttrOfType<ArrayAttr>(kGenericKernelsAttr);
    if (!kernels || kernels.empty() || !llvm::all_of(kernels, llvm::IsaPred<FlatSymbolRefAttr>))
      return op.emitOpError("has no generic kernels; run te-form-attention-kernels");

    format::AttentionProblem problem = describeForCudnn(op, deterministic);
    std::optional<std::string> refusal = whyCudnnRefuses(op, target, deterministic);
    if constexpr (isBackward) {
      if (!refusal && op.getLogSumExpGrad())
        return op.emitOpError("has a gradient of log_sum_exp; run te-choose-attention");
    }

    // The generic kernels take these as they are, and the command takes them by name.
    SmallVector<Value> inputs, outputs;
    DenseMap<Value, Value> memoryOf;
    auto locate = [&](Value value) {
      bool isMatrix = isa<FloatType>(getElementType(value.getType()));
      Value &found = memoryOf[value];
      if (!found)
        found = isMatrix ? memory.getMatrix(value) : memory.getBuffers(value).front();
      return found;
    };
    llvm::append_range(inputs, llvm::map_range(op->getOperands(), locate));
    llvm::append_range(outputs, llvm::map_range(op->getResults(), locate));
    kernel::AttentionOperands operands(op);
    int64_t genericBytes = getStorage(op.getLogSumExp().getType()).front().bytes;
    if (!operands.captureGrads.empty())
      genericBytes += getStorage(operands.getTermsType()).front().bytes;
    Value scratch = memory.allocateScratch(
        op.getLoc(), builder.getF32Type(),
        refusal ? genericBytes : format::getAttentionScratchBytes(problem, isBackward));
    outputs.push_back(scratch);

    StringRef name = op->getName().stripDialect();
    OpBuilder::InsertionGuard guard(builder);
    if (refusal)
      emitRemark(op.getLoc(), RemarkKind::Fallback)
          << name << " runs in the unfused generic kernels: " << *refusal;
    else
      builder.createBlock(&createAttention(op, problem, memoryOf, scratch)->getRegion(0));
    for (auto kernel : kernels.template getAsRange<FlatSymbolRefAttr>())
      plan::LaunchOp::create(builder, op.getLoc(), makeLabel(kernel.getValue()),
                             refusal ? getSignature(op) : nullptr, kernel, inputs, outputs,
                             /*updated=*/nullptr, builder.getStrArrayAttr(name));
    return success();
  }

  template <class Op>
  Operation *createAttention(Op op, const format::AttentionProblem &problem,
                             const DenseMap<Value, Value> &memoryOf, Value scratch) {
    auto at = [&](Value value) { return value ? memoryOf.lookup(value) : Value(); };
    Shape query = getShape(op.getQuery().getType());
    AffineMapAttr sizes = getSizes({dims.getElements(query[0]), dims.getElements(query[1]),
                                    dims.getElements(getShape(op.getKey().getType())[1])});
    auto create = [&]<class Command>(auto... own) -> Operation * {
      return Command::create(builder, op.getLoc(), makeLabel(op->getName().stripDialect()),
                             getSignature(op), sizes, op.getConfig(),
                             builder.getI64IntegerAttr(problem.headDim),
                             builder.getI64IntegerAttr(problem.valueDim),
                             deterministic ? builder.getUnitAttr() : UnitAttr(), at(op.getQuery()),
                             at(op.getKey()), at(op.getValue()), at(op.getQueryLengths()),
                             at(op.getKeyLengths()), at(op.getSeed()), at(own)..., scratch);
    };
    if constexpr (std::is_same_v<Op, AttentionOp>)
      return create.template operator()<plan::AttentionOp>(op.getOutput(), op.getLogSumExp());
    else
      return create.template operator()<plan::AttentionGradOp>(op.getGrad(), op.getOutput(),
                                                               op.getLogSumExp(), op.getQueryGrad(),
                                                               op.getKeyGrad(), op.getValueGrad());
  }

  SmallVector<Value> getMatrices(ArrayRef<Value> values) {
    return llvm::map_to_vector(values, [&](Value value) { return memory.getMatrix(value); });
  }

  AffineMapAttr getSizes(ArrayRef<AffineExpr> sizes) {
    return AffineMapAttr::get(dims.getMap(sizes));
  }

  TypeAttr getSignature(Operation *op) {
    return TypeAttr::get(builder.getFunctionType(op->getOperandTypes(), op->getResultTypes()));
  }

  /// `name`, with a number after it from its second use on.
  StringAttr makeLabel(const Twine &name) {
    StringAttr label = builder.getStringAttr(name);
    for (unsigned &repeats = repeatsOf[label]; !labels.insert(label).second;)
      label = builder.getStringAttr(name + "." + Twine(++repeats + 1));
    return label;
  }

  func::FuncOp function;
  SymbolTable &symbols;
  const ProgramDims &dims;
  Target target;
  bool deterministic;
  OpBuilder builder;
  EntryMemory memory;
  CollectiveLowering collectives;
  DenseSet<StringAttr> labels;
  DenseMap<StringAttr, unsigned> repeatsOf;
};

struct LowerToPlanPass : impl::LowerToPlanPassBase<LowerToPlanPass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    FailureOr<Target> gpu = findTarget(target, module);
    if (failed(gpu) || failed(verifyProgram(module)))
      return signalPassFailure();
    SymbolTable symbols(module);
    ProgramDims dims(module);
    llvm::StringSet<> shared = kernel::findSharedKernels(module);
    for (auto function : module.getOps<func::FuncOp>())
      if (failed(EntryLowering(function, symbols, dims, *gpu, deterministic).run(shared)))
        return signalPassFailure();
  }
};

} // namespace
} // namespace mlir::te
