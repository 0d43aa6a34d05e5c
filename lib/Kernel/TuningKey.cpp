// Tuning files hold these descriptions, so a change to one makes their entries miss.

#include "te/Kernel/TuningKey.h"

#include "TuningConfig.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

#include <set>

using namespace mlir;
using namespace mlir::te;

std::string te::describeAtBounds(Type type) {
  std::string text;
  llvm::raw_string_ostream os(text);
  if (!isa<RankedTensorType, QuantizedType>(type)) {
    os << type;
    return text;
  }
  os << getElementType(type) << "[";
  llvm::interleave(getShape(type), os, [&](Dim dim) { os << dim.bound; }, "x");
  os << "]";
  auto quantized = dyn_cast<QuantizedType>(type);
  if (quantized)
    os << " " << stringifyDirection(quantized.getDirection());
  if (quantized && !quantized.isPerTensor())
    os << " " << quantized.getBlockRows() << "x" << quantized.getBlockColumns() << "x"
       << quantized.getScaleType() << (quantized.getSwizzled() ? " swizzled" : "");
  return text;
}

/// In the order of the alphabet, and each once.
static std::string listOps(kernel::CallOp call) {
  auto names = call.getFused().getAsValueRange<StringAttr>();
  return llvm::join(std::set<StringRef>(names.begin(), names.end()), ",");
}

/// The one with the most elements, whatever their order. State that `call` updates does not count.
static std::string describeLargest(kernel::CallOp call, ValueRange values) {
  DenseSet<Value> state;
  for (auto [result, input] : llvm::zip_equal(call.getResults(), call.getTied()))
    if (input != -1)
      state.insert_range(ValueRange{result, call.getOperand(input)});
  std::pair<int64_t, std::string> largest = {0, "state"};
  for (Value value : values)
    if (Type type = value.getType();
        isa<RankedTensorType, QuantizedType>(type) && !state.contains(value))
      largest = std::max(largest, {getMaxElements(getShape(type)), describeAtBounds(type)});
  return largest.second;
}

std::string kernel::getKernelKey(CallOp call) {
  return llvm::formatv("kernel {0}: {1} -> {2}", listOps(call),
                       describeLargest(call, call.getInputs()),
                       describeLargest(call, call.getResults()));
}

std::string kernel::getGemmKey(GemmOpInterface gemm, CallOp reader) {
  std::string key = llvm::formatv("gemm {0}: {1}, {2} -> {3}", stringifyGemmRole(gemm.getRole()),
                                  describeAtBounds(gemm.getLhs().getType()),
                                  describeAtBounds(gemm.getRhs().getType()),
                                  describeAtBounds(gemm->getResult(0).getType()));
  return reader ? key + ", then " + listOps(reader) : key;
}
