// The search and its file, with a timer that makes up its times and kernels that are not compiled.

#include "te/Tuner/Tuner.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FileUtilities.h"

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

/// A part takes 100 us, less what `gains` lists for it and for words of its settings. Timing a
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
        for (const std::string &part : launch.parts)
          microseconds += 100 - getGain(part, getSettings(*program, part));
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
  static StringRef getSettings(const Compilation &program, const std::string &part) {
    StringRef choices =
        StringRef(program.artifact).split("te_kernel.choices = {").second.split('}').first;
    return choices.split(part).second.split("= \"").second.split('"').first;
  }

  double getGain(const std::string &part, StringRef settings) const {
    double gain = gains.lookup(part);
    for (StringRef word : llvm::split(settings, ','))
      gain += gains.lookup((part + ":" + word).str());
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

  llvm::Expected<Compilation> compileWith(const Tuning &tuning) {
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
  timer.gains = {{"up.fprop:fused", 10},
                 {"up.fprop:columns=128", 5},
                 {"up.fprop:threads=256", 5},
                 {"up.fprop:cluster=1", 8},
                 {("mlp/down.fprop:algorithm=" + kFastAlgorithm).str(), 20},
                 {"forward_silu:band=32", 9},
                 {"forward_silu:rows=4", 4}};
  Outcome outcome = cantFail(run());
  EXPECT_EQ(outcome.tuning.choices,
            (ChoiceMap{{"up.fprop", "fused,columns=128,threads=256,cluster=1"},
                       {"mlp/down.fprop", ("library,algorithm=" + kFastAlgorithm).str()},
                       {"forward_silu", "band=32"}}));
  EXPECT_NEAR(outcome.defaultSeconds - outcome.tunedSeconds, 57e-6, 1e-9);
  EXPECT_THAT(llvm::to_vector(llvm::make_second_range(kernels.counts)), testing::Each(1));
  EXPECT_THAT(shown, HasSubstr("timing whole steps: 1 of 1\n"));

  std::string untuned = cantFail(compile(*source, options, kernels)).artifact;
  Compilation tuned = cantFail(compileWith(outcome.tuning));
  EXPECT_THAT(tuned.report.remarks, testing::IsEmpty());
  for (const char *text : {kFastAlgorithm.data(), "up_fprop_relu", "kCluster = 1"}) {
    EXPECT_THAT(tuned.artifact, HasSubstr(text));
    EXPECT_THAT(untuned, testing::Not(HasSubstr(text)));
  }
  outcome.tuning.choices.erase("forward_silu");
  EXPECT_NE(cantFail(compileWith(outcome.tuning)).artifact, tuned.artifact);
}

TEST_F(Tuner, IsNotMisledByNoiseOrTheCostOfTiming) {
  timer.gains = {{"up.fprop:fused", -5}, {"forward_silu:band=32", 1}};
  Outcome outcome = cantFail(run());
  EXPECT_GT(outcome.measurements.size(), 20U);
  EXPECT_THAT(outcome.measurements, testing::Each(testing::Field(&Measurement::chosen, false)));
  EXPECT_THAT(outcome.tuning.choices, testing::IsEmpty());
}

TEST_F(Tuner, SpendsNoTrialsOnWhatTakesNoTime) {
  timer.gains = {{"forward_silu", 99}};
  Outcome outcome = cantFail(run());
  ASSERT_FALSE(outcome.measurements.empty());
  for (const Measurement &measured : outcome.measurements)
    EXPECT_FALSE(measured.choices.contains("forward_silu"));
}

TEST_F(Tuner, KeepsNoChoiceThatTheCompilerDeclined) {
  // Nothing reads this product, so nothing can be fused with it.
  timer.gains = {{"mlp/down.fprop:fused", 50}, {"mlp/down.fprop:alone", 10}};
  EXPECT_THAT(cantFail(run()).tuning.choices["mlp/down.fprop"], testing::StartsWith("alone"));
}

TEST_F(Tuner, KeepsTheDefaultsUnlessTheWholeStepGains) {
  timer.gains = {{"forward_silu:band=32", 9}};
  timer.lossTogether = 10e-6;
  Outcome outcome = cantFail(run());
  EXPECT_THAT(outcome.measurements, testing::Contains(testing::Field(&Measurement::chosen, true)));
  EXPECT_THAT(outcome.tuning.choices, testing::IsEmpty());
}

TEST_F(Tuner, ReportsTrialsThatFailAndGoesOn) {
  timer.gains = {{"up.fprop:fused", 50}, {"up.fprop:alone", 10}};
  kernels.refused = "fprop_relu";
  Outcome outcome = cantFail(run());
  EXPECT_THAT(outcome.failures, testing::Contains("refused up_fprop_relu"));
  EXPECT_THAT(outcome.tuning.choices["up.fprop"], testing::StartsWith("alone"));

  timer.broken = true;
  EXPECT_EQ(llvm::toString(run().takeError()), "the card fell off the bus");
}

TEST_F(Tuner, RefusesChoicesThatDoNotFitTheProgram) {
  Tuning tuning = cantFail(run()).tuning;
  auto errorOf = [&](const ChoiceMap &choices) {
    tuning.choices = choices;
    return llvm::toString(compileWith(tuning).takeError());
  };
  EXPECT_EQ(errorOf({}), "");
  EXPECT_THAT(errorOf({{"side.fprop", "fused"}}), HasSubstr("'side.fprop', which is no GEMM"));
  EXPECT_THAT(errorOf({{"forward", "band=32"}}), HasSubstr("'forward', which is no GEMM"));
  EXPECT_THAT(errorOf({{"up.fprop", "band=32"}}), HasSubstr("of 'up.fprop': bad setting"));
  EXPECT_THAT(errorOf({{"forward_silu", "fused"}}), HasSubstr("of 'forward_silu': bad setting"));
  EXPECT_THAT(errorOf({{"up.fprop", "down:fused"}}), HasSubstr("without a pattern"));
  EXPECT_THAT(errorOf({{"up.fprop", "fused,algorithm=1"}}), HasSubstr("needs the setting library"));

  tuning.choices.clear();
  tuning.compiler = "0.0.1";
  EXPECT_THAT(cantFail(compileWith(tuning)).report.remarks,
              testing::ElementsAre(testing::Field(&RemarkReport::message, HasSubstr("0.0.1"))));
  options.recipe = RecipeKind::Current;
  EXPECT_THAT(errorOf({}), HasSubstr("is for another program"));
  options.target = "sm_89";
  EXPECT_THAT(errorOf({}), HasSubstr("is for sm_90a, not sm_89"));
}

} // namespace
