#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "te/Driver/Registration.h"
#include "te/Support/Files.h"
#include "te/Support/Text.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/WithColor.h"

using namespace mlir;

static int fail(const Twine &subject, llvm::Error error) {
  llvm::WithColor::error(llvm::errs(), "te-opt") << subject << toString(std::move(error)) << "\n";
  return EXIT_FAILURE;
}

// MLIR's driver, with the files read and written as the other programs do it.
int main(int argc, char **argv) {
  DialectRegistry registry;
  te::registerDialects(registry);
  te::registerAllPasses();
  auto [input, output] = registerAndParseCLIOptions(argc, argv, "TE-MLIR pass driver\n", registry);
  MlirOptMainConfig config = MlirOptMainConfig::createFromCLOptions();
  if (config.shouldShowDialects() || config.shouldListPasses())
    return asMainReturnCode(MlirOptMain(argc, argv, input, output, registry));

  llvm::InitLLVM init(argc, argv);
  auto file = te::readFile(input);
  if (!file)
    return fail("", file.takeError());
  StringRef name = (*file)->getBufferIdentifier();
  StringRef text = te::dropByteOrderMark((*file)->getBuffer());
  if (llvm::Error error = te::checkIrText(text))
    return fail(name + " ", std::move(error));

  std::string result;
  llvm::raw_string_ostream stream(result);
  raw_ostream &os = output == "-" ? static_cast<raw_ostream &>(llvm::outs()) : stream;
  if (failed(MlirOptMain(os, llvm::MemoryBuffer::getMemBuffer(text, name), registry, config)))
    return EXIT_FAILURE;
  llvm::Error error = output == "-" ? llvm::Error::success() : te::writeFile(output, result);
  return error ? fail("", std::move(error)) : EXIT_SUCCESS;
}
