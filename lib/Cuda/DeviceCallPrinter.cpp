#include "DeviceCallPrinter.h"

#include "Spelling.h"
#include "dialects/kernel/ScalarCalls.h"
#include "dialects/te/Scalar.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::cuda;
using namespace mlir::te::kernel;
using llvm::formatv;

/// Integers and booleans are held as the bits of floats, as in tile programs.
static std::string spellScalarOp(Operation &op, const DenseMap<Value, std::string> &names) {
  auto list = [&](ValueRange values) {
    return llvm::join(llvm::map_range(values, [&](Value value) { return names.at(value); }), ", ");
  };
  if (std::optional<ScalarCall> call = selectCall(&op))
    return formatv("te::math::{0}({1})", stringifyFunction(call->function), list(call->operands));
  if (op.getNumOperands() == 0)
    return op.getResult(0).getType().isF32()
               ? spellFloat(llvm::bit_cast<float>(getConstantBits(&op)))
               : formatv("te::from_bits({0}u)", getConstantBits(&op)).str();
  if (getScalarKind(&op) == ScalarKind::ExtUI)
    return list(op.getOperands());
  Comparison holds(&op);
  StringRef type = op.getOperand(0).getType().isF32() ? "float"
                   : holds.isSigned                   ? "te::i32"
                                                      : "te::u32";
  return formatv("te::math::compare<{0}, {1}, {2}, {3}, {4}>({5})", type, holds.less, holds.equal,
                 holds.greater, holds.unordered, list(op.getOperands()));
}

static std::string spellFunction(Block &body) {
  DenseMap<Value, std::string> names;
  for (BlockArgument argument : body.getArguments())
    names[argument] = formatv("in[{0}]", argument.getArgNumber());
  std::string text = "  static TE_DEVICE void compute(const float *in, float *out) {\n";
  for (auto [index, op] : llvm::enumerate(body.without_terminator())) {
    text += formatv("    const float v{0} = {1};\n", index, spellScalarOp(op, names));
    names[op.getResult(0)] = formatv("v{0}", index);
  }
  for (auto [index, yielded] : llvm::enumerate(body.back().getOperands()))
    text += formatv("    out[{0}] = {1};\n", index, names.at(yielded));
  return text + "  }\n";
}

/// Declares a struct with a constant or a type for each member, and returns its name.
static std::string declareStruct(DictionaryAttr members, Region *function, KernelText &text) {
  std::string name = formatv("Config{0}", text.structs++);
  text.declarations += formatv("struct {0} {{\n", name);
  for (NamedAttribute member : members) {
    auto number = dyn_cast<FloatAttr>(member.getValue());
    text.declarations += formatv(
        isa<TypeAttr>(member.getValue()) ? "  using {0} = {1};\n"
                                         : "  static constexpr auto k{0} = {1};\n",
        llvm::convertToCamelFromSnakeCase(member.getName(), /*capitalizeFirst=*/true),
        number ? spellFloat(float(number.getValueAsDouble())) : spellParameter(member.getValue()));
  }
  if (function && !function->empty()) {
    text.headers.insert("core/math.cuh");
    text.declarations += spellFunction(function->front());
  }
  text.declarations += "};\n\n";
  return name;
}

static void printCall(DeviceCallOp deviceCall, ArrayRef<std::string> buffers, KernelText &text) {
  text.headers.insert(deviceCall.getHeader().str());
  SmallVector<std::string> arguments = {"cta"}, parameters;
  size_t maps = deviceCall.listTensorMaps().size();
  for (auto [index, buffer] : llvm::enumerate(buffers))
    arguments.push_back(index < maps ? formatv("map{0}", index) : buffer);
  auto sizes = llvm::map_to_vector(deviceCall.getSizes().getResults(), spellSize);
  arguments.insert(arguments.end() - deviceCall.getTrailing(), sizes.begin(), sizes.end());
  for (Attribute parameter : deviceCall.getParameters()) {
    auto members = dyn_cast<DictionaryAttr>(parameter);
    Region *function = parameters.empty() ? &deviceCall.getFunction() : nullptr;
    parameters.push_back(members ? declareStruct(members, function, text)
                                 : spellParameter(parameter));
  }
  text.body += indent(indent(text.guard));
  text.body += formatv("    te::{0}{1}({2});\n", deviceCall.getCallee(),
                       parameters.empty() ? "" : "<" + llvm::join(parameters, ", ") + ">",
                       llvm::join(arguments, ", "));
}

void cuda::printDeviceCall(DeviceCallOp deviceCall, KernelText &text) {
  printCall(deviceCall, llvm::map_to_vector(deviceCall.getBuffers(), spellArgument), text);
}

bool cuda::repeatsOneCall(KernelOp kernel) {
  Block &body = *kernel.getBody();
  return !llvm::hasSingleElement(body) && llvm::all_of(body, [&](Operation &op) {
    auto deviceCall = dyn_cast<DeviceCallOp>(op);
    return deviceCall && deviceCall.getFunction().empty() &&
           op.getAttrDictionary() == body.front().getAttrDictionary() &&
           llvm::equal(op.getOperandTypes(), body.front().getOperandTypes());
  });
}

void cuda::printRepeatedCall(KernelOp kernel, KernelText &text) {
  auto first = cast<DeviceCallOp>(kernel.getBody()->front());
  text.body += formatv("  const te::u32 ctas = te::u32({0}), call = cta / ctas;\n  cta %= ctas;\n",
                       spellSize(first.getCtas().getResult(0)));
  SmallVector<std::string> buffers;
  for (auto [index, buffer] : llvm::enumerate(first.getBuffers())) {
    buffers.push_back(formatv("buffer{0}", index));
    text.body += formatv("  auto *{0} = {1};\n", buffers.back(), spellArgument(buffer));
    for (auto [call, op] : llvm::drop_begin(llvm::enumerate(*kernel.getBody())))
      text.body += formatv("  {0} = call == {1} ? {2} : {0};\n", buffers.back(), call,
                           spellArgument(op.getOperand(index)));
  }
  text.body += "  {\n";
  printCall(first, buffers, text);
  text.body += "  }\n";
}
