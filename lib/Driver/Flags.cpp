#include "te/Driver/Flags.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/WithColor.h"

using namespace mlir;
using namespace mlir::te;
namespace cl = llvm::cl;

CompileFlags::CompileFlags(cl::OptionCategory &category, ArrayRef<OptionGroup> groups) {
  for (const OptionInfo &info : getOptionInfos()) {
    if (!llvm::is_contained(groups, info.group))
      continue;
    // LLVM has a --stats of its own.
    if (cl::Option *other = cl::getRegisteredOptions().lookup(info.name))
      other->removeArgument();
    flags.push_back({&info, std::make_unique<cl::list<std::string>>(
                                StringRef(info.name), cl::desc(info.help), cl::cat(category),
                                cl::value_desc(info.valueName.empty() ? "true|false"
                                                                      : StringRef(info.valueName)),
                                info.valueName.empty() ? cl::ValueOptional : cl::ValueRequired,
                                info.hidden ? cl::Hidden : cl::NotHidden)});
  }
}

llvm::Expected<CompileOptions> CompileFlags::getOptions() const {
  CompileOptions options;
  for (const Flag &flag : flags)
    for (const std::string &value : *flag.values)
      if (llvm::Error error = setOption(options, flag.info->name, value))
        return error;
  return options;
}

std::optional<StringRef> CompileFlags::findGiven(OptionGroup group) const {
  for (const Flag &flag : flags)
    if (flag.info->group == group && !flag.values->empty())
      return flag.info->name;
  return std::nullopt;
}

std::map<std::string, std::string> CompileFlags::getGiven(OptionGroup group) const {
  std::map<std::string, std::string> given;
  for (const Flag &flag : flags)
    if (flag.info->group == group && !flag.values->empty())
      given.emplace(flag.info->name, llvm::join(*flag.values, ","));
  return given;
}

void te::printVersion(raw_ostream &os) { os << "TE-MLIR " TE_VERSION "\n"; }

int te::runTool(int argc, char **argv, StringRef name, StringRef overview,
                cl::OptionCategory &category, function_ref<llvm::Error()> run) {
  llvm::InitLLVM init(argc, argv);
  cl::SetVersionPrinter(printVersion);
  cl::HideUnrelatedOptions(category);
  cl::ParseCommandLineOptions(argc, argv, overview);
  llvm::Error error = run();
  if (!error)
    return EXIT_SUCCESS;
  llvm::WithColor::error(llvm::errs(), name) << llvm::toString(std::move(error)) << "\n";
  return EXIT_FAILURE;
}
