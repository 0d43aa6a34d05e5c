// The command line of every program that compiles.

#ifndef TE_DRIVER_FLAGS_H
#define TE_DRIVER_FLAGS_H

#include "te/Driver/Options.h"
#include "llvm/Support/CommandLine.h"

#include <map>

namespace mlir::te {

/// Registers a flag in `category` for each option of `groups`. Construct it before parsing the
/// command line.
class CompileFlags {
public:
  explicit CompileFlags(llvm::cl::OptionCategory &category,
                        ArrayRef<OptionGroup> groups = {OptionGroup::Config, OptionGroup::Training,
                                                        OptionGroup::CodeGeneration});

  llvm::Expected<CompileOptions> getOptions() const;

  /// The name of a flag of `group` that was given, for a program to refuse where it has no effect.
  std::optional<StringRef> findGiven(OptionGroup group) const;

  /// Each flag of `group` that was given, with its values as they were written.
  std::map<std::string, std::string> getGiven(OptionGroup group) const;

private:
  struct Flag {
    const OptionInfo *info;
    std::unique_ptr<llvm::cl::list<std::string>> values;
  };
  std::vector<Flag> flags;
};

/// For llvm::cl::SetVersionPrinter.
void printVersion(raw_ostream &os);

/// The `main` of the program `name`: parses the flags of `category`, calls `run`, and prints its
/// error.
int runTool(int argc, char **argv, StringRef name, StringRef overview,
            llvm::cl::OptionCategory &category, function_ref<llvm::Error()> run);

} // namespace mlir::te

#endif // TE_DRIVER_FLAGS_H
