// A config gives a valid program or one error.

#include "dialects/te/Signature.h"
#include "mlir/IR/Verifier.h"
#include "te/Import/HuggingFace.h"
#include "test/fuzz/Require.h"

using namespace mlir;
using ::te::test::require;

/// A context is slow to make, and never forgets a type.
static MLIRContext &getContext() {
  constexpr int kUses = 1000;
  static std::optional<MLIRContext> context;
  static int uses = 0;
  if (!context || ++uses == kUses) {
    uses = 0;
    return context.emplace(MLIRContext::Threading::DISABLED);
  }
  return *context;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  MLIRContext &context = getContext();
  int errors = 0;
  ScopedDiagnosticHandler handler(&context, [&](Diagnostic &) { ++errors; });
  StringRef text(reinterpret_cast<const char *>(data), size);
  for (const mlir::te::ImportOptions &options :
       {mlir::te::ImportOptions{}, {.batch = 3, .seq = 8192, .dropout = 0.5, .layer = 1}}) {
    errors = 0;
    OwningOpRef<ModuleOp> module =
        mlir::te::importHuggingFaceConfig({text, "config.json"}, options, &context);
    require(errors == (module ? 0 : 1), "a refusal, and nothing else, has one error");
    require(!module || (succeeded(verify(*module)) && succeeded(mlir::te::verifyProgram(*module))),
            "an imported block is a valid program");
  }
  return 0;
}
