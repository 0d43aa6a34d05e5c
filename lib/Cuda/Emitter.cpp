// Prints a kernel's signature, and hands each CTA to its tile program or device call.

#include "te/Cuda/Emitter.h"

#include "DeviceCallPrinter.h"
#include "GemmPrinter.h"
#include "Spelling.h"
#include "TileProgramPrinter.h"
#include "dialects/kernel/Annotations.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::cuda;
using namespace mlir::te::kernel;
using llvm::formatv;

static bool isOnlyRead(Value buffer) {
  return llvm::all_of(buffer.getUsers(), [&](Operation *user) {
    auto gemm = dyn_cast<MainloopOp>(user);
    return gemm ? buffer != gemm.getCounter()
                : isa<LoadOp, LoadScalesOp, RandomOp, TileProgramOp>(user);
  });
}

static FailureOr<std::string> spellParameters(KernelOp kernel, const ProgramDims &dims) {
  SmallVector<std::string> parameters;
  for (Value argument : kernel.getBody()->getArguments()) {
    auto buffer = dyn_cast<BufferType>(argument.getType());
    if (!buffer) {
      parameters.push_back("bool " + spellArgument(argument));
      continue;
    }
    StringRef element = spellType(buffer.getElementType());
    if (element.empty())
      return kernel.emitOpError() << "has a buffer of " << buffer.getElementType()
                                  << ", which generated code cannot hold";
    // The compiler would move accesses through a restricted pointer across a rehearsal's fences.
    bool isShared = llvm::any_of(argument.getUsers(), llvm::IsaPred<RehearseOp>);
    parameters.push_back(formatv("{0}{1} *{2}{3}", isOnlyRead(argument) ? "const " : "", element,
                                 isShared ? "" : "__restrict__ ", spellArgument(argument)));
  }
  if (kernel.getRehearsalMark())
    parameters.push_back("const void *mark");
  for (size_t index : llvm::seq(dims.getDims().size()))
    parameters.push_back(formatv("te::i64 dim{0}", index));
  for (auto deviceCall : kernel.getOps<DeviceCallOp>())
    for (size_t index : llvm::seq(deviceCall.listTensorMaps().size()))
      parameters.push_back(formatv("TE_TENSOR_MAP map{0}", index));
  return llvm::join(parameters, ",\n    ");
}

/// Appends the statements that run CTA number `cta` of the grid.
static void printParts(KernelOp kernel, bool isRehearsal, KernelText &text) {
  Operation *end =
      isRehearsal ? kernel.getRehearsals().back()->getParentOp()->getNextNode() : nullptr;
  for (auto [index, part] : llvm::enumerate(*kernel.getBody())) {
    if (&part == end)
      break;
    auto tileProgram = dyn_cast<TileProgramOp>(part);
    AffineExpr ctas =
        tileProgram ? tileProgram.getCtas() : cast<DeviceCallOp>(part).getCtas().getResult(0);
    bool isLast = &part == &kernel.getBody()->back();
    if (!isLast)
      text.body += formatv("  const te::u32 ctas{0} = te::u32({1});\n  if (cta < ctas{0}) {{\n",
                           index, spellSize(ctas));
    else
      text.body += "  {\n";
    if (part.hasAttr(kIfColdAttr) && !isRehearsal)
      text.body += formatv("    if (!({0}.is_cold()))\n      return;\n",
                           spellSlots(kernel, ".is_cold() ||"));
    if (tileProgram && isRehearsal)
      printRehearsal(tileProgram, index, text);
    else if (tileProgram)
      printTileProgram(tileProgram, index, text);
    else if (!isRehearsal)
      printDeviceCall(cast<DeviceCallOp>(part), text);
    text.body += isLast ? "  }\n" : formatv("    return;\n  }\n  cta -= ctas{0};\n", index).str();
  }
}

FailureOr<std::string> te::emitKernel(KernelOp kernel, const ProgramDims &dims) {
  if (!kernel.isScheduled())
    return kernel.emitOpError(
        "has a tile program without a schedule; run te-schedule-kernels first");
  FailureOr<std::string> parameters = spellParameters(kernel, dims);
  if (failed(parameters))
    return failure();
  if (MainloopOp gemm = kernel.getMainloop())
    return printGemmKernel(gemm, *parameters);

  KernelText text;
  if (std::string slots = spellSlots(kernel); !slots.empty()) {
    printParts(kernel, /*isRehearsal=*/true, text);
    std::string rehearsal = std::exchange(text.body, {});
    text.guard = "if (awaits_rehearsal)\n  return;\n";
    printParts(kernel, /*isRehearsal=*/false, text);
    text.body = formatv("  te::with_rehearsal([&](te::u32 cta) {{\n{0}"
                        "  }, [&](te::u32 cta, bool awaits_rehearsal) {{\n{1}  },{2});\n",
                        indent(rehearsal), indent(text.body), slots);
  } else {
    text.body = "  te::u32 cta = te::cta_index();\n";
    if (repeatsOneCall(kernel))
      printRepeatedCall(kernel, text);
    else
      printParts(kernel, /*isRehearsal=*/false, text);
  }

  return formatv("{0}TE_KERNEL({1}, {2}) {3}(\n    {4}) {{\n"
                 "  if (!te::await_previous_kernel())\n    return;\n{5}}\n",
                 spellPreamble(text), kernel.getThreads(), kernel.getOccupancy(),
                 kernel.getSymName(), *parameters, text.body)
      .str();
}
