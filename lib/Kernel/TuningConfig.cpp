#include "TuningConfig.h"

#include "te/Kernel/TuningKey.h"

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

llvm::Error te::checkSettings(StringRef key, StringRef settings) {
  Preferences schedule;
  if (!isGemmKey(key))
    return parseInto<Overrides>(schedule, settings);
  GemmChoice gemm;
  if (llvm::Error error = parseInto<GemmRules>(gemm, settings))
    return error;
  if (!gemm.algorithm.empty() && gemm.use != GemmUse::Library)
    return llvm::createStringError("an algorithm needs the setting library");
  return llvm::Error::success();
}

FailureOr<TuningConfig> TuningConfig::read(ModuleOp module) {
  TuningConfig config;
  Attribute attribute = module->getAttr(kTuningConfigAttr);
  if (!attribute)
    return config;
  auto keys = dyn_cast<DictionaryAttr>(attribute);
  if (!keys ||
      !llvm::all_of(keys, [](NamedAttribute key) { return isa<StringAttr>(key.getValue()); }))
    return emitError(module.getLoc()) << kTuningConfigAttr << " must be a dictionary of strings";
  config.given = true;
  for (NamedAttribute key : keys) {
    StringRef name = key.getName(), settings = cast<StringAttr>(key.getValue());
    if (llvm::Error error = isGemmKey(name)
                                ? parseInto<GemmRules>(config.gemms[name], settings)
                                : parseInto<Overrides>(config.schedules[name], settings))
      return emitError(UnknownLoc::get(module.getContext()))
             << "in the tuning of '" << name << "': " << llvm::toString(std::move(error));
  }
  return config;
}

GemmChoice TuningConfig::getGemm(StringRef key, const GemmChoice &otherwise) const {
  return gemms.contains(key) ? gemms.at(key) : otherwise;
}

Preferences TuningConfig::getSchedule(StringRef key, const Preferences &otherwise) const {
  return schedules.contains(key) ? schedules.at(key) : otherwise;
}

void TuningConfig::markKeys(Operation *op, ArrayRef<StringRef> keys) const {
  if (given)
    op->setAttr(kTuningKeysAttr, Builder(op).getStrArrayAttr(keys));
}
