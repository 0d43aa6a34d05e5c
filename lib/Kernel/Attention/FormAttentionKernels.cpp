// Calls of the routines in the device library's generic.cuh, whose parameter lists this follows.

#include "AttentionCalls.h"
#include "dialects/kernel/Annotations.h"
#include "dialects/kernel/Ops.h"
#include "dialects/te/Ops.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "te/Kernel/Passes.h"

namespace mlir::te {
#define GEN_PASS_DEF_FORMATTENTIONKERNELSPASS
#include "te/Kernel/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;

namespace {

/// Those of generic_tiles.cuh.
constexpr int64_t kThreads = 256, kTileRows = 64, kSharedBytes = 2 * 64 * 68 * 4 + 32;

/// Builds the kernels of one te.attention or te.attention_grad.
template <class Op>
class KernelFormer {
public:
  KernelFormer(Op op, SymbolTable &symbols, const ProgramDims &dims)
      : op(op), operands(op), symbols(symbols), dims(dims), builder(op.getContext()) {}

  /// A kernel with a CTA for each of the `heads` heads of each tile of `owner`. Its routine takes
  /// the operands that both ops have, then `others`, in which null means the scratch buffer.
  Attribute form(StringRef routine, Value owner, int64_t heads, ArrayRef<Value> others) {
    kernel::KernelOp kernel = startKernel(routine);
    // The scratch buffer also stands in for absent operands, which the routine does not read.
    SmallVector<Value> taken = {op.getQuery(), op.getKey(), op.getValue()};
    llvm::append_range(taken, operands.getOptionals());
    llvm::append_range(taken, others);
    llvm::append_range(taken, operands.captures);
    SmallVector<Value> buffers;
    int64_t bytes = 0;
    for (Value value : taken) {
      buffers.push_back(getBuffer(kernel, value));
      bytes += value ? getStorage(value.getType()).front().bytes : 0;
    }

    AffineExpr ctas = operands.countSlots(dims, owner, kTileRows) * heads;
    operands.addRegions(kernel::DeviceCallOp::create(
        builder, op.getLoc(), routine, getParameters(), buffers, operands.getSizes(dims),
        dims.getMap(ctas), kThreads, bytes, "attention/generic.cuh", kSharedBytes));
    return FlatSymbolRefAttr::get(kernel);
  }

  Attribute formSumOfTerms(size_t index) {
    kernel::KernelOp kernel = startKernel("sum_capture_terms");
    operands.createSumOfTerms(builder, op.getLoc(), dims, index, getBuffer(kernel, nullptr),
                              getBuffer(kernel, operands.captureGrads[index]));
    return FlatSymbolRefAttr::get(kernel);
  }

private:
  /// The operands, the results, and null for the scratch buffer.
  SmallVector<Value> listArguments() {
    SmallVector<Value> values(op->getOperands());
    llvm::append_range(values, op->getResults());
    values.push_back(nullptr);
    return values;
  }

  kernel::KernelOp startKernel(StringRef name) {
    builder.clearInsertionPoint();
    auto kernel = kernel::KernelOp::create(builder, op.getLoc(), name);
    symbols.insert(kernel);
    Block *body = builder.createBlock(&kernel.getRegion());
    for (Value value : listArguments()) {
      Type element = value ? getElementType(value.getType()) : builder.getF32Type();
      body->addArgument(kernel::BufferType::get(element), op.getLoc());
    }
    return kernel;
  }

  Value getBuffer(kernel::KernelOp kernel, Value value) {
    SmallVector<Value> values = listArguments();
    return kernel.getBody()->getArgument(llvm::find(values, value) - values.begin());
  }

  ArrayAttr getParameters() {
    NamedAttrList constants = operands.getConstants(builder.getI64Type());
    auto addPitch = [&](StringRef name, Value matrix) {
      constants.set(name, builder.getI64IntegerAttr(resolveView(matrix).pitch));
    };
    addPitch("query_pitch", op.getQuery());
    addPitch("key_pitch", op.getKey());
    addPitch("value_pitch", op.getValue());
    addPitch("output_pitch", op.getOutput());
    if constexpr (std::is_same_v<Op, AttentionGradOp>) {
      addPitch("grad_pitch", op.getGrad());
      constants.set("has_log_sum_exp_grad", builder.getBoolAttr(bool(op.getLogSumExpGrad())));
    }
    return operands.getParameters(constants);
  }

  Op op;
  kernel::AttentionOperands operands;
  SymbolTable &symbols;
  const ProgramDims &dims;
  OpBuilder builder;
};

SmallVector<Attribute> formKernels(AttentionOp op, SymbolTable &symbols, const ProgramDims &dims) {
  return {KernelFormer(op, symbols, dims)
              .form("generic_attention", op.getQuery(), op.getConfig().getHeads(),
                    {op.getOutput(), op.getLogSumExp()})};
}

SmallVector<Attribute> formKernels(AttentionGradOp op, SymbolTable &symbols,
                                   const ProgramDims &dims) {
  KernelFormer former(op, symbols, dims);
  Value scratch;
  SmallVector<Attribute> kernels = {
      former.form("generic_query_grad", op.getQuery(), op.getConfig().getHeads(),
                  {op.getGrad(), op.getOutput(), op.getLogSumExp(), op.getLogSumExpGrad(), scratch,
                   op.getQueryGrad()}),
      former.form("generic_key_grads", op.getKey(), op.getConfig().getKvHeads(),
                  {op.getGrad(), op.getLogSumExp(), scratch, op.getKeyGrad(), op.getValueGrad()})};
  for (size_t index : llvm::seq(op.getCaptureGrads().size()))
    kernels.push_back(former.formSumOfTerms(index));
  return kernels;
}

struct FormAttentionKernelsPass : te::impl::FormAttentionKernelsPassBase<FormAttentionKernelsPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    SymbolTable symbols(module);
    ProgramDims dims(module);
    SmallVector<Operation *> pending;
    for (auto entry : module.getOps<func::FuncOp>())
      entry.walk([&](Operation *op) {
        if (isa<AttentionOp, AttentionGradOp>(op) && !op->hasAttr(kGenericKernelsAttr))
          pending.push_back(op);
      });
    if (pending.empty())
      markAllAnalysesPreserved();
    for (Operation *op : pending) {
      auto forward = dyn_cast<AttentionOp>(op);
      SmallVector<Attribute> kernels = forward
                                           ? formKernels(forward, symbols, dims)
                                           : formKernels(cast<AttentionGradOp>(op), symbols, dims);
      op->setAttr(kGenericKernelsAttr, ArrayAttr::get(&getContext(), kernels));
    }
  }
};

} // namespace
