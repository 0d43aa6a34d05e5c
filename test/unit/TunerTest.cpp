// The search and its file, with a timer that makes up its times and kernels that are not compiled.

#include "te/Tuner/Tuner.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/FormatVariadic.h"

#include <gmock/gmock.h>

#include <mutex>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::tuner;
using llvm::cantFail;
using testing::HasSubstr;

namespace {

constexpr StringLiteral kProgram = R"(
!x = tensor<512x256xbf16>
!w = tensor<256x256xbf16>
func.func @forward(%x: !x {te.name = "x"},
                   %a: !w {te.name = "a", te.role = #te.role<parameter>},
                   %b: !w {te.name = "b", te.role = #te.role<parameter>}) -> (!x {te.name = "y"}) {
  %0 = te.activation silu %x : (!x) -> !x
  %1 = te.dense %0, %a contract [1] x [1] {layer = "up"} : (!x, !w) -> !x
  %2 = te.activation relu %1 : (!x) -> !x
  %3 = te.dense %2, %b contract [1] x [1] {layer = "mlp/down"} : (!x, !w) -> !x
  return %3 : !x
})";
const std::string kSilu = "kernel silu: bf16[512x256] -> bf16[512x256]";
const std::string kRelu = "kernel relu: bf16[512x256] -> bf16[512x256]";
const std::string kDown = "gemm fprop: bf16[512x256], bf16[256x256] -> bf16[512x256]";
const std::string kUp = kDown + ", then relu";
constexpr StringLiteral kFastAlgorithm = "66.24.35.1.0.0.1.0.3";

/// A kernel's source stands for its binary.
struct KeptSources : KernelCompiler {
  llvm::Expected<std::vector<KernelBinary>> compile(ArrayRef<KernelSource> sources,
                                                    StringRef) override {
    const std::scoped_lock lock(mutex);
    std::vector<KernelBinary> binaries;
    for (const KernelSource &source : sources) {
      if (!refused.empty() && StringRef(source.name).contains(refused))
        return llvm::createStringError("refused " + source.name);
      ++counts[source.text];
      binaries.push_back({source.text});
    }
    return binaries;
  }

  std::string refused;
  std::map<std::string, int> counts;
  std::mutex mutex;
};

/// A problem takes 100 us, less what `gains` lists for it and for words of its settings. Timing a
/// launch alone adds 30 us.
struct MadeUpTimer : StepTimer {
  std::string getDeviceName() const override { return "Made-up card"; }

  llvm::Expected<std::vector<std::vector<std::string>>>
  listAlgorithms(const Compilation &program) override {
    std::vector<std::vector<std::string>> algorithms;
    algorithms.reserve(program.report.launches.size());
    for (const LaunchReport &launch : program.report.launches)
      algorithms.push_back(launch.kind == "gemm"
                               ? std::vector<std::string>{"1.2", "3.4", kFastAlgorithm.str()}
                               : std::vector<std::string>());
    return algorithms;
  }

  llvm::Expected<std::vector<Timing>> time(ArrayRef<const Compilation *> programs,
                                           function_ref<void(size_t, size_t)> progress) override {
    if (broken)
      return llvm::createStringError("the card fell off the bus");
    std::vector<Timing> timings;
    for (const Compilation *program : programs) {
      Timing &timing = timings.emplace_back();
      for (const LaunchReport &launch : program->report.launches) {
        double microseconds = 0;
        for (const std::string &key : launch.tuningKeys)
          microseconds += 100 - getGain(key, getSettings(*program, key));
        timing.step += microseconds * 1e-6;
        timing.launches.push_back((microseconds + 30) * 1e-6);
      }
    }
    if (programs.size() == 2)
      timings.back().step += lossTogether;
    progress(1, 1);
    return timings;
  }

  /// A trial's artifact has its choices in its IR.
  static StringRef getSettings(const Compilation &program, const std::string &key) {
    StringRef config =
        StringRef(program.artifact).split("te_kernel.tuning_config = {").second.split('}').first;
    return config.split(key + "\" = \"").second.split('"').first;
  }

  double getGain(const std::string &key, StringRef settings) const {
    double gain = gains.lookup(key);
    for (StringRef word : llvm::split(settings, ','))
      gain += gains.lookup((key + ":" + word).str());
    return gain;
  }

  llvm::StringMap<double> gains;
  double lossTogether = 0;
  bool broken = false;
};

struct Tuner : testing::Test {
  void SetUp() override {
    options.inference = true;
    source = cantFail(parseSource(*context, llvm::MemoryBufferRef(kProgram, "test.mlir"), options));
    ASSERT_FALSE(llvm::sys::fs::createTemporaryFile("tuning", "json", path));
    remover.setFile(path);
  }

  llvm::Expected<Outcome> run() {
    OwningOpRef<ModuleOp> module = source->clone();
    cantFail(runTrainingPipeline(*module, options));
    llvm::raw_string_ostream os(shown);
    return tune(*module, options, timer, kernels, showProgress(os));
  }

  llvm::Expected<Compilation> compileWith(const SettingsByKey &config) {
    TuningFile tuning;
    tuning.record("sm_90a", "Made-up card", config);
    cantFail(writeFile(path, tuning.toJson()));
    options.tuning = path.str();
    return compile(*source, options, kernels);
  }

  std::unique_ptr<MLIRContext> context = createContext();
  OwningOpRef<ModuleOp> source;
  CompileOptions options;
  MadeUpTimer timer;
  KeptSources kernels;
  std::string shown;
  SmallString<128> path;
  llvm::FileRemover remover;
};

TEST_F(Tuner, FindsTheFastestOfEachPartAndALaterCompileTakesIt) {
  timer.gains = {{kUp + ":fused", 10},
                 {kUp + ":columns=128", 5},
                 {kUp + ":threads=256", 5},
                 {kUp + ":cluster=1", 8},
                 {kDown + ":algorithm=" + kFastAlgorithm.str(), 20},
                 {kSilu + ":tile_rows=32", 9},
                 {kSilu + ":rows_per_thread=4", 4}};
  Outcome outcome = cantFail(run());
  EXPECT_EQ(outcome.config, (SettingsByKey{{kUp, "fused,columns=128,threads=256,cluster=1"},
                                           {kDown, ("library,algorithm=" + kFastAlgorithm).str()},
                                           {kRelu, ""},
                                           {kSilu, "tile_rows=32"}}));
  EXPECT_NEAR(outcome.defaultSeconds - outcome.tunedSeconds, 57e-6, 1e-9);
  EXPECT_THAT(llvm::to_vector(llvm::make_second_range(kernels.counts)), testing::Each(1));
  EXPECT_THAT(shown, HasSubstr("timing whole steps: 1 of 1\n"));

  std::string untuned = cantFail(compile(*source, options, kernels)).artifact;
  Compilation tuned = cantFail(compileWith(outcome.config));
  EXPECT_THAT(tuned.report.remarks, testing::IsEmpty());
  for (const char *text : {kFastAlgorithm.data(), "up_fprop_relu", "kCluster = 1"}) {
    EXPECT_THAT(tuned.artifact, HasSubstr(text));
    EXPECT_THAT(untuned, testing::Not(HasSubstr(text)));
  }
  outcome.config.erase(kSilu);
  EXPECT_NE(cantFail(compileWith(outcome.config)).artifact, tuned.artifact);
}

TEST_F(Tuner, IsNotMisledByNoiseOrTheCostOfTiming) {
  timer.gains = {{kUp + ":fused", -5}, {kSilu + ":tile_rows=32", 1}};
  Outcome outcome = cantFail(run());
  EXPECT_GT(outcome.measurements.size(), 20U);
  EXPECT_THAT(outcome.measurements, testing::Each(testing::Field(&Measurement::chosen, false)));
  EXPECT_THAT(outcome.config, testing::Each(testing::Pair(testing::_, "")));
}

TEST_F(Tuner, SpendsNoTrialsOnWhatTakesNoTime) {
  timer.gains = {{kSilu, 99}};
  Outcome outcome = cantFail(run());
  ASSERT_FALSE(outcome.measurements.empty());
  for (const Measurement &measured : outcome.measurements)
    EXPECT_FALSE(measured.config.contains(kSilu));
}

TEST_F(Tuner, KeepsNoChoiceThatTheCompilerDeclined) {
  // Nothing reads this product, so nothing can be fused with it.
  timer.gains = {{kDown + ":fused", 50}, {kDown + ":alone", 10}};
  EXPECT_THAT(cantFail(run()).config[kDown], testing::StartsWith("alone"));
}

TEST_F(Tuner, KeepsTheDefaultsUnlessTheWholeStepGains) {
  timer.gains = {{kSilu + ":tile_rows=32", 9}};
  timer.lossTogether = 10e-6;
  Outcome outcome = cantFail(run());
  EXPECT_THAT(outcome.measurements, testing::Contains(testing::Field(&Measurement::chosen, true)));
  EXPECT_THAT(outcome.config, testing::Each(testing::Pair(testing::_, "")));
}

TEST_F(Tuner, ReportsTrialsThatFailAndGoesOn) {
  timer.gains = {{kUp + ":fused", 50}, {kUp + ":alone", 10}};
  kernels.refused = "fprop_relu";
  Outcome outcome = cantFail(run());
  EXPECT_THAT(outcome.failures, testing::Contains("refused up_fprop_relu"));
  EXPECT_THAT(outcome.config[kUp], testing::StartsWith("alone"));

  timer.broken = true;
  EXPECT_EQ(llvm::toString(run().takeError()), "the card fell off the bus");
}

TEST_F(Tuner, ReportsEachEntryThatItCannotFollow) {
  auto remarksOn = [&](const SettingsByKey &config) {
    std::string text;
    for (const RemarkReport &remark : cantFail(compileWith(config)).report.remarks)
      text += remark.message;
    return text;
  };
  EXPECT_EQ(remarksOn({{kUp, "alone"}, {kSilu, ""}}), "");
  EXPECT_THAT(remarksOn({{kUp, ""}, {"gemm of the future", "fused"}}),
              HasSubstr("1 of 2 entries are for problems that this program does not have: "
                        "'gemm of the future' on sm_90a"));
  EXPECT_THAT(remarksOn({{kUp, "tile_rows=32"}}), HasSubstr("then relu' keeps its defaults"));
  EXPECT_THAT(remarksOn({{kSilu, "fused"}}), HasSubstr("bad setting 'fused'"));
  EXPECT_THAT(remarksOn({{kUp, "down:fused"}}), HasSubstr("without a pattern"));
  EXPECT_THAT(remarksOn({{kUp, "fused,algorithm=1"}}), HasSubstr("needs the setting library"));
  options.target = "sm_89";
  EXPECT_THAT(remarksOn({{kSilu, "tile_rows=32"}}), HasSubstr("1 of 1 entries"));
}

TEST_F(Tuner, FollowsTheKeysOfTheFirstRelease) {
  TuningFile file;
  file.record("sm_90a", "", {{kUp, "fused,stripe=1024"}, {kSilu, "band=32,lanes=16,rows=2"}});
  EXPECT_EQ(file.getConfig("sm_90a"),
            (SettingsByKey{{kUp, "fused,raster_group=1024"},
                           {kSilu, "tile_rows=32,threads_per_row=16,rows_per_thread=2"}}));
}

TEST_F(Tuner, AddsToAFileAndKeepsWhatItDoesNotKnow) {
  auto entry = [](StringRef target, StringRef problem, StringRef settings) {
    return llvm::json::Object{
        {"target", target}, {"problem", problem}, {"settings", settings}, {"note", "mine"}};
  };
  auto tuneInto = [&](const std::string &text) {
    cantFail(writeFile(path, text));
    options.tuning = path.str();
    auto createTimer = [&](ModuleOp, StringRef) -> llvm::Expected<std::unique_ptr<StepTimer>> {
      return std::make_unique<MadeUpTimer>(timer);
    };
    llvm::raw_string_ostream os(shown);
    return llvm::toString(
        tuneIntoFile(*source, options, createTimer, kernels, showProgress(os), os));
  };
  auto contents = [&] { return cantFail(readFile(path))->getBuffer().str(); };
  llvm::json::Array kept{entry("sm_89", kSilu, "tile_rows=16"), entry("sm_90a", "new", "warp=9")};
  llvm::json::Array before = kept;
  before.push_back(entry("sm_90a", kSilu, "tile_rows=64"));
  timer.gains = {{kSilu + ":tile_rows=32", 9}};

  EXPECT_EQ(
      tuneInto(llvm::formatv(
          "{0}", llvm::json::Value(llvm::json::Object{
                     {"te_mlir_tuning", 1}, {"owner", "me"}, {"entries", std::move(before)}}))),
      "");
  llvm::json::Object after = *cantFail(llvm::json::parse(contents())).getAsObject();
  EXPECT_EQ(after.getString("owner"), "me");
  for (const llvm::json::Value &old : kept)
    EXPECT_TRUE(llvm::is_contained(*after.getArray("entries"), old));
  EXPECT_EQ(cantFail(TuningFile::read(path)).getConfig("sm_90a").at(kSilu), "tile_rows=32");

  EXPECT_THAT(tuneInto(R"({"te_mlir_tuning": 2})"), HasSubstr("has format version 2"));
  EXPECT_EQ(contents(), R"({"te_mlir_tuning": 2})");
}

} // namespace
