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
  auto advance = [&] { return succeeded(parser.parseOptionalComma()); };
  bool hasMore = advance();
  auto accept = [&](StringRef word) {
    return hasMore && succeeded(parser.parseOptionalKeyword(word));
  };
  bool swizzled = false, stacked = accept("stacked"), ragged = !stacked && accept("groups");
  if (hasMore && !stacked && !ragged) {
    if (parser.parseDimensionList(block, /*allowDynamic=*/false) || parser.parseType(scaleType))
      return {};
    hasMore = advance();
    swizzled = accept("swizzled");
    hasMore = swizzled ? advance() : hasMore;
    stacked = accept("stacked");
    ragged = !stacked && accept("groups");
    if (hasMore && !stacked && !ragged) {
      parser.emitError(parser.getCurrentLocation(), "expected 'swizzled', 'groups' or 'stacked'");
      return {};
    }
  }
  int64_t groups = stacked && codes.getRank() > 0 ? codes.getDimSize(0) : 0;
  if ((ragged && parser.parseInteger(groups)) || parser.parseGreater())
    return {};
  if (ragged && groups == 0) {
    parser.emitError(loc, "there are 0 groups, but there must be at least one");
    return {};
  }
  return parser.getChecked<QuantizedType>(loc, parser.getContext(), codes, *direction, block,
                                          scaleType, swizzled, groups, stacked);
}

void QuantizedType::print(AsmPrinter &printer) const {
  printer << '<' << getCodes() << ", " << stringifyDirection(getDirection());
  if (!isPerTensor()) {
    printer << ", ";
    printer.printDimensionList(getBlock());
    printer << 'x' << getScaleType();
  }
  if (getSwizzled())
    printer << ", swizzled";
  if (isRagged())
    printer << ", groups " << getGroups();
  printer << (isStacked() ? ", stacked>" : ">");
}

Type GroupsType::parse(AsmParser &parser) {
  SMLoc loc = parser.getCurrentLocation();
  int64_t count = 0;
  SmallVector<int64_t> sizes;
  Attribute dims;
  if (parser.parseLess() || parser.parseInteger(count) || parser.parseKeyword("of") ||
      parser.parseDimensionList(sizes, /*allowDynamic=*/true, /*withTrailingX=*/false) ||
      (succeeded(parser.parseOptionalComma()) && parser.parseAttribute(dims)) ||
      parser.parseGreater())
    return {};
  return parser.getChecked<GroupsType>(
      loc, parser.getContext(), count,
      RankedTensorType::get(sizes, parser.getBuilder().getI1Type(), dims));
}

void GroupsType::print(AsmPrinter &printer) const {
  printer << '<' << getCount() << " of ";
  printer.printDimensionList(getRows().getShape());
  if (Attribute dims = getRows().getEncoding())
    printer << ", " << dims;
  printer << '>';
}

bool te::isGated(Activation kind) { return stringifyActivation(kind).ends_with("glu"); }

SmallVector<float> te::getActivationParameters(Activation kind,
                                               std::optional<ArrayRef<float>> given) {
  if (given)
    return llvm::to_vector(*given);
  SmallVector<float> defaults;
  for (ActivationAttr::Parameter parameter : ActivationAttr::getParametersOf(kind))
    defaults.push_back(parameter.defaultValue);
  return defaults;
}

float te::getLargestValue(Type format) {
  return APFloat::getLargest(cast<FloatType>(format).getFloatSemantics()).convertToFloat();
}
