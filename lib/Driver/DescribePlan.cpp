#include "DescribePlan.h"

#include "dialects/kernel/Annotations.h"
#include "dialects/plan/Streams.h"
#include "dialects/te/Attention.h"
#include "runtime/format/Libraries.h"
#include "te/Kernel/TuningKey.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::te {
namespace {

int64_t getPointeeBytes(Value buffer, int64_t elements = 1) {
  return getPackedBytes(cast<kernel::BufferType>(buffer.getType()).getElementType(), elements);
}

/// Of the block scales of a matrix. A tensor's one scale is not counted.
int64_t getScaleBytes(Value scales, int64_t rows, int64_t columns) {
  auto blocks = scales ? scales.getDefiningOp<plan::ScalesOp>() : nullptr;
  if (!blocks)
    return 0;
  auto mode = ::te::format::ScaleMode(blocks.getMode());
  return getPointeeBytes(scales, ::te::format::countScales(mode, rows, columns));
}

/// The product, or the largest int64_t if it would be larger.
int64_t multiply(std::initializer_list<int64_t> factors) {
  uint64_t product = 1;
  for (int64_t factor : factors)
    product = llvm::SaturatingMultiply(product, uint64_t(factor));
  return int64_t(std::min<uint64_t>(product, std::numeric_limits<int64_t>::max()));
}

std::vector<std::string> getTuningKeys(Operation *command) {
  std::vector<std::string> names;
  if (auto keys = command->getAttrOfType<ArrayAttr>(kTuningKeysAttr))
    for (Attribute key : keys)
      if (auto name = dyn_cast<StringAttr>(key))
        names.push_back(name.str());
  return names;
}

class CommandDescriber {
public:
  CommandDescriber(const SymbolTable &symbols, const ProgramDims &dims,
                   const llvm::StringMap<KernelBinary> &binaries, LaunchReport &launch)
      : symbols(symbols), dims(dims), binaries(binaries), launch(launch) {}

  void add(plan::ZeroOp op) {
    launch.kind = "zero";
    for (Value buffer : op.getBuffers())
      launch.bytes += plan::getBuffer(buffer).getBytesAttr().getInt();
  }

  void add(plan::LaunchOp op) {
    launch.kind = "kernel";
    launch.symbol = op.getKernel().str();
    if (ArrayAttr fused = op.getFusedAttr())
      for (StringRef name : fused.getAsValueRange<StringAttr>())
        launch.fusedOps.push_back(name.str());
    addResources(op);
    // The report is of a warm step.
    if (op.getRehearsal())
      return;
    kernel::KernelOp kernel = plan::getKernel(op, symbols);
    launch.bytes = kernel.getBytesMoved(dims);
    if (kernel::MainloopOp gemm = kernel.getMainloop()) {
      auto [m, n, k] = getBounds(gemm.getSizes());
      launch.flops = multiply({2, m, n, k});
    }
    for (auto call : kernel.getOps<kernel::DeviceCallOp>())
      launch.flops += int64_t(call.getFlops());
    addSignature(op.getSignature());
  }

  void add(plan::GemmOp op) {
    auto [m, n, k] = getBounds(op.getSizes());
    launch.kind = "gemm";
    launch.fusedOps = {op.getAScale() ? "scaled_gemm" : "gemm"};
    launch.flops = multiply({2, m, n, k});
    launch.bytes = getPointeeBytes(op.getA(), m * k) + getScaleBytes(op.getAScale(), m, k) +
                   getPointeeBytes(op.getB(), n * k) + getScaleBytes(op.getBScale(), n, k) +
                   m * n * getPointeeBytes(op.getProduct());
    if (op.getBias()) {
      launch.fusedOps.emplace_back("bias");
      launch.bytes += n * getPointeeBytes(op.getBias());
    }
    addSignature(op.getSignature());
  }

  void add(plan::CollectiveOp op) {
    launch.kind = "collective";
    launch.fusedOps = {stringifyPattern(op.getPattern()).str()};
    launch.group = op.getRanks().getName().str();
    launch.ranks = op.getRanks().getSize();
    launch.bytes = op.getSentBytes();
    using enum plan::Pattern;
    int64_t rounds = op.getPattern() == AllReduceSum || op.getPattern() == AllReduceMax ? 2 : 1;
    launch.hops = op.getPattern() == Exchange ? 1 : rounds * (launch.ranks - 1);
    addSignature(op.getSignature());
  }

  void add(plan::AttentionOp op) { addAttention(op, /*backward=*/false); }
  void add(plan::AttentionGradOp op) { addAttention(op, /*backward=*/true); }

private:
  template <class Op>
  void addAttention(Op op, bool backward) {
    auto [batch, queries, keys] = getBounds(op.getSizes());
    AttentionConfigAttr config = op.getConfig();
    int64_t headDim = op.getHeadDim(), valueDim = op.getValueDim();
    launch.kind = "attention";
    launch.fusedOps = {op->getName().stripDialect().str()};
    launch.flops = countAttentionFlops(config, batch, queries, keys, headDim, valueDim, backward);
    // Backward touches a gradient beside each matrix.
    int64_t heads = batch * (queries * config.getHeads() + keys * config.getKvHeads());
    launch.bytes =
        (backward ? 2 : 1) * heads * (headDim + valueDim) * getPointeeBytes(op.getQuery()) +
        batch * queries * config.getHeads() * getPointeeBytes(op.getLogSumExp());
    addSignature(op.getSignature());
    for (auto generic : op.getGeneric().template getOps<plan::LaunchOp>())
      addResources(generic);
  }

  std::array<int64_t, 3> getBounds(AffineMap sizes) const {
    return {dims.getBound(sizes.getResult(0)), dims.getBound(sizes.getResult(1)),
            dims.getBound(sizes.getResult(2))};
  }

  void addSignature(std::optional<FunctionType> signature) {
    if (!signature)
      return;
    llvm::append_range(launch.inputTypes,
                       llvm::map_range(signature->getInputs(), describeAtBounds));
    llvm::append_range(launch.outputTypes,
                       llvm::map_range(signature->getResults(), describeAtBounds));
  }

  void addResources(plan::LaunchOp op) {
    const KernelBinary &binary = binaries.at(op.getKernel());
    launch.registers = std::max(launch.registers, binary.registers);
    launch.spillBytes = std::max(launch.spillBytes, binary.spillBytes);
  }

  const SymbolTable &symbols;
  const ProgramDims &dims;
  const llvm::StringMap<KernelBinary> &binaries;
  LaunchReport &launch;
};

} // namespace

Report describePlan(ModuleOp plan, const llvm::StringMap<KernelBinary> &binaries) {
  Report report;
  SymbolTable symbols(plan);
  ProgramDims dims(plan);
  for (auto entry : plan.getOps<plan::EntryOp>()) {
    plan::StreamOrder order(entry);
    for (auto [index, op] : llvm::enumerate(order.getCommands())) {
      TypeSwitch<Operation *>(op)
          .Case<plan::ZeroOp, plan::LaunchOp, plan::GemmOp, plan::AttentionOp,
                plan::AttentionGradOp, plan::CollectiveOp>([&](auto command) {
            report.launches.push_back({entry.getFunction().str(), command.getLabel().str()});
            CommandDescriber(symbols, dims, binaries, report.launches.back()).add(command);
            report.launches.back().tuningKeys = getTuningKeys(command);
          });
      LaunchReport &launch = report.launches.back();
      launch.stream = plan::getStream(op);
      launch.spareSms = plan::getSpareSms(op);
      for (Operation *awaited : order.getAwaited(int64_t(index)))
        launch.waitsFor.push_back(awaited->getAttrOfType<StringAttr>("label").str());
    }
  }
  report.savedBytes = plan::getArenaBytes(plan, plan::Space::Saved);
  report.workspaceBytes = plan::getArenaBytes(plan, plan::Space::Workspace);
  return report;
}

} // namespace mlir::te
