// A config gives a valid program or one error.

#include "dialects/te/Signature.h"
#include "mlir/IR/Verifier.h"
#include "te/Import/HuggingFace.h"
#include "te/Support/Text.h"
#include "test/fuzz/Require.h"
#include "llvm/Support/FormatVariadic.h"

#include <random>
#include <set>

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

extern "C" size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room);

/// Most of libFuzzer's mutations break the JSON. These set a key that some input has had, to a
/// value that one has had or to one at an edge.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed) {
  namespace json = llvm::json;
  constexpr size_t kMostKeys = 200;
  static std::set<std::string> known;
  static std::vector<std::pair<std::string, json::Value>> settings;
  static const json::Array edges{nullptr, true, false,   0,         1,   2,     3,    6,       64,
                                 4096,    4097, 1 << 24, INT32_MAX, 0.5, 2e-38, 3e38, 1 - 1e-9};
  std::minstd_rand draw(seed);
  auto config =
      llvm::expectedToOptional(mlir::te::parseJson({reinterpret_cast<char *>(data), size}));
  json::Object *object = config ? config->getAsObject() : nullptr;
  if (!object || object->empty() || draw() % 4 == 0)
    return LLVMFuzzerMutate(data, size, room);
  for (const auto &[key, value] : *object)
    if (known.size() < kMostKeys && known.insert(key.str()).second)
      settings.emplace_back(key.str(), value);

  if (draw() % 4 == 0)
    for (auto &[key, value] : *object)
      if (json::Object *nested = value.getAsObject(); nested && !nested->empty()) {
        std::next(nested->begin(), long(draw() % nested->size()))->second =
            edges[draw() % edges.size()];
        break;
      }
  const auto &[key, value] = settings[draw() % settings.size()];
  (*object)[key] = draw() % 2 == 0 ? value : edges[draw() % edges.size()];
  std::string text = llvm::formatv("{0}", *config);
  if (text.size() > room)
    return size;
  llvm::copy(text, data);
  return text.size();
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  MLIRContext &context = getContext();
  int errors = 0;
  ScopedDiagnosticHandler handler(&context, [&](Diagnostic &) { ++errors; });
  StringRef text(reinterpret_cast<const char *>(data), size);
  // A whole model is slow to build, so each input tries one of these.
  const std::array<mlir::te::ImportOptions, 3> models = {
      {{.seq = 8, .documents = 2, .wholeModel = true},
       {.seq = 8, .cache = 16, .wholeModel = true, .inference = true},
       {.seq = 8, .wholeModel = true, .evaluation = true, .optimizer = mlir::te::AdamW{}}}};
  for (const mlir::te::ImportOptions &options :
       {mlir::te::ImportOptions{},
        {.batch = 3, .seq = 8192, .dropout = 0.5, .layer = 1},
        models[size % models.size()]}) {
    errors = 0;
    OwningOpRef<ModuleOp> module =
        mlir::te::importHuggingFaceConfig({text, "config.json"}, options, &context);
    require(errors == (module ? 0 : 1), "a refusal, and nothing else, has one error");
    require(!module || (succeeded(verify(*module)) && succeeded(mlir::te::verifyProgram(*module))),
            "what is imported is a valid program");
  }
  return 0;
}
