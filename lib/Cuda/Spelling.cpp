#include "Spelling.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::te;
using llvm::formatv;

StringRef cuda::spellType(Type elementType) {
  return TypeSwitch<Type, StringRef>(elementType)
      .Case([](Float32Type) { return "float"; })
      .Case([](BFloat16Type) { return "te::bf16"; })
      .Case([](Float16Type) { return "te::f16"; })
      .Case([](Float8E4M3FNType) { return "te::e4m3"; })
      .Case([](Float8E5M2Type) { return "te::e5m2"; })
      .Case([](Float4E2M1FNType) { return "te::e2m1"; })
      .Case([](Float8E8M0FNUType) { return "te::e8m0"; })
      .Default([](Type type) {
        if (type.isInteger(1))
          return "te::boolean";
        return type.isInteger(32) ? "te::i32" : type.isInteger(64) ? "te::i64" : "";
      });
}

static std::string spellBits(float value) {
  return formatv("{0:x}u", llvm::bit_cast<uint32_t>(value));
}

std::string cuda::spellFloat(float value) {
  if (!std::isfinite(value))
    return "te::from_bits(" + spellBits(value) + ")";
  // APFloat, unlike printf, does not follow the locale of a program that embeds the compiler.
  SmallString<24> digits;
  APFloat(value).toString(digits, /*FormatPrecision=*/9);
  if (digits.find_first_of(".E") == StringRef::npos)
    digits += ".0";
  return (digits + "f").str();
}

std::string cuda::spellSize(AffineExpr size) {
  if (auto constant = dyn_cast<AffineConstantExpr>(size))
    return formatv("{0}ll", constant.getValue());
  if (auto symbol = dyn_cast<AffineSymbolExpr>(size))
    return formatv("dim{0}", symbol.getPosition());
  auto binary = cast<AffineBinaryOpExpr>(size);
  std::string lhs = spellSize(binary.getLHS()), rhs = spellSize(binary.getRHS());
  switch (size.getKind()) {
  case AffineExprKind::Add:
    return formatv("({0} + {1})", lhs, rhs);
  case AffineExprKind::Mul:
    return formatv("({0} * {1})", lhs, rhs);
  case AffineExprKind::Mod:
    return formatv("({0} % {1})", lhs, rhs);
  case AffineExprKind::CeilDiv:
    return formatv("(({0} + {1} - 1) / {1})", lhs, rhs);
  default:
    return formatv("({0} / {1})", lhs, rhs);
  }
}

std::string cuda::spellGroups(int64_t groups, Value table, AffineExpr rows) {
  if (table)
    return formatv("te::TableGroups<{0}>{{{1}, {2}}", groups, spellArgument(table),
                   spellSize(rows));
  return formatv("te::EqualGroups<{0}>{{{1}}", groups, spellSize(rows));
}

std::string cuda::spellParameter(Attribute parameter) {
  return TypeSwitch<Attribute, std::string>(parameter)
      .Case([](BoolAttr flag) { return flag.getValue() ? "true" : "false"; })
      .Case([](IntegerAttr number) { return std::to_string(number.getValue().getSExtValue()); })
      .Case([](FloatAttr number) { return spellBits(float(number.getValueAsDouble())); })
      .Case([](TypeAttr type) { return spellType(type.getValue()).str(); })
      .Case([](DenseI64ArrayAttr list) {
        std::string text = "te::List<te::i64";
        for (int64_t number : list.asArrayRef())
          text += ", " + std::to_string(number);
        return text + ">";
      })
      .Case([](DenseF32ArrayAttr list) {
        std::string text = "te::List<te::u32";
        for (float number : list.asArrayRef())
          text += ", " + spellBits(number);
        return text + ">";
      });
}

std::string cuda::spellArgument(Value argument) {
  return formatv("arg{0}", cast<BlockArgument>(argument).getArgNumber());
}

std::string cuda::indent(StringRef lines) {
  std::string indented;
  for (StringRef line : llvm::split(lines, '\n'))
    if (!line.empty())
      indented += ("  " + line + "\n").str();
  return indented;
}
