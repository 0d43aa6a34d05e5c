#include "Choices.h"

#include "te/Kernel/Parts.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

/// Reads `settings` as one rule for everything.
template <class Rules, class Choice>
static llvm::Error parseInto(Choice &choice, StringRef settings) {
  if (settings.find_first_of(":/") != StringRef::npos)
    return llvm::createStringError("expected settings without a pattern, not '" + settings + "'");
  llvm::Expected<Rules> rules = Rules::parse(settings);
  if (rules)
    choice = rules->getFor("");
  return rules.takeError();
}

llvm::Error te::checkSettings(StringRef part, StringRef settings) {
  Preferences schedule;
  if (!isGemmPart(part))
    return parseInto<Overrides>(schedule, settings);
  GemmChoice gemm;
  if (llvm::Error error = parseInto<GemmRules>(gemm, settings))
    return error;
  if (!gemm.algorithm.empty() && gemm.use != GemmUse::Library)
    return llvm::createStringError("an algorithm needs the setting library");
  return llvm::Error::success();
}

FailureOr<Choices> Choices::read(ModuleOp module) {
  Choices choices;
  Attribute attribute = module->getAttr(kChoicesAttr);
  if (!attribute)
    return choices;
  auto parts = dyn_cast<DictionaryAttr>(attribute);
  if (!parts ||
      !llvm::all_of(parts, [](NamedAttribute part) { return isa<StringAttr>(part.getValue()); }))
    return emitError(module.getLoc()) << kChoicesAttr << " must be a dictionary of strings";
  choices.given = true;
  for (NamedAttribute part : parts) {
    StringRef name = part.getName(), settings = cast<StringAttr>(part.getValue());
    if (llvm::Error error = isGemmPart(name)
                                ? parseInto<GemmRules>(choices.gemms[name], settings)
                                : parseInto<Overrides>(choices.schedules[name], settings))
      return emitError(UnknownLoc::get(module.getContext()))
             << "in the tuning of '" << name << "': " << llvm::toString(std::move(error));
  }
  return choices;
}

GemmChoice Choices::getGemm(StringRef part, const GemmChoice &otherwise) const {
  return gemms.contains(part) ? gemms.at(part) : otherwise;
}

Preferences Choices::getSchedule(StringRef part, const Preferences &otherwise) const {
  return schedules.contains(part) ? schedules.at(part) : otherwise;
}

void Choices::markParts(Operation *op, ArrayRef<StringRef> parts) const {
  if (given)
    op->setAttr(kPartsAttr, Builder(op).getStrArrayAttr(parts));
}
