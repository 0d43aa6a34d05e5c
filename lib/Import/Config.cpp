#include "lib/Import/Config.h"

#include "mlir/IR/Diagnostics.h"
#include "te/Support/Text.h"
#include "llvm/Support/FormatVariadic.h"

#include <limits>

using namespace mlir;
using namespace mlir::te;
namespace json = llvm::json;

/// Python writes Infinity and NaN, which are not JSON. As strings they do no harm in a key that is
/// ignored, and are refused by name in one that is read.
static std::string quoteNonFinite(StringRef text) {
  constexpr StringLiteral kWords[] = {"Infinity", "-Infinity", "NaN"};
  std::string quoted;
  bool inString = false;
  while (!text.empty()) {
    const auto *word =
        llvm::find_if(kWords, [&](StringRef each) { return text.starts_with(each); });
    if (!inString && word != std::end(kWords)) {
      quoted += ("\"" + *word + "\"").str();
      text = text.drop_front(word->size());
      continue;
    }
    inString ^= text.front() == '"';
    StringRef next = text.take_front(inString && text.front() == '\\' ? 2 : 1);
    quoted += next;
    text = text.drop_front(next.size());
  }
  return quoted;
}

ConfigFile::ConfigFile(llvm::MemoryBufferRef buffer, MLIRContext *context)
    : buffer(buffer), context(context) {
  llvm::Expected<json::Value> parsed = parseJson(quoteNonFinite(buffer.getBuffer()));
  if (!parsed)
    fail("", "the file " + toString(parsed.takeError()));
  else if (json::Object *object = parsed->getAsObject())
    root = std::move(*object);
  else
    fail("", "not a model configuration: expected a JSON object");
}

Location ConfigFile::locate(StringRef key) const {
  StringRef text = dropByteOrderMark(buffer.getBuffer());
  size_t offset = key.empty() ? StringRef::npos : text.find(("\"" + key + "\"").str());
  StringRef before = text.take_front(offset == StringRef::npos ? 0 : offset);
  size_t lineStart = before.contains('\n') ? before.rfind('\n') + 1 : 0;
  return FileLineColLoc::get(context, buffer.getBufferIdentifier(), before.count('\n') + 1,
                             before.size() - lineStart + 1);
}

void ConfigFile::fail(StringRef key, const Twine &message) {
  if (!std::exchange(failed, true))
    emitError(locate(key), makePrintable(message.str()));
}

const json::Value *Config::find(StringRef key) const {
  const json::Value *value = object.get(key);
  return value && value->kind() != json::Value::Null ? value : nullptr;
}

void Config::fail(StringRef key, const Twine &complaint) const {
  file.fail(key, "'" + prefix + key + "' " + complaint);
}

void Config::reject(StringRef key, const Twine &rule) const {
  constexpr size_t kMaxShown = 60;
  const json::Value *value = find(key);
  std::string shown = value ? llvm::formatv("{0}", *value).str() : "left to its default";
  if (value && value->getAsNumber() && !value->getAsInteger())
    shown = llvm::formatv("{0}", llvm::format("%g", *value->getAsNumber())).str();
  if (shown.size() > kMaxShown)
    shown = shown.substr(0, kMaxShown) + "...";
  fail(key, "is " + shown + ", but " + rule);
}

template <typename T, typename Convert>
T Config::read(StringRef key, std::optional<T> fallback, T placeholder, const Twine &expected,
               Convert convert) const {
  const json::Value *value = find(key);
  if (std::optional<T> result = value ? convert(*value) : std::move(fallback))
    return *result;
  if (value)
    reject(key, "must be " + expected);
  else
    fail(key, "is missing; it must be " + expected);
  return placeholder;
}

template <typename T, typename Predicate>
static std::optional<T> keepIf(std::optional<T> value, Predicate predicate) {
  return value && predicate(*value) ? value : std::nullopt;
}

int64_t Config::getInteger(StringRef key, int64_t least, int64_t most,
                           std::optional<int64_t> fallback) const {
  return read(key, fallback, least, "an integer from " + Twine(least) + " to " + Twine(most),
              [&](const json::Value &value) {
                return keepIf(value.getAsInteger(),
                              [&](int64_t number) { return least <= number && number <= most; });
              });
}

double Config::getPositive(StringRef key, std::optional<double> fallback) const {
  using Limits = std::numeric_limits<float>;
  return read(key, fallback, 1.0, "a positive number in the range of FP32",
              [](const json::Value &value) {
                return keepIf(value.getAsNumber(), [](double number) {
                  return Limits::min() <= number && number <= Limits::max();
                });
              });
}

double Config::getNonNegative(StringRef key, double fallback) const {
  return read<double>(key, fallback, 0, "a number from 0 up in the range of FP32",
                      [](const json::Value &value) {
                        return keepIf(value.getAsNumber(), [](double number) {
                          return 0 <= number && number <= std::numeric_limits<float>::max();
                        });
                      });
}

double Config::getRate(StringRef key, double fallback) const {
  return read<double>(key, fallback, 0, "at least 0 and below 1", [](const json::Value &value) {
    return keepIf(value.getAsNumber(), [](double number) { return isRate(number); });
  });
}

bool Config::getFlag(StringRef key, bool fallback) const {
  return read<bool>(key, fallback, fallback, "true or false",
                    [](const json::Value &value) { return value.getAsBoolean(); });
}

StringRef Config::getString(StringRef key, std::optional<StringRef> fallback) const {
  return read(key, fallback, StringRef(), "a string",
              [](const json::Value &value) { return value.getAsString(); });
}

/// The elements of an array, if `convert` takes them all.
template <typename T>
static std::optional<SmallVector<T>> getList(const json::Value &value,
                                             std::optional<T> (json::Value::*convert)() const) {
  const json::Array *array = value.getAsArray();
  if (!array)
    return std::nullopt;
  SmallVector<T> list;
  for (const json::Value &element : *array) {
    std::optional<T> converted = (element.*convert)();
    if (!converted)
      return std::nullopt;
    list.push_back(*converted);
  }
  return list;
}

SmallVector<StringRef> Config::getStrings(StringRef key) const {
  return read<SmallVector<StringRef>>(
      key, std::nullopt, {}, "a list of strings",
      [](const json::Value &value) { return getList(value, &json::Value::getAsString); });
}

SmallVector<int64_t> Config::getIntegers(StringRef key) const {
  return read<SmallVector<int64_t>>(
      key, SmallVector<int64_t>(), {}, "a list of integers",
      [](const json::Value &value) { return getList(value, &json::Value::getAsInteger); });
}

std::optional<Config> Config::getObject(StringRef key) const {
  const json::Object *nested = object.getObject(key);
  if (!nested && has(key))
    reject(key, "must be an object");
  if (!nested || nested->empty())
    return std::nullopt;
  return Config(file, *nested, (prefix + key + ".").str());
}

SmallVector<StringRef> Config::getObjectKeys() const {
  SmallVector<StringRef> keys;
  for (const auto &[key, value] : object)
    if (value.getAsObject())
      keys.push_back(key);
  llvm::sort(keys);
  return keys;
}
