#include "te/Driver/Outputs.h"

#include "te/Driver/Timeline.h"

using namespace mlir;
using namespace mlir::te;
using llvm::Error;

Error Outputs::check(ArrayRef<StringRef> inputs) const {
  SmallVector<StringRef> taken(inputs), written = {artifact};
  if (kernelTimes)
    taken.push_back(*kernelTimes);
  for (const std::optional<std::string> *path : {&report, &trace})
    if (*path)
      written.push_back(**path);
  for (StringRef path : written) {
    if (Error error = checkOutputFile(path, taken))
      return error;
    taken.push_back(path);
  }
  return Error::success();
}

static Error readKernelTimes(const std::string &path, Report &report) {
  auto file = readFile(path);
  if (!file)
    return file.takeError();
  if (Error error = setKernelTimes(report, (*file)->getBuffer()))
    return llvm::createStringError(path + ": " + llvm::toString(std::move(error)));
  return Error::success();
}

static Error printToFile(const std::optional<std::string> &path,
                         function_ref<void(raw_ostream &)> print) {
  if (!path)
    return Error::success();
  std::string text;
  llvm::raw_string_ostream stream(text);
  print(stream);
  return writeFile(*path, text);
}

Error Outputs::write(Compilation &compilation) const {
  Report &described = compilation.report;
  if (kernelTimes && !trace && !described.hasCollectives())
    return llvm::createStringError("--kernel-times has no effect without --trace or collectives");
  if (Error error = kernelTimes ? readKernelTimes(*kernelTimes, described) : Error::success())
    return error;
  // The artifact goes first, so that no report describes one that was not written.
  if (Error error = writeFile(artifact, compilation.artifact))
    return error;
  if (Error error = printToFile(report, [&](raw_ostream &os) { described.printJson(os); }))
    return error;
  return printToFile(trace, [&](raw_ostream &os) { Timeline(described).printTrace(os); });
}
