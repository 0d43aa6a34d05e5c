#include "te/Driver/Tuning.h"

#include "mlir/IR/Builders.h"
#include "te/Kernel/ChoiceAttrs.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/xxhash.h"

using namespace mlir;
using namespace mlir::te;
namespace json = llvm::json;

static constexpr StringLiteral kVersionKey = "te_mlir_tuning";
static constexpr int64_t kVersion = 1;

static constexpr std::pair<StringLiteral, std::string Tuning::*> kTexts[] = {
    {"compiler", &Tuning::compiler},
    {"target", &Tuning::target},
    {"device", &Tuning::device},
    {"program", &Tuning::program}};

static llvm::Error refuse(StringRef path, const Twine &reason) {
  return llvm::createStringError("the tuning file " + path + " " + reason);
}

void te::setChoices(ModuleOp module, const ChoiceMap &choices) {
  Builder builder(module);
  SmallVector<NamedAttribute> parts;
  for (const auto &[part, settings] : choices)
    parts.push_back(builder.getNamedAttr(part, builder.getStringAttr(settings)));
  module->setAttr(kChoicesAttr, builder.getDictionaryAttr(parts));
}

Tuning Tuning::startFor(ModuleOp module, StringRef target) {
  std::string text;
  llvm::raw_string_ostream os(text);
  module.print(os, OpPrintingFlags().assumeVerified());
  return {.compiler = TE_VERSION,
          .target = target.str(),
          .program = llvm::utohexstr(llvm::xxh3_64bits(text), /*LowerCase=*/true, /*Width=*/16)};
}

llvm::Expected<Tuning> Tuning::read(StringRef path) {
  auto file = llvm::MemoryBuffer::getFile(path);
  if (!file)
    return refuse(path, "cannot be read: " + file.getError().message() +
                            "; te-compile --tune writes one");
  llvm::Expected<json::Value> value = json::parse((*file)->getBuffer());
  if (!value)
    return refuse(path, "is not JSON: " + llvm::toString(value.takeError()));
  const json::Object *object = value->getAsObject();
  std::optional<int64_t> version = object ? object->getInteger(kVersionKey) : std::nullopt;
  if (!version)
    return refuse(path, "has no \"" + kVersionKey + "\", so te-compile --tune did not write it");
  if (*version != kVersion)
    return refuse(path, "has format version " + Twine(*version) + ", and this compiler reads " +
                            Twine(kVersion) + "; tune again");

  Tuning tuning;
  json::Path::Root root("the file");
  json::ObjectMapper mapper(*value, root);
  if (!llvm::all_of(kTexts,
                    [&](auto text) { return mapper.map(text.first, tuning.*text.second); }) ||
      !mapper.map("choices", tuning.choices))
    return refuse(path, "is damaged: " + llvm::toString(root.getError()));
  for (StringRef key : llvm::make_first_range(*object))
    if (key != kVersionKey && key != "choices" &&
        !llvm::is_contained(llvm::make_first_range(kTexts), key))
      return refuse(path, "has the unknown key \"" + key + "\"");
  if (tuning.choices.contains(""))
    return refuse(path, "has a choice without a name");
  return tuning;
}

std::string Tuning::toJson() const {
  std::string text;
  llvm::raw_string_ostream os(text);
  json::OStream out(os, /*IndentSize=*/2);
  out.object([&] {
    out.attribute(kVersionKey, kVersion);
    for (auto [key, field] : kTexts)
      out.attribute(key, this->*field);
    out.attributeObject("choices", [&] {
      for (const auto &[part, settings] : choices)
        out.attribute(part, settings);
    });
  });
  return text + "\n";
}

llvm::Error Tuning::checkMatches(const Tuning &wanted, StringRef path) const {
  if (target != wanted.target)
    return refuse(path, "is for " + target + ", not " + wanted.target);
  if (program != wanted.program)
    return refuse(path, "is for another program (" + program + ", not " + wanted.program +
                            "); tune again after a change of source, bounds, recipe or compiler");
  return llvm::Error::success();
}

llvm::Error Tuning::checkAllUsed(const Report &report, StringRef path) const {
  for (const std::string &part : llvm::make_first_range(choices))
    if (llvm::none_of(report.launches, [&](const LaunchReport &launch) {
          return llvm::is_contained(launch.parts, part);
        }))
      return refuse(path, "has a choice for '" + part +
                              "', which is no GEMM or kernel of this program; tune again");
  return llvm::Error::success();
}
