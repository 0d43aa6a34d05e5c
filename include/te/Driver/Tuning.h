// The tuning file: what `te-compile --tune` found fastest for one program on one card.

#ifndef TE_DRIVER_TUNING_H
#define TE_DRIVER_TUNING_H

#include "mlir/IR/BuiltinOps.h"
#include "te/Driver/Report.h"
#include "llvm/Support/Error.h"

#include <map>

namespace mlir::te {

/// Settings by part; see kChoicesAttr.
using ChoiceMap = std::map<std::string, std::string>;

void setChoices(ModuleOp module, const ChoiceMap &choices);

struct Tuning {
  /// The version of TE-MLIR that it was made with.
  std::string compiler;
  std::string target;
  /// The card's name, for people to read.
  std::string device;
  /// A hash of the program with its recipe applied, bounds included.
  std::string program;
  ChoiceMap choices;

  /// Without a device or choices. `module` has been through the training pipeline.
  static Tuning startFor(ModuleOp module, StringRef target);

  static llvm::Expected<Tuning> read(StringRef path);
  std::string toJson() const;

  /// Refuses a tuning for another program or target than `wanted`.
  llvm::Error checkMatches(const Tuning &wanted, StringRef path) const;
  /// Refuses choices for parts that the compiled program does not have.
  llvm::Error checkAllUsed(const Report &report, StringRef path) const;
};

} // namespace mlir::te

#endif // TE_DRIVER_TUNING_H
