// Typed access to a JSON configuration, with errors that point at the offending key.

#ifndef TE_LIB_IMPORT_CONFIG_H
#define TE_LIB_IMPORT_CONFIG_H

#include "mlir/IR/Location.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/MemoryBufferRef.h"

namespace mlir::te {

/// No width of a model exceeds this, which keeps products of sizes far from overflow.
constexpr int64_t kMaxConfigSize = 1 << 24;

/// Whether `rate` is a dropout rate, also once it is rounded to FP32.
inline bool isRate(double rate) { return 0 <= rate && rate < 1 && float(rate) < 1; }

/// A parsed file. Only its first error is reported, so that readers need not stop at each key.
class ConfigFile {
public:
  ConfigFile(llvm::MemoryBufferRef buffer, MLIRContext *context);

  const llvm::json::Object &getRoot() const { return root; }
  bool hasFailed() const { return failed; }

  /// Where `key` first appears, or else the start of the file.
  Location locate(StringRef key) const;
  void fail(StringRef key, const Twine &message);

private:
  llvm::MemoryBufferRef buffer;
  MLIRContext *context;
  llvm::json::Object root;
  bool failed = false;
};

/// One object of a file. A key that is absent or null reads as `fallback`, and is an error if
/// there is none. After an error a getter returns some valid value.
class Config {
public:
  explicit Config(ConfigFile &file) : file(file), object(file.getRoot()) {}

  bool hasFailed() const { return file.hasFailed(); }

  /// Whether `key` is present and not null.
  bool has(StringRef key) const { return find(key) != nullptr; }
  bool isNull(StringRef key) const { return object.get(key) && !has(key); }

  int64_t getInteger(StringRef key, int64_t least, int64_t most,
                     std::optional<int64_t> fallback = {}) const;
  int64_t getSize(StringRef key, std::optional<int64_t> fallback = {}) const {
    return getInteger(key, 1, kMaxConfigSize, fallback);
  }
  /// Positive and finite in FP32.
  double getPositive(StringRef key, std::optional<double> fallback = {}) const;
  double getNonNegative(StringRef key, double fallback) const;
  double getRate(StringRef key, double fallback) const;
  bool getFlag(StringRef key, bool fallback) const;
  StringRef getString(StringRef key, std::optional<StringRef> fallback = {}) const;
  SmallVector<StringRef> getStrings(StringRef key) const;
  /// Empty if the key is absent or null.
  SmallVector<int64_t> getIntegers(StringRef key) const;
  /// Nothing if the key is absent, null or empty.
  std::optional<Config> getObject(StringRef key) const;
  /// The keys whose values are objects.
  SmallVector<StringRef> getObjectKeys() const;

  /// Reports "'KEY' COMPLAINT".
  void fail(StringRef key, const Twine &complaint) const;
  /// Reports "'KEY' is VALUE, but RULE".
  void reject(StringRef key, const Twine &rule) const;

private:
  Config(ConfigFile &file, const llvm::json::Object &object, std::string prefix)
      : file(file), object(object), prefix(std::move(prefix)) {}

  const llvm::json::Value *find(StringRef key) const;

  template <typename T, typename Convert>
  T read(StringRef key, std::optional<T> fallback, T placeholder, const Twine &expected,
         Convert convert) const;

  ConfigFile &file;
  const llvm::json::Object &object;
  std::string prefix;
};

} // namespace mlir::te

#endif // TE_LIB_IMPORT_CONFIG_H
