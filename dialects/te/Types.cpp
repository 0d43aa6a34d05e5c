#include "dialects/te/Types.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::te;

#include "dialects/te/Enums.cpp.inc"

#define GET_ATTRDEF_CLASSES
#include "dialects/te/Attributes.cpp.inc"

#define GET_TYPEDEF_CLASSES
#include "dialects/te/Types.cpp.inc"

void TEDialect::registerAttributesAndTypes() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "dialects/te/Attributes.cpp.inc"
      >();
  addTypes<
#define GET_TYPEDEF_LIST
#include "dialects/te/Types.cpp.inc"
      >();
}

Attribute DimsAttr::parse(AsmParser &parser, Type) {
  SMLoc loc = parser.getCurrentLocation();
  SmallVector<StringAttr> names;
  SmallVector<int64_t> bounds;
  auto parseDim = [&]() -> ParseResult {
    std::string name;
    if (parser.parseKeywordOrString(&name) || parser.parseColon() ||
        parser.parseInteger(bounds.emplace_back()))
      return failure();
    names.push_back(parser.getBuilder().getStringAttr(name));
    return success();
  };
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::LessGreater, parseDim))
    return {};
  return parser.getChecked<DimsAttr>(loc, parser.getContext(), names, bounds);
}

void DimsAttr::print(AsmPrinter &printer) const {
  printer << '<';
  llvm::interleaveComma(llvm::zip(getNames(), getBounds()), printer, [&](auto dim) {
    printer.printKeywordOrString(std::get<0>(dim));
    printer << ": " << std::get<1>(dim);
  });
  printer << '>';
}

Type QuantizedType::parse(AsmParser &parser) {
  SMLoc loc = parser.getCurrentLocation();
  RankedTensorType codes;
  if (parser.parseLess() || parser.parseType(codes) || parser.parseComma())
    return {};
  FailureOr<Direction> direction = FieldParser<Direction>::parse(parser);
  if (failed(direction))
    return {};
  SmallVector<int64_t> block;
  Type scaleType = parser.getBuilder().getF32Type();
  bool swizzled = false;
  if (succeeded(parser.parseOptionalComma())) {
    if (parser.parseDimensionList(block, /*allowDynamic=*/false) || parser.parseType(scaleType))
      return {};
    swizzled = succeeded(parser.parseOptionalComma());
  }
  if ((swizzled && parser.parseKeyword("swizzled")) || parser.parseGreater())
    return {};
  return parser.getChecked<QuantizedType>(loc, parser.getContext(), codes, *direction, block,
                                          scaleType, swizzled);
}

void QuantizedType::print(AsmPrinter &printer) const {
  printer << '<' << getCodes() << ", " << stringifyDirection(getDirection());
  if (!isPerTensor()) {
    printer << ", ";
    printer.printDimensionList(getBlock());
    printer << 'x' << getScaleType();
  }
  printer << (getSwizzled() ? ", swizzled>" : ">");
}

bool te::isGated(Activation kind) { return stringifyActivation(kind).ends_with("glu"); }

SmallVector<float> te::getActivationParameters(Activation kind,
                                               std::optional<ArrayRef<float>> given) {
  if (given)
    return llvm::to_vector(*given);
  if (kind == Activation::ClampedSwiglu)
    return {7.0f, 1.702f, 1.0f};
  if (kind == Activation::SituGlu)
    return {4.0f, 25.0f};
  return {};
}

float te::getLargestValue(Type format) {
  return APFloat::getLargest(cast<FloatType>(format).getFloatSemantics()).convertToFloat();
}
