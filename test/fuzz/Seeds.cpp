// te-fuzz-seeds FOLDER writes the inputs that the fuzzers start from.

#include "runtime/format/Format.h"
#include "te/Driver/Compiler.h"
#include "te/Runner/Safetensors.h"
#include "te/Support/Files.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace mlir::te;
namespace format = ::te::format;

namespace {

struct Recipe {
  StringLiteral source, flags;
};

/// Together they have every kind of command, buffer and scale.
constexpr Recipe kArtifacts[] = {
    {"test/programs/linear.mlir", "--recipe delayed"},
    {"test/programs/linear.mlir", "--recipe mxfp8 --target sm_100a"},
    {"test/programs/linear.mlir", "--recipe nvfp4 --target sm_120a --inference"},
    {"examples/linear.mlir", "--recipe block --gemms library"},
    {"examples/linear.mlir", "--recipe current --gemms alone"},
    {"test/models/gpt2.json", "--batch 2 --seq 100"},
    {"test/models/qwen3-30b-a3b.json", "--batch 2 --seq 64 --ep 2 --inference"},
    {"examples/byte-llama.json", "--whole-model --seq 16 --optimizer adamw"},
    {"examples/small-llama.json",
     "--seq 256 --tp 2 --sequence-parallel --overlap always --recipe block --inference"}};

constexpr StringLiteral kModels[] = {"test/models/gpt2.json", "test/models/llama-3.2-1b.json",
                                     "test/models/qwen3-30b-a3b.json", "examples/byte-llama.json"};

/// The loader does not look into a cubin.
struct OneByteKernels : KernelCompiler {
  llvm::Expected<std::vector<KernelBinary>> compile(ArrayRef<KernelSource> sources,
                                                    StringRef) override {
    return std::vector(sources.size(), KernelBinary{.image = "k"});
  }
};

const llvm::ExitOnError check("te-fuzz-seeds: ");

std::unique_ptr<llvm::MemoryBuffer> readSource(StringRef path) {
  return check(readFile((TE_SOURCE_DIR "/" + path).str()));
}

std::string compileArtifact(const Recipe &recipe) {
  CompileOptions options = check(parseOptions(llvm::to_vector(llvm::split(recipe.flags, ' '))));
  std::unique_ptr<MLIRContext> context = createContext();
  OwningOpRef<ModuleOp> module = check(parseSource(*context, *readSource(recipe.source), options));
  OneByteKernels kernels;
  return check(compile(*module, options, kernels)).artifact;
}

/// Without the IR, which the loader does not read, and with a place for every field, so that a
/// mutation can change one that has its default.
std::string extractProgram(const std::string &artifact) {
  format::ProgramT program;
  format::GetArtifact(artifact.data())->program_nested_root()->UnPackTo(&program);
  program.ir.clear();
  flatbuffers::FlatBufferBuilder builder;
  builder.ForceDefaults(true);
  builder.Finish(format::Program::Pack(builder, &program));
  return {builder.GetBufferPointer(), builder.GetBufferPointer() + builder.GetSize()};
}

std::string makeSafetensors() {
  using interpreter::DataType, interpreter::Tensor;
  return runner::serializeSafetensors(
      {{"x", Tensor::fromFloats(DataType::BF16, {2, 2}, {1, 2, 3, 4})},
       {"empty", Tensor::fromFloats(DataType::F8E4M3, {0, 4}, {})},
       {"scale", Tensor::fromFloats(DataType::F32, {}, {1})},
       {"seed", Tensor::fromIntegers(DataType::I64, {2}, {1, 2})}});
}

/// Three tokens of 32 bits, after the header of llm.c.
std::string makeTokens() {
  std::array<uint32_t, 259> words = {20240801, 7, 3};
  return {reinterpret_cast<const char *>(words.data()), sizeof(words)};
}

} // namespace

int main(int argc, char **argv) {
  if (argc != 2)
    check(llvm::createStringError("expected a folder"));
  auto write = [&, count = 0](StringRef fuzzer, StringRef contents) mutable {
    std::string folder = (argv[1] + Twine("/") + fuzzer).str();
    check(createFolder(folder));
    check(writeFile(folder + "/" + std::to_string(count++), contents));
  };
  write("artifact", compileArtifact(kArtifacts[0]));
  for (const Recipe &recipe : kArtifacts)
    write("artifact", extractProgram(compileArtifact(recipe)));
  write("safetensors", makeSafetensors());
  write("model-files", makeTokens());
  write("model-files", R"({"metadata": {"total_size": 8}, "weight_map": {"x": "shard"}})");
  for (StringRef model : kModels)
    write("config", readSource(model)->getBuffer());
}
