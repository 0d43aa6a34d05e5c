// The tuning file: what `te-compile --tune` found fastest for each problem. docs/gemms.md has its
// format, which every later release reads.

#ifndef TE_DRIVER_TUNING_H
#define TE_DRIVER_TUNING_H

#include "mlir/IR/BuiltinOps.h"
#include "te/Driver/Report.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/JSON.h"

#include <map>

namespace mlir::te {

/// Settings by tuning key; see kTuningConfigAttr. Empty ones are the defaults.
using SettingsByKey = std::map<std::string, std::string>;

void setTuningConfig(ModuleOp module, const SettingsByKey &config);

class TuningFile {
public:
  static llvm::Expected<TuningFile> read(StringRef path);
  /// As read, but a file that is missing or empty has no entries.
  static llvm::Expected<TuningFile> readIfAny(StringRef path);
  std::string toJson() const;

  /// Replaces the entries for these problems on `target`, and keeps all others as they are.
  void record(StringRef target, StringRef device, const SettingsByKey &config);

  /// Leaves out the settings that this compiler does not have.
  SettingsByKey getConfig(StringRef target) const;

  /// Remarks on each entry that had no part in `report`, or may be outdated.
  std::vector<std::string> review(const Report &report) const;

private:
  /// By target and problem. Like `others`, they keep the keys that mean nothing to us.
  std::map<std::pair<std::string, std::string>, llvm::json::Object> entries;
  llvm::json::Object others;
};

} // namespace mlir::te

#endif // TE_DRIVER_TUNING_H
