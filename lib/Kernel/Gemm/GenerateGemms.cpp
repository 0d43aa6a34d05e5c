// te-generate-gemms: replaces library GEMMs by generated ones, with their readers as epilogues.

#include "GemmCost.h"
#include "GemmKernel.h"
#include "GemmTiling.h"
#include "MmaSyncTiling.h"
#include "RingEpilogues.h"
#include "dialects/te/Ranks.h"
#include "lib/Kernel/Fusion/TileOps.h"
#include "lib/Kernel/KernelName.h"
#include "lib/Kernel/SharedKernels.h"
#include "lib/Kernel/TuningConfig.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "te/Kernel/Passes.h"
#include "te/Support/Remarks.h"
#include "llvm/ADT/StringExtras.h"

namespace mlir::te {
#define GEN_PASS_DEF_GENERATEGEMMSPASS
#include "te/Kernel/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

static std::string getLabel(Operation *gemm) { return cast<GemmOpInterface>(gemm).getLabel(); }

static bool hasGroups(Operation *gemm) { return bool(cast<GemmOpInterface>(gemm).getGroups()); }

/// Whether all that a kernel does is to quantize with one scale, as for a GEMM with a result in
/// FP8.
static bool onlyCasts(CallOp call) {
  auto ops = call.getFused().getAsValueRange<StringAttr>();
  return llvm::is_contained(ops, "quantize") && llvm::all_of(ops, [](StringRef op) {
           return op == "quantize" || op == "amax" || op == "record_amax";
         });
}

/// As the report numbers them, where several GEMMs have one label.
static SmallVector<std::string> getUniqueLabels(ArrayRef<Operation *> gemms) {
  llvm::StringMap<int> counts;
  return llvm::map_to_vector(gemms, [&](Operation *gemm) {
    std::string label = getLabel(gemm);
    int count = ++counts[label];
    return count == 1 ? label : label + "." + std::to_string(count);
  });
}

static bool overwritesOperandOf(Operation *gemm, Operation *op) {
  auto call = dyn_cast<CallOp>(op);
  return call && llvm::any_of(call.getTied(), [&](int64_t input) {
           return input != -1 && llvm::any_of(gemm->getOperands(), [&](Value operand) {
                    return resolveView(operand).source == call.getOperand(input);
                  });
         });
}

/// The ops that use `value`, itself or through views, in the order of their block.
static SmallVector<Operation *> getUsersThroughViews(Value value) {
  SetVector<Operation *> users(value.user_begin(), value.user_end());
  for (size_t next = 0; next < users.size(); ++next)
    if (isView(users[next]))
      users.insert_range(users[next]->getUsers());
  SmallVector<Operation *> sorted(users.getArrayRef());
  llvm::sort(sorted, [](Operation *a, Operation *b) { return a->isBeforeInBlock(b); });
  return sorted;
}

namespace {

/// Of a GEMM, in the report and in a tuning.
struct Names {
  std::string label, key;
};

class GemmGenerator {
public:
  GemmGenerator(ModuleOp module, const Target &target, const Overrides &overrides,
                const TuningConfig &config)
      : symbols(module), shared(findSharedKernels(module)), dims(module), target(target),
        overrides(overrides), config(config), isSharded(!getRankGroups(module).empty()) {}

  /// If `gemm` is the first of a ring, gives each of those a reader that it can take.
  void cutRingEpilogue(Operation *gemm, const GemmChoice &choice) {
    auto product = gemm->hasOneUse() ? dyn_cast<AssembleOp>(*gemm->user_begin()) : nullptr;
    auto isOwnProduct = [](Value chunk) {
      return chunk.getDefiningOp<GemmOpInterface>() && chunk.hasOneUse();
    };
    if (!product || product.getOperand(0) != gemm->getResult(0) ||
        !llvm::all_of(product.getInputs(), isOwnProduct) || choice.use == GemmUse::Alone ||
        !whyNotGenerated(gemm, choice).empty())
      return;
    if (CallOp reader = findFirstCall(product))
      cutEpilogue(product, reader, symbols, dims,
                  [&](CallOp chunk) { return build(gemm, chunk, choice).has_value(); });
  }

  /// To be asked before any GEMM takes its reader.
  std::string getKey(Operation *gemm) {
    return getGemmKey(cast<GemmOpInterface>(gemm), findReader(gemm));
  }

  void run(Operation *gemm, const Names &names, const GemmChoice &choice) {
    config.markKeys(gemm, StringRef(names.key));
    if (names.label != getLabel(gemm))
      gemm->setAttr(kGemmLabelAttr, StringAttr::get(gemm->getContext(), names.label));
    if (!choice.algorithm.empty())
      gemm->setAttr(kAlgorithmAttr, StringAttr::get(gemm->getContext(), choice.algorithm));
    Location location = gemm->getLoc();
    CallOp reader = findReader(gemm);
    // Other epilogues are a matter of speed alone, but a user expects a GEMM to give FP8 itself.
    bool expectsFusion = choice.use == GemmUse::Auto && reader && onlyCasts(reader);
    StringAttr caster = expectsFusion ? reader.getCalleeAttr().getAttr() : nullptr;
    bool widens =
        widensCodes(target) && isa<QuantizedType>(cast<GemmOpInterface>(gemm).getLhs().getType());
    StringRef reason = generate(gemm, names, choice);
    if (widens && reason.empty())
      emitRemark(location, RemarkKind::Widening)
          << names.label << " widens its codes to FP16 on " << target.name
          << ", so expect it to be no faster than in BF16, and about half as fast under block "
             "scales";
    if (caster && symbols.lookup(caster))
      emitRemark(location, RemarkKind::DeclinedFusion)
          << "declined to fuse " << names.label << " with the cast of its result: "
          << (reason.empty() ? "they are expected to be faster apart" : reason);
    if (reason.empty())
      return;
    if (hasGroups(gemm))
      gemm->setAttr(kNotGeneratedAttr, StringAttr::get(gemm->getContext(), reason));
    else if (choice.use == GemmUse::Alone || choice.use == GemmUse::Fused ||
             (choice.use == GemmUse::Auto && choice.hasTiling()))
      emitRemark(location, RemarkKind::LibraryGemm)
          << names.label << " is left to cuBLASLt: " << reason;
  }

  LogicalResult finish() {
    return success(llvm::all_of(
        calls, [&](CallOp call) { return succeeded(foldSums(call, symbols, dims, target)); }));
  }

private:
  bool usesMmaSync() const { return target.architecture != 90; }

  StringRef whyNotGenerated(Operation *gemm, const GemmChoice &choice) const {
    if (choice.use == GemmUse::Library)
      return "a GEMM rule says so";
    if (usesMmaSync() && choice.use == GemmUse::Auto && !hasGroups(gemm))
      return "the cost model knows only sm_90a; --gemms fused or --tune can generate it";
    return whyIllegal(gemm, dims, usesMmaSync());
  }

  /// Replaces `gemm`, or says why not.
  StringRef generate(Operation *gemm, const Names &names, const GemmChoice &choice) {
    if (StringRef reason = whyNotGenerated(gemm, choice); !reason.empty())
      return reason;
    CallOp reader = choice.use == GemmUse::Alone ? nullptr : findReader(gemm);
    if (reader && replace(gemm, names.key, reader, choice))
      return {};
    if (reader && choice.use == GemmUse::Fused)
      emitRemark(gemm->getLoc(), RemarkKind::DeclinedFusion)
          << "declined to fuse " << reader.getCallee() << " with " << names.label
          << ": it needs more of the product than a tile, or more registers or shared memory "
             "than an epilogue has";
    if (replace(gemm, names.key, nullptr, choice))
      return {};
    return choice.use == GemmUse::Auto && !hasGroups(gemm)
               ? "no tiling that its rules allow both fits and is expected to be faster"
               : "no tiling that its rules allow fits";
  }

  KernelOp getCallee(CallOp call) {
    return call ? symbols.lookup<KernelOp>(call.getCallee()) : nullptr;
  }

  /// The kernel that needs `product` before anything else does.
  CallOp findFirstCall(Value product) {
    SmallVector<Operation *> users = getUsersThroughViews(product);
    auto *first = llvm::find_if_not(users, isView);
    auto call = first == users.end() ? nullptr : dyn_cast<CallOp>(*first);
    auto isViewOfProduct = [&](Value input) {
      return input != product && llvm::is_contained(users, input.getDefiningOp());
    };
    if (!call || llvm::any_of(call.getInputs(), isViewOfProduct) ||
        shared.contains(call.getCallee()))
      return nullptr;
    return call;
  }

  CallOp findReader(Operation *gemm) {
    CallOp call = findFirstCall(gemm->getResult(0));
    if (!call)
      return nullptr;
    // Fused, it would run after a transfer that it is meant to hide, or an update of its operand.
    auto isInTheWay = [&](Operation &op) {
      return isa<WaitOp>(op) || overwritesOperandOf(gemm, &op);
    };
    auto between = llvm::make_range(gemm->getIterator(), std::next(call->getIterator()));
    return llvm::any_of(between, isInTheWay) ? nullptr : call;
  }

  /// Such as "mlp_gate_up_proj_fprop_swiglu_amax_quantize".
  static std::string getName(Operation *gemm, CallOp reader) {
    std::string name = getLabel(gemm);
    StringRef words = reader ? reader.getCallee() : "";
    words.consume_front(gemm->getParentOfType<func::FuncOp>().getName());
    return toKernelName(name + words);
  }

  /// Nothing waits for a weight's gradient, but a sharded program has no side streams for it.
  bool mayRunAside(Operation *gemm) const {
    return !isSharded && cast<GemmOpInterface>(gemm).getRole() == GemmRole::Wgrad;
  }

  /// By the cost model. `epilogue` is the kernel that `tiled` has absorbed, if any.
  bool isFastest(Operation *gemm, KernelOp tiled, KernelOp epilogue, const GemmChoice &choice) {
    if (usesMmaSync())
      return gainsFromFusing(tiled);
    // No library is asked for a grouped GEMM.
    if (!epilogue)
      return hasGroups(gemm) || beatsLibrary(tiled, dims) ||
             (mayRunAside(gemm) && suitsSideStream(tiled, dims)) ||
             (choice.isEager && sparesHost(tiled, dims));
    std::optional<GemmKernel> built =
        GemmKernel::build(gemm, nullptr, nullptr, dims, /*mmaSync=*/false);
    OwningOpRef<KernelOp> alone =
        built ? tileGemm(*built->kernel, dims, target, choice, {}) : nullptr;
    return alone && isWorthFusing(tiled, *alone, epilogue, dims);
  }

  /// The tiled kernel. There is none if it does not fit, or if the cost model is against it.
  std::optional<GemmKernel> build(Operation *gemm, CallOp reader, const GemmChoice &choice) {
    KernelOp callee = getCallee(reader);
    std::optional<GemmKernel> built = GemmKernel::build(gemm, reader, callee, dims, usesMmaSync());
    if (!built)
      return std::nullopt;
    Preferences preferences = overrides.getFor(getName(gemm, reader));
    if (reader)
      preferences = config.getSchedule(getKernelKey(reader), preferences);
    built->kernel = usesMmaSync()
                        ? tileForMmaSync(*built->kernel, dims, target, choice, preferences)
                        : tileGemm(*built->kernel, dims, target, choice, preferences);
    if (!built->kernel ||
        (choice.use == GemmUse::Auto && !isFastest(gemm, *built->kernel, callee, choice)))
      return std::nullopt;
    return built;
  }

  bool replace(Operation *gemm, StringRef key, CallOp reader, const GemmChoice &choice) {
    std::optional<GemmKernel> built = build(gemm, reader, choice);
    if (!built)
      return false;
    KernelOp callee = getCallee(reader);
    OwningOpRef<KernelOp> tiled = std::move(built->kernel);
    SmallVector<StringRef, 2> keys = {key};
    std::string epilogue = reader ? getKernelKey(reader) : "";
    if (reader)
      keys.push_back(epilogue);

    OpBuilder builder(reader ? reader.getOperation() : gemm);
    SmallVector<Attribute> fused = {builder.getStringAttr(getShortName(gemm))};
    if (tiled->getMainloop().getBias())
      fused.push_back(builder.getStringAttr("bias"));
    if (reader)
      llvm::append_range(fused, reader.getFused());
    tiled->setSymName(getName(gemm, reader));
    config.markKeys(*tiled, keys);
    auto call = CallOp::create(builder, gemm->getLoc(), built->types,
                               symbols.insert(tiled.release()).getValue(), built->inputs,
                               built->tied, built->zeroed, builder.getArrayAttr(fused));

    SmallVector<Operation *> users = getUsersThroughViews(gemm->getResult(0));
    for (Operation *user : llvm::reverse(users))
      if (isView(user) && user->isBeforeInBlock(call))
        user->moveAfter(call);
    for (auto [original, result] : llvm::zip_equal(built->originals, call.getResults()))
      if (original)
        original.replaceAllUsesWith(result);
    if (reader) {
      reader.erase();
      symbols.erase(callee);
    }
    gemm->erase();
    calls.push_back(call);
    return true;
  }

  SymbolTable symbols;
  llvm::StringSet<> shared;
  ProgramDims dims;
  const Target &target;
  const Overrides &overrides;
  const TuningConfig &config;
  bool isSharded;
  SmallVector<CallOp> calls;
};

struct GenerateGemms : te::impl::GenerateGemmsPassBase<GenerateGemms> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(generate(getOperation())))
      signalPassFailure();
  }

  LogicalResult generate(ModuleOp module) {
    FailureOr<Target> found = findTarget(target, module);
    if (failed(found))
      return failure();
    llvm::Expected<GemmRules> rules = GemmRules::parse(gemms);
    if (!rules)
      return emitError(module.getLoc(), llvm::toString(rules.takeError()));
    llvm::Expected<Overrides> overrides = Overrides::parse(schedule);
    if (!overrides)
      return emitError(module.getLoc(), llvm::toString(overrides.takeError()));
    FailureOr<TuningConfig> config = TuningConfig::read(module);
    if (failed(config))
      return failure();

    SmallVector<Operation *> ops;
    for (auto entry : module.getOps<func::FuncOp>())
      entry.walk([&](GemmOpInterface op) { ops.push_back(op); });
    SmallVector<std::string> labels = getUniqueLabels(ops);
    if (std::optional<StringRef> pattern = rules->findUnmatched(labels))
      return emitError(module.getLoc())
             << "the GEMM rule for '" << *pattern << "' matches no GEMM; the labels are "
             << (labels.empty() ? "none" : llvm::join(labels, ", "));
    GemmGenerator generator(module, *found, *overrides, *config);
    for (auto [op, label] : llvm::zip_equal(ops, labels))
      generator.cutRingEpilogue(op, rules->getFor(label));
    auto keys = llvm::map_to_vector(ops, [&](Operation *op) { return generator.getKey(op); });
    for (auto [op, label, key] : llvm::zip_equal(ops, labels, keys)) {
      GemmChoice choice = config->getGemm(key, rules->getFor(label));
      if (!choice.algorithm.empty() && choice.use != GemmUse::Library)
        return emitError(op->getLoc())
               << "an algorithm for " << label << " needs the setting library";
      generator.run(op, {label, key}, choice);
    }

    for (auto entry : module.getOps<func::FuncOp>())
      for (Operation &op : llvm::make_early_inc_range(llvm::reverse(entry.front())))
        if (isView(&op) && op.use_empty())
          op.erase();
    return generator.finish();
  }
};

} // namespace
