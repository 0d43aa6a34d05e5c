#include "te/Driver/Tuning.h"

#include "dialects/kernel/Annotations.h"
#include "mlir/IR/Builders.h"
#include "te/Kernel/TuningKey.h"
#include "te/Support/Files.h"
#include "te/Support/Text.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"

#include <set>

using namespace mlir;
using namespace mlir::te;
namespace json = llvm::json;

static constexpr StringLiteral kVersionKey = "te_mlir_tuning", kEntriesKey = "entries";
static constexpr int64_t kVersion = 1;

static StringRef getText(const json::Object &entry, StringRef key) {
  return entry.getString(key).value_or("");
}

/// The settings of an entry, under their present keys. Release 0.1 wrote other ones.
static std::string getSettings(const json::Object &entry) {
  static constexpr std::pair<StringLiteral, StringLiteral> kRenamed[] = {
      {"band=", "tile_rows="},
      {"lanes=", "threads_per_row="},
      {"rows=", "rows_per_thread="},
      {"stripe=", "raster_group="}};
  SmallVector<std::string> settings;
  for (StringRef setting : llvm::split(getText(entry, "settings"), ',')) {
    settings.push_back(setting.str());
    for (auto [old, present] : kRenamed)
      if (setting.starts_with(old))
        settings.back().replace(0, old.size(), present);
  }
  return llvm::join(settings, ",");
}

void te::setTuningConfig(ModuleOp module, const SettingsByKey &config) {
  Builder builder(module);
  SmallVector<NamedAttribute> keys;
  for (const auto &[key, settings] : config)
    keys.push_back(builder.getNamedAttr(key, builder.getStringAttr(settings)));
  module->setAttr(kTuningConfigAttr, builder.getDictionaryAttr(keys));
}

/// What is wrong with an entry, if anything.
static std::string findDamage(const json::Value &value) {
  const json::Object *entry = value.getAsObject();
  if (!entry)
    return "is no object";
  for (StringRef key : {"target", "problem"})
    if (getText(*entry, key).empty())
      return ("needs a string as its \"" + key + "\"").str();
  for (StringRef key : {"settings", "device", "compiler"})
    if (const json::Value *text = entry->get(key);
        text && !text->getAsString() && !text->getAsNull())
      return ("needs a string as its \"" + key + "\"").str();
  return "";
}

llvm::Expected<TuningFile> TuningFile::read(StringRef path) {
  auto refuse = [&](const Twine &reason) {
    return llvm::createStringError("the tuning file " + path + " " + reason);
  };
  auto file = readFile(path);
  if (!file)
    return llvm::createStringError(llvm::toString(file.takeError()) +
                                   "; te-compile --tune writes a tuning file");
  llvm::Expected<json::Value> value = parseJson((*file)->getBuffer());
  if (!value)
    return refuse(llvm::toString(value.takeError()));
  json::Object *object = value->getAsObject();
  std::optional<int64_t> version = object ? object->getInteger(kVersionKey) : std::nullopt;
  if (!version)
    return refuse("has no \"" + kVersionKey + "\", so te-compile --tune did not write it");
  if (*version != kVersion)
    return refuse("has format version " + Twine(*version) + ", and this compiler reads " +
                  Twine(kVersion) + "; use the release that wrote it, or tune into a new file");
  json::Array *list = object->getArray(kEntriesKey);
  if (!list)
    return refuse("is damaged: it needs a list of \"" + kEntriesKey + "\"");

  TuningFile tuning;
  for (auto [index, element] : llvm::enumerate(*list)) {
    if (std::string damage = findDamage(element); !damage.empty())
      return refuse("is damaged: entry " + Twine(index + 1) + " " + damage);
    const json::Object &entry = *element.getAsObject();
    std::pair key(getText(entry, "target").str(), getText(entry, "problem").str());
    if (!tuning.entries.emplace(key, entry).second)
      return refuse("has two entries for '" + makePrintable(key.second) + "'; remove one");
  }
  tuning.others = std::move(*object);
  tuning.others.erase(kVersionKey);
  tuning.others.erase(kEntriesKey);
  return tuning;
}

llvm::Expected<TuningFile> TuningFile::readIfAny(StringRef path) {
  uint64_t bytes = 0;
  if (!llvm::sys::fs::exists(path) || (!llvm::sys::fs::file_size(path, bytes) && bytes == 0))
    return TuningFile();
  return read(path);
}

std::string TuningFile::toJson() const {
  json::Object file = others;
  file[kVersionKey] = kVersion;
  file[kEntriesKey] =
      json::Array(llvm::map_range(llvm::make_second_range(entries), [](json::Object entry) {
        return json::Value(std::move(entry));
      }));
  return llvm::formatv("{0:2}\n", json::Value(std::move(file)));
}

void TuningFile::record(StringRef target, StringRef device, const SettingsByKey &config) {
  for (const auto &[key, settings] : config)
    entries[{target.str(), key}] = json::Object{{"target", target.str()},
                                                {"problem", key},
                                                {"settings", settings},
                                                {"device", toJsonString(device.str())},
                                                {"compiler", TE_VERSION}};
}

SettingsByKey TuningFile::getConfig(StringRef target) const {
  SettingsByKey config;
  for (const auto &[key, entry] : entries)
    if (std::string settings = getSettings(entry);
        key.first == target && !llvm::errorToBool(checkSettings(key.second, settings)))
      config[key.second] = settings;
  return config;
}

std::vector<std::string> TuningFile::review(const Report &report) const {
  llvm::StringSet<> keys;
  for (const LaunchReport &launch : report.launches)
    keys.insert_range(launch.tuningKeys);

  std::vector<std::string> remarks;
  SmallVector<std::string> unused;
  std::set<StringRef> otherCompilers;
  for (const auto &[key, entry] : entries) {
    const auto &[target, problem] = key;
    if (target != report.target || !keys.contains(problem))
      unused.push_back((Twine("'") + problem + "' on " + target).str());
    else if (llvm::Error error = checkSettings(problem, getSettings(entry)))
      remarks.push_back("'" + problem +
                        "' keeps its defaults, since this compiler cannot follow its entry: " +
                        llvm::toString(std::move(error)));
    else if (StringRef compiler = getText(entry, "compiler");
             !compiler.empty() && compiler != TE_VERSION)
      otherCompilers.insert(compiler);
  }
  if (!otherCompilers.empty())
    remarks.push_back("entries were tuned with TE-MLIR " + llvm::join(otherCompilers, " and ") +
                      ", so they may no longer be the fastest");
  // A file that many programs share has many of these.
  constexpr size_t kMostNamed = 3;
  if (!unused.empty())
    remarks.push_back(llvm::formatv(
        "{0} of {1} entries are for problems that this program does not have: {2}{3}",
        unused.size(), entries.size(), llvm::join(ArrayRef(unused).take_front(kMostNamed), ", "),
        unused.size() > kMostNamed ? " and others" : ""));
  return remarks;
}
