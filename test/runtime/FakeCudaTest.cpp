// How the libraries behave on machines that lack something, and on cards that no test can run on.

#include "test/runtime/FakeCuda.h"
#include "test/runtime/Support.h"

#include <cublasLt.h>

#include <algorithm>
#include <array>

namespace te::test {
namespace {

using namespace format;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Key;
using testing::NotNull;
using testing::Pair;

class FakeMachine : public testing::Test {
protected:
  FakeMachine() {
    fakeCuda = {};
    sample.entries[0]->commands[3]->action.AsAttention()->scratch_bytes = 1024;
    sample.entries[0]->buffers[kScratch] = {Space::Workspace, 768, 1024};
    sample.workspace_bytes = 2048;
  }

  te_status *load(uint32_t flags = 0) {
    program.reset();
    te_program *loaded = nullptr;
    te_status *status =
        te_program_load(openArtifact(serializeArtifact(sample)).get(), flags, &loaded);
    program.reset(loaded);
    return status;
  }

  te_status *run(int64_t size) {
    rows = size;
    return te_program_run(program.get(), 0, &args);
  }

  static te_status *joinGroup() {
    std::array<char, TE_UNIQUE_ID_BYTES> id{};
    te_communicator *communicator = nullptr;
    te_status *status = te_communicator_create(id.data(), 0, 1, 0, 60, &communicator);
    te_communicator_destroy(communicator);
    return status;
  }

  /// Leaves the sample only its GEMM, of 32 codes to a row.
  void keepGemm(const char *target, DataType type, ScaleMode mode) {
    sample.target = target;
    EntryT &entry = *sample.entries[0];
    entry.commands.erase(entry.commands.begin() + 3);
    entry.buffers[kCodes] = {Space::Workspace, 0, 512};
    entry.commands.erase(entry.commands.begin());
    GemmT &gemm = *entry.commands[1]->action.AsGemm();
    sample.sizes.emplace_back(SizeOp::Constant, 0, 0);
    for (MatrixT *codes : {gemm.a.get(), gemm.b.get()}) {
      codes->type = type;
      codes->pitch = 32;
      codes->scale_mode = mode;
      codes->scale_offset = sample.sizes.size() - 1;
      *codes->scale_inv = {kScratch, 0};
    }
    gemm.fast_accumulation = true;
    if (type == DataType::F4E2M1)
      gemm.alpha = std::make_unique<Address>(kScale, 0);
  }

  /// Loads and runs on that machine, and tells what the run enqueued.
  std::vector<std::pair<std::string, void *>> runOn(int capability, size_t cublasVersion) {
    fakeCuda.capability = capability;
    fakeCuda.cublasVersion = cublasVersion;
    sample.target = "sm_" + std::to_string(capability) + "a";
    check(load());
    fakeCuda.enqueued.clear();
    check(run(8));
    return fakeCuda.enqueued;
  }

  /// Puts the last command on a side stream.
  void forkStream() {
    auto &commands = sample.entries[0]->commands;
    commands.back()->stream = kCommunicationStream + 1;
    auto insert = [&](uint32_t stream, auto event) {
      CommandT &command = **commands.insert(commands.end() - 1, std::make_unique<CommandT>());
      command.label = "fork";
      command.stream = stream;
      command.action.Set(std::move(event));
    };
    insert(0, SignalT());
    insert(kCommunicationStream + 1, WaitT());
  }

  /// Loads the sample without its libraries' commands, and with its kernel three times.
  void loadReplayable() {
    auto &commands = sample.entries[0]->commands;
    std::erase_if(commands, [](const auto &command) { return !command->action.AsLaunch(); });
    while (commands.size() < 3)
      commands.push_back(std::make_unique<CommandT>(*commands.front()));
    check(load());
    args.flags = TE_RUN_REPLAY;
  }

  /// How many of so many runs were graphs.
  int countReplays(int runs, int64_t size) {
    fakeCuda.enqueued.clear();
    while (runs-- > 0)
      check(run(size));
    return std::ranges::count_if(fakeCuda.enqueued,
                                 [](const auto &each) { return each.first == "graph"; });
  }

  ProgramT sample = makeSampleProgram();
  ProgramHandle program;
  alignas(TE_ARENA_ALIGNMENT) std::array<std::byte, 2048> memory{};
  std::array<void *, 2> tensors = {memory.data(), memory.data()};
  int64_t rows = 0;
  te_run_args args{.struct_size = sizeof(te_run_args),
                   .tensors = tensors.data(),
                   .num_tensors = tensors.size(),
                   .sizes = &rows,
                   .num_sizes = 1,
                   .saved = memory.data(),
                   .saved_bytes = SIZE_MAX,
                   .workspace = memory.data(),
                   .workspace_bytes = SIZE_MAX};
};

TEST_F(FakeMachine, NamesEachMissingLibraryAndLoadsOnceItIsThere) {
  for (auto [file, product] : {std::pair("libcuda.so.1", "an NVIDIA driver for CUDA 13"),
                               std::pair("libcublasLt.so.13", "cuBLASLt 13"),
                               std::pair("libcudart.so.13", "the CUDA 13 runtime"),
                               std::pair("libnvrtc.so.13", "NVRTC 13"),
                               std::pair("libcudnn.so.9", "cuDNN 9.19 or later for CUDA 13")}) {
    fakeCuda.absent = {file};
    expectFailure(load(), TE_UNAVAILABLE,
                  std::string(product) + " is needed, but cannot be loaded: " + file);
    EXPECT_EQ(fakeCuda.handles, 0) << file;
  }
  fakeCuda.absent = {"libnvrtc.so.13"};
  EXPECT_THAT(te_compilation_error(compile(kLinear, {"--recipe=current"}).get()),
              HasSubstr("NVRTC 13 is needed"));

  fakeCuda.absent = {"libnccl.so.2"};
  expectFailure(joinGroup(), TE_UNAVAILABLE, "NCCL 2.28.9 or later is needed, but cannot be");
  // The fake has the runtime of CUDA 12 too, which must not matter.
  check(load());
  check(run(8));
  EXPECT_STREQ(te_program_fallbacks(program.get()), "");
}

TEST_F(FakeMachine, NamesEachOldLibraryWithBothVersions) {
  fakeCuda = {.driverVersion = 12040};
  expectFailure(load(), TE_UNAVAILABLE, "13 is needed, but /fake/libcuda.so.1 is for CUDA 12.4");
  fakeCuda = {.cudnnVersion = 91002};
  expectFailure(load(), TE_UNAVAILABLE,
                "cuDNN 9.19 or later for CUDA 13 is needed, but /fake/libcudnn.so.9 is 9.10 for");
  fakeCuda = {.cudnnCudaVersion = 12090};
  expectFailure(load(), TE_UNAVAILABLE, "is 9.19 for CUDA 12");
  fakeCuda = {.ncclVersion = 22705};
  expectFailure(joinGroup(), TE_UNAVAILABLE,
                "NCCL 2.28.9 or later is needed, but /fake/libnccl.so.2 is 2.27.5");
}

TEST_F(FakeMachine, SaysHowToGetALibrary) {
  fakeCuda = {.driverVersion = 12080};
  expectFailure(load(), TE_UNAVAILABLE, "is for CUDA 12.8; install NVIDIA's driver 580 or later");
  fakeCuda = {.cudnnCudaVersion = 12080};
  expectFailure(load(), TE_UNAVAILABLE, "run `pip install --force-reinstall 'torch>=2.11'`");
  fakeCuda = {.absent = {"libcudart.so.12", "libcublasLt.so.13"}};
  expectFailure(load(), TE_UNAVAILABLE, "no such file; run `make setup`, or set CUDA_HOME");
}

TEST_F(FakeMachine, LosesNothingWhereverMemoryRunsOut) {
  auto failInTurn = [&](auto call) {
    const int before = fakeCuda.handles;
    for (int room = 0;; ++room) {
      fakeCuda.handlesLeft = room;
      const Outcome outcome(call());
      if (std::exchange(fakeCuda.handlesLeft, -1) >= 0) {
        EXPECT_EQ(outcome.code, TE_OK) << outcome.message;
        return room;
      }
      EXPECT_EQ(outcome.code, TE_OUT_OF_MEMORY) << room << ": " << outcome.message;
      EXPECT_EQ(fakeCuda.handles, before) << outcome.message;
    }
  };
  EXPECT_GT(failInTurn([&] { return load(); }), 10);
  rows = 5;
  EXPECT_GT(failInTurn([&] { return te_program_prepare(program.get(), &rows, 1); }), 5);
  check(run(8));
  check(run(5));
  EXPECT_STREQ(te_program_fallbacks(program.get()), "");
}

TEST_F(FakeMachine, LoadsAndPreparesDuringACapture) {
  fakeCuda.isCapturing = true;
  check(load());
  check(run(5));
}

TEST_F(FakeMachine, KeepsKernelsUntilTheyHaveRun) {
  constexpr int64_t kRows = 128, kBytes = kRows * 32;
  sample.dimensions[0]->bound = kRows;
  EntryT &entry = *sample.entries[0];
  entry.buffers[kInput] = {Space::Tensor, 0, kBytes};
  entry.buffers[kOutput] = {Space::Tensor, 1, kBytes};
  entry.commands.erase(entry.commands.begin() + 2);
  check(load());
  const int atBounds = fakeCuda.handles;
  // Each size holds cuDNN's plan and an event.
  for (int64_t size = 1; size <= 70; ++size)
    check(run(size));
  EXPECT_EQ(fakeCuda.handles, atBounds + 2 * 70);
  fakeCuda.runningLaunches = 0;
  check(run(71));
  EXPECT_EQ(fakeCuda.handles, atBounds + 2 * 64);

  program.reset();
  EXPECT_FALSE(fakeCuda.unloadedWhileRunning);
  EXPECT_EQ(fakeCuda.handles, 0);
}

TEST_F(FakeMachine, WaitsForAnNcclThatDoesNotBlock) {
  fakeCuda.ncclBlocks = false;
  check(joinGroup());
  EXPECT_EQ(fakeCuda.ncclCallsInProgress, 0);
  EXPECT_EQ(fakeCuda.handles, 0);
}

TEST_F(FakeMachine, DescribesMxfp8AsBlackwellTakesIt) {
  fakeCuda.capability = 120;
  keepGemm("sm_120a", DataType::F8E4M3, ScaleMode::Vector32);
  check(load());
  auto &set = fakeCuda.matmul;
  EXPECT_THAT(set[CUBLASLT_MATMUL_DESC_TRANSA], Pair(CUBLAS_OP_T, 4));
  EXPECT_THAT(set[CUBLASLT_MATMUL_DESC_TRANSB], Pair(CUBLAS_OP_N, 4));
  for (auto side : {CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_DESC_B_SCALE_MODE})
    EXPECT_THAT(set[side], Pair(CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0, 4));
  EXPECT_THAT(set, testing::Not(Contains(Key(CUBLASLT_MATMUL_DESC_FAST_ACCUM))));
}

TEST_F(FakeMachine, DescribesNvfp4AndRefusesTheCublasThatGetsItWrong) {
  fakeCuda.capability = 100;
  keepGemm("sm_100a", DataType::F4E2M1, ScaleMode::Vector16);
  check(load());
  auto &set = fakeCuda.matmul;
  EXPECT_THAT(set[CUBLASLT_MATMUL_DESC_A_SCALE_MODE],
              Pair(CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3, 4));
  EXPECT_THAT(set[CUBLASLT_MATMUL_DESC_POINTER_MODE], Pair(CUBLASLT_POINTER_MODE_DEVICE, 4));
  fakeCuda.cublasVersion = 130400;
  expectFailure(load(), TE_UNAVAILABLE, "install 13.4.1 or later");
}

TEST_F(FakeMachine, RefusesTheCublasThatGetsNvfp4WrongOnB300) {
  keepGemm("sm_100f", DataType::F4E2M1, ScaleMode::Vector16);
  auto loadOn = [&](int capability, size_t version) {
    fakeCuda.capability = capability;
    fakeCuda.cublasVersion = version;
    return load();
  };
  for (const size_t faulty : {130100, 130501, 130601, 130700}) {
    expectFailure(loadOn(103, faulty), TE_UNAVAILABLE, "install 13.6.2, or 13.8 or later");
    check(loadOn(100, faulty));
  }
  for (const size_t sound : {130300, 130602, 130800})
    check(loadOn(103, sound));
}

TEST_F(FakeMachine, NoKernelRunsWhenACublasThatReadsAlphaEarlyStarts) {
  keepGemm("sm_100a", DataType::F4E2M1, ScaleMode::Vector16);
  const auto plain = ElementsAre(Key("kernel"), Key("gemm"));
  for (const int capability : {100, 120}) {
    for (const size_t faulty : {130100, 130600})
      EXPECT_THAT(runOn(capability, faulty),
                  ElementsAre(Key("kernel"), Pair("memset", nullptr), Key("gemm")));
    for (const size_t sound : {130002, 130601})
      EXPECT_THAT(runOn(capability, sound), plain);
  }
  sample = makeSampleProgram();
  keepGemm("sm_100a", DataType::F8E4M3, ScaleMode::Tensor);
  EXPECT_THAT(runOn(100, 130100), plain);
}

TEST_F(FakeMachine, GemmsTakeTurnsWhereCublasCannotShareTensorMemory) {
  keepGemm("sm_100a", DataType::F8E4M3, ScaleMode::Tensor);
  forkStream();
  for (const size_t faulty : {130000, 130100, 130200, 130201}) {
    EXPECT_THAT(runOn(100, faulty).back(), Pair("gemm", nullptr));
    for (const int other : {90, 120})
      EXPECT_THAT(runOn(other, faulty).back(), Pair("gemm", NotNull()));
  }
  for (const size_t sound : {130101, 130202, 130300})
    EXPECT_THAT(runOn(100, sound).back(), Pair("gemm", NotNull()));
}

TEST_F(FakeMachine, KeepsToTheStreamOfAGreenContext) {
  keepGemm("sm_90a", DataType::F8E4M3, ScaleMode::Tensor);
  forkStream();
  fakeCuda.isGreen = true;
  EXPECT_THAT(runOn(90, 130100).back(), Pair("gemm", nullptr));
  fakeCuda.isGreen = false;
  check(run(8));
  EXPECT_THAT(fakeCuda.enqueued.back(), Pair("gemm", NotNull()));
}

TEST_F(FakeMachine, ReplaysOnlyTheVerySameRun) {
  loadReplayable();
  EXPECT_EQ(countReplays(5, 8), 3);
  EXPECT_EQ(countReplays(2, 7), 0);
  EXPECT_EQ(countReplays(1, 8), 1);
  tensors[1] = &memory[TE_TENSOR_ALIGNMENT];
  EXPECT_EQ(countReplays(3, 8), 1);
  args.flags |= TE_RUN_RECORD;
  EXPECT_EQ(countReplays(3, 8), 1);
  fakeCuda.isGreen = true;
  EXPECT_EQ(countReplays(3, 8), 0);
  fakeCuda.isGreen = false;
  args.flags = TE_RUN_RECORD;
  EXPECT_EQ(countReplays(3, 8), 0);
  program.reset();
  EXPECT_EQ(fakeCuda.handles, 0);
}

TEST_F(FakeMachine, RunsWithoutTheMemoryForAGraph) {
  loadReplayable();
  fakeCuda.handlesLeft = 0;
  EXPECT_EQ(countReplays(4, 8), 0);
  EXPECT_EQ(fakeCuda.enqueued.size(), 4 * 3);
}

TEST_F(FakeMachine, StopsBuildingGraphsThatAreNotUsedAgain) {
  loadReplayable();
  const int before = fakeCuda.handles;
  int replays = 0;
  for (uintptr_t index = 1; index <= 3000; ++index) {
    tensors[1] = reinterpret_cast<void *>(index * TE_TENSOR_ALIGNMENT);
    replays += countReplays(3, 8);
  }
  EXPECT_THAT(replays, testing::AllOf(testing::Gt(100), testing::Lt(400)));
  EXPECT_LE(fakeCuda.handles - before, replays);
  EXPECT_GT(countReplays(20, 8), 0);
}

TEST_F(FakeMachine, DoesNotAskAHeuristicThatWouldRuinACapture) {
  for (const size_t faulty : {130501, 130600}) {
    fakeCuda.isCapturingBlockingStream = false;
    runOn(90, faulty);
    fakeCuda.isCapturingBlockingStream = true;
    expectFailure(run(5), TE_UNAVAILABLE, "prepare these sizes before the capture");
    check(run(8));
  }
  for (const size_t sound : {130402, 130601}) {
    runOn(90, sound);
    check(run(5));
  }
}

TEST_F(FakeMachine, ConnectsToTrustedPeersWithoutATransfer) {
  GroupT &group = *sample.groups.emplace_back(std::make_unique<GroupT>());
  group.name = "tp";
  group.ranks = 2;
  te_communicator *communicator = nullptr;
  check(te_communicator_wrap(&group, 60, &communicator));
  check(load(TE_LOAD_TRUST_PEERS));
  check(te_program_connect(program.get(), &communicator, 1));
  EXPECT_THAT(fakeCuda.enqueued, testing::IsEmpty());
  // Nothing arrives from the fake's peer.
  check(load());
  expectFailure(te_program_connect(program.get(), &communicator, 1), TE_PEER_ERROR, "different");
  EXPECT_THAT(fakeCuda.enqueued, ElementsAre(Key("gather")));
  te_communicator_destroy(communicator);
}

TEST_F(FakeMachine, TakesTheArgumentsOfALaterVersionUnlessTheyAskForMore) {
  check(load());
  struct {
    te_run_args known;
    int64_t added = 0;
  } later{args};
  later.known.struct_size = sizeof(later);
  check(te_program_run(program.get(), 0, &later.known));
  later.added = 1;
  expectFailure(te_program_run(program.get(), 0, &later.known), TE_INVALID_ARGUMENT,
                "a field that version 2 of libte_runtime does not have");
  args.struct_size = 0;
  expectFailure(run(8), TE_INVALID_ARGUMENT, "set it to sizeof(te_run_args)");
}

} // namespace
} // namespace te::test
