// What the runtime promises beyond correct values, which the Python tests check.

#include "runtime/core/Error.h"
#include "test/runtime/LoadedProgram.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <future>
#include <numeric>

namespace te::test {
namespace {

const std::vector<const char *> kBlockOptions = {"--batch=2", "--seq=64", "--recipe=delayed",
                                                 "--deterministic", "--attention=library"};

constexpr const char *kDropoutAttention = R"(
!heads = tensor<2x100x128xbf16>
func.func @forward(%q: !heads {te.name = "q"}, %k: !heads {te.name = "k"},
                   %v: !heads {te.name = "v"}, %seed: tensor<2xi64> {te.name = "seed"})
    -> (!heads {te.name = "y"}) {
  %y, %lse = te.attention %q, %k, %v seed %seed <heads = 2, kv_heads = 2, dropout = 0.5>
      : (!heads, !heads, !heads, tensor<2xi64>) -> (!heads, tensor<2x2x100xf32>)
  return %y : !heads
})";

class Gpu : public testing::Test {
protected:
  void SetUp() override {
    try {
      driver.emplace();
    } catch (const runtime::Error &error) {
      if (error.getCode() != TE_UNAVAILABLE)
        throw;
      GTEST_SKIP() << error.what();
    }
  }

  std::optional<runtime::Driver> driver;
};

void expectIdentical(LoadedProgram &actual, LoadedProgram &expected) {
  const auto wanted = expected.readAll();
  for (const auto &[name, bytes] : actual.readAll())
    EXPECT_TRUE(bytes == wanted.at(name)) << name << " differs";
  EXPECT_TRUE(std::ranges::all_of(actual.read("grad.x"), [](float x) { return std::isfinite(x); }));
}

double dot(const std::vector<float> &lhs, const std::vector<float> &rhs) {
  return std::inner_product(lhs.begin(), lhs.end(), rhs.begin(), 0.0);
}

// A capture fails if a step allocates device memory or waits for the device.
TEST_F(Gpu, AGraphOfAStepReplaysLikeTheStepItself) {
  for (const std::vector<int64_t> &sizes : {std::vector<int64_t>{2, 64}, {1, 37}}) {
    LoadedProgram direct(*driver, kLlama, kBlockOptions), replayed(*driver, kLlama, kBlockOptions);
    direct.sizes = replayed.sizes = sizes;
    const auto graph = driver->capture(replayed.stream.get(), [&] { replayed.step(); });
    for (uint32_t step = 0; step < 3; ++step) {
      direct.randomize("mlp.up_proj.weight", step);
      replayed.randomize("mlp.up_proj.weight", step);
      direct.step();
      TE_CHECKED(*driver, cuGraphLaunch, graph.get(), replayed.stream.get());
      expectIdentical(replayed, direct);
    }
  }
}

TEST_F(Gpu, RunsThatRepeatFollowTheirInputsSizesAndPointers) {
  const std::vector<const char *> options = {"--batch=2",        "--seq=64",
                                             "--recipe=delayed", "--deterministic",
                                             "--gemms=fused",    "--attention=generated"};
  LoadedProgram direct(*driver, kLlama, options), replayed(*driver, kLlama, options);
  replayed.args.flags |= TE_RUN_REPLAY;
  runtime::Owned<void *> arena;
  for (uint32_t step = 0; step < 24; ++step) {
    direct.sizes = replayed.sizes = {2, step % 8 < 5 ? 64 : 37};
    if (step >= 10) {
      // The driver is likely to give the same address again, for other memory.
      arena.reset();
      arena = driver->allocate(replayed.args.saved_bytes);
      replayed.args.saved = arena.get();
    }
    for (LoadedProgram *loaded : {&direct, &replayed}) {
      loaded->randomize("x", step);
      loaded->step();
    }
    expectIdentical(replayed, direct);
  }
}

// On Hopper, 37 rows take GEMMs through their staging memory.
TEST_F(Gpu, AGraphReplaysRaggedBlockScaledGemms) {
  LoadedProgram direct(*driver, kLinear, {"--recipe=block"}),
      replayed(*driver, kLinear, {"--recipe=block"});
  direct.sizes = replayed.sizes = {37};
  const auto graph = driver->capture(replayed.stream.get(), [&] { replayed.step(); });
  direct.step();
  TE_CHECKED(*driver, cuGraphLaunch, graph.get(), replayed.stream.get());
  expectIdentical(replayed, direct);
}

TEST_F(Gpu, BackwardSeesItsOwnForwardWhateverRanBetween) {
  LoadedProgram alone(*driver, kLlama, kBlockOptions), interleaved(*driver, kLlama, kBlockOptions);
  for (LoadedProgram *loaded : {&alone, &interleaved}) {
    loaded->randomize("x", 1);
    loaded->run("forward");
  }

  const te_run_args first = interleaved.args;
  const auto otherArena = driver->allocate(first.saved_bytes);
  interleaved.args.saved = otherArena.get();
  interleaved.args.flags = 0;
  interleaved.sizes = {1, 20};
  interleaved.randomize("x", 2);
  interleaved.run("forward");

  interleaved.args = first;
  interleaved.sizes = alone.sizes;
  interleaved.randomize("x", 1);
  for (LoadedProgram *loaded : {&alone, &interleaved}) {
    loaded->run("backward");
    loaded->randomize("y", 3);
  }
  expectIdentical(interleaved, alone);
}

TEST_F(Gpu, RunsMoreSizesThanItCaches) {
  LoadedProgram busy(*driver, kLinear, {"--recipe=current"}),
      fresh(*driver, kLinear, {"--recipe=current"});
  for (int64_t tokens = 3; tokens < 100; ++tokens) {
    busy.sizes = {tokens};
    busy.step();
  }
  busy.sizes = fresh.sizes = {3};
  busy.step();
  fresh.step();
  expectIdentical(busy, fresh);
}

TEST_F(Gpu, NoTokensGiveZeroGradients) {
  for (const std::vector<int64_t> &sizes : {std::vector<int64_t>{0, 64}, {2, 0}}) {
    LoadedProgram loaded(*driver, kLlama, kBlockOptions);
    loaded.sizes = sizes;
    loaded.step();
    for (const char *name : {"grad.self_attn.k_proj.weight", "grad.input_layernorm.weight"})
      EXPECT_THAT(loaded.read(name), testing::Each(0.0F)) << name;
  }
}

TEST_F(Gpu, RunsOnAThreadWithoutAContext) {
  LoadedProgram here(*driver, kLlama, kBlockOptions), there(*driver, kLlama, kBlockOptions);
  here.sizes = there.sizes = {2, 33};
  here.step();
  std::async(std::launch::async, [&] { there.step(); }).get();
  expectIdentical(there, here);
}

TEST_F(Gpu, SaysWhenCudnnRefusesALiveSize) {
  LoadedProgram loaded(*driver, kLlama, kBlockOptions);
  EXPECT_STREQ(te_program_fallbacks(loaded.program.get()), "");
  loaded.sizes = {2, 1};
  loaded.step();
  EXPECT_THAT(te_program_fallbacks(loaded.program.get()),
              testing::ContainsRegex("forward: .* generic kernels.*\nbackward: "));
  loaded.sizes = {2, 2};
  loaded.step();
  EXPECT_STREQ(te_program_fallbacks(loaded.program.get()), "");
}

TEST_F(Gpu, RequireNativeRefusesSuchASize) {
  std::vector<const char *> options = kBlockOptions;
  options.push_back("--require-native");
  LoadedProgram loaded(*driver, kLlama, options);
  const std::vector<int64_t> sizes = {2, 1};
  expectFailure(te_program_prepare(loaded.program.get(), sizes.data(), sizes.size()),
                TE_DEVICE_ERROR, "--require-native rules out the generic kernels");
  loaded.step();
}

TEST_F(Gpu, EachOffsetDrawsOneDropoutMaskForBothPasses) {
  LoadedProgram loaded(*driver, kDropoutAttention, {"--attention=library"});
  ASSERT_STREQ(te_program_fallbacks(loaded.program.get()), "");
  auto attend = [&](int64_t offset) {
    loaded.write("seed", std::vector<int64_t>{7, offset});
    loaded.run("forward");
    return loaded.read("y");
  };
  EXPECT_TRUE(attend(0) == attend(0));
  EXPECT_TRUE(attend(0) != attend(1));

  // y is linear in v, so y·y equals grad.v·v when grad.y is y. Another mask would halve it.
  const std::vector<float> y = attend(1);
  std::vector<uint16_t> bits;
  bits.reserve(y.size());
  for (float value : y)
    bits.push_back(std::bit_cast<uint32_t>(value) >> 16);
  loaded.write("grad.y", bits);
  loaded.run("backward");
  EXPECT_NEAR(dot(loaded.read("grad.v"), loaded.read("v")) / dot(y, y), 1, 0.02);
}

TEST_F(Gpu, PreparesSizesAfterTheStreamOfItsLastRunIsGone) {
  LoadedProgram moved(*driver, kLlama, kBlockOptions), fresh(*driver, kLlama, kBlockOptions);
  moved.args.flags = 0;
  moved.run("forward");
  TE_CHECKED(*driver, cuStreamSynchronize, moved.stream.get());
  moved.stream = driver->createStream();
  moved.args.stream = moved.stream.get();
  moved.args.flags = TE_RUN_RECORD;
  moved.sizes = fresh.sizes = {2, 48};
  moved.step();
  fresh.step();
  expectIdentical(moved, fresh);
}

TEST_F(Gpu, WorksOnAfterMemoryWasRefused) {
  LoadedProgram before(*driver, kLinear, {}), after(*driver, kLinear, {});
  before.step();
  try {
    driver->allocate(size_t{1} << 50);
    ADD_FAILURE() << "no card has a pebibyte";
  } catch (const runtime::Error &error) {
    EXPECT_EQ(error.getCode(), TE_OUT_OF_MEMORY);
    EXPECT_THAT(error.what(), testing::ContainsRegex("1125899906842624 bytes: .*out of memory"));
  }
  after.step();
  expectIdentical(after, before);
}

TEST_F(Gpu, LoadsWhileAStreamIsCapturing) {
  LoadedProgram direct(*driver, kLlama, kBlockOptions), replayed(*driver, kLlama, kBlockOptions);
  // The capture of a blocking stream is ruined by any use of the legacy one.
  CUstream blocking = nullptr;
  TE_CHECKED(*driver, cuStreamSynchronize, replayed.stream.get());
  TE_CHECKED(*driver, cuStreamCreateWithPriority, &blocking, CU_STREAM_DEFAULT, 0);
  replayed.stream.reset(blocking);
  replayed.args.stream = blocking;
  replayed.program.reset();
  const auto graph = driver->capture(replayed.stream.get(), [&] {
    te_program *loaded = nullptr;
    check(te_program_load(replayed.artifact.get(), 0, &loaded));
    replayed.program.reset(loaded);
    replayed.step();
  });
  direct.step();
  TE_CHECKED(*driver, cuGraphLaunch, graph.get(), replayed.stream.get());
  expectIdentical(replayed, direct);
}

TEST_F(Gpu, RefusesAnotherTarget) {
  const char *target = driver->getComputeCapability() == 120 ? "sm_90a" : "sm_120a";
  const ArtifactHandle artifact = compileAndOpen(kLinear, {"--target", target});
  te_program *program = nullptr;
  expectFailure(te_program_load(artifact.get(), 0, &program), TE_UNAVAILABLE,
                std::string("compiled for ") + target + ", but the GPU");
  expectFailure(te_program_load(artifact.get(), 0, &program), TE_UNAVAILABLE,
                "compile it with --target sm_" +
                    std::to_string(driver->getComputeCapability() / 10));
  EXPECT_EQ(program, nullptr);
}

} // namespace
} // namespace te::test
