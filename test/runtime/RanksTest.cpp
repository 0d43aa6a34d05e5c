// Groups, pieces, collectives and events, as far as they need no GPU.

#include "Support.h"
#include "runtime/core/Executor.h"

#include <array>

namespace te::test {
namespace {

using namespace format;
using testing::ElementsAre;

constexpr uint32_t kPiece = kScratch + 1;

/// The sample's memory, and in place of its commands a gather on a side stream: of the piece of `x`
/// that belongs to the next of four ranks.
struct Gather {
  Gather() {
    GroupT &group = *program.groups.emplace_back(std::make_unique<GroupT>());
    group.name = "tp";
    group.ranks = 4;
    entry.pieces.emplace_back(kInput, 0, 1, 64);
    entry.buffers.emplace_back(Space::Piece, 0, 64);
    entry.commands.clear();
    add(0, SignalT());
    add(1, WaitT());
    add(1, CollectiveT());
    transfer = getCollective().transfers.emplace_back(std::make_unique<TransferT>()).get();
    transfer->source = std::make_unique<Address>(kPiece, 0);
    transfer->target = std::make_unique<Address>(kOutput, 0);
    transfer->bytes = 64;
  }

  void add(uint32_t stream, auto action) {
    CommandT &command = *entry.commands.emplace_back(std::make_unique<CommandT>());
    command.label = "gather";
    command.stream = stream;
    command.action.Set(std::move(action));
  }

  CollectiveT &getCollective() { return *entry.commands[2]->action.AsCollective(); }

  ProgramT program = makeSampleProgram();
  EntryT &entry = *program.entries[0];
  TransferT *transfer;
};

void expectInvalid(const char *fragment, void (*damage)(Gather &)) {
  Gather gather;
  damage(gather);
  const std::vector<uint8_t> bytes = serializeArtifact(gather.program);
  te_artifact *artifact = nullptr;
  expectFailure(te_artifact_open_bytes(bytes.data(), bytes.size(), &artifact), TE_INVALID_ARTIFACT,
                fragment);
}

TEST(Ranks, AnArtifactListsItsGroupsAndCountsNoEvents) {
  const ArtifactHandle artifact = openArtifact(serializeArtifact(Gather().program));
  ASSERT_EQ(te_artifact_describe(artifact.get())->num_groups, 1U);
  EXPECT_STREQ(te_artifact_group(artifact.get(), 0)->name, "tp");
  EXPECT_EQ(te_artifact_group(artifact.get(), 0)->ranks, 4);
  EXPECT_EQ(te_artifact_group(artifact.get(), 1), nullptr);
  EXPECT_EQ(te_artifact_entry(artifact.get(), 0)->num_commands, 1U);
}

TEST(Ranks, DamageIsRefused) {
  expectInvalid("impossible size", [](Gather &g) { g.program.groups[0]->ranks = 0; });
  expectInvalid("group 1 does not exist", [](Gather &g) { g.getCollective().group = 1; });
  expectInvalid("its piece does not exist", [](Gather &g) { g.entry.pieces.clear(); });
  expectInvalid("no earlier buffer", [](Gather &g) { g.entry.pieces[0] = {kPiece, 0, 0, 0}; });
  expectInvalid("on some rank", [](Gather &g) { g.entry.pieces[0] = {kInput, 0, 0, 68}; });
  expectInvalid("not aligned", [](Gather &g) { g.entry.pieces[0] = {kInput, 0, 0, 2}; });
  expectInvalid("a target lies outside",
                [](Gather &g) { *g.transfer->target = Address(kOutput, 4); });
  expectInvalid("a source lies outside",
                [](Gather &g) { g.getCollective().pattern = Pattern::ReduceScatter; });
  expectInvalid("length or shift", [](Gather &g) { g.transfer->shift = 4; });
  expectInvalid("length or shift", [](Gather &g) { g.transfer->row_bytes = -1; });
  expectInvalid("only an all-to-all counts", [](Gather &g) {
    g.getCollective().sent_rows = std::make_unique<Address>(kInput, 0);
  });
  expectInvalid("stream 8 does not exist", [](Gather &g) { g.entry.commands[2]->stream = 8; });
  expectInvalid("before its signal",
                [](Gather &g) { std::swap(g.entry.commands[0], g.entry.commands[1]); });
}

TEST(Ranks, BadArgumentsAreRefusedBeforeNcclIsOpened) {
  const std::array<char, TE_UNIQUE_ID_BYTES> id{};
  te_communicator *made = nullptr;
  auto expectRefusal = [](te_status *status, const char *fragment) {
    expectFailure(status, TE_INVALID_ARGUMENT, fragment);
  };
  expectRefusal(te_communicator_unique_id(nullptr), "id is NULL");
  expectRefusal(te_communicator_create(id.data(), 2, 2, 0, 1, &made), "no rank 2 in a group of 2");
  expectRefusal(te_communicator_create(id.data(), 0, 2, 0, 0, &made), "the time-out is 0 s");
  expectRefusal(te_communicator_wrap(nullptr, 1, &made), "nccl_comm is NULL");
  expectRefusal(te_communicator_check(nullptr), "communicator is NULL");
}

/// Notes where in `x` each gather reads, and which streams it was told of.
struct RankBackend : runtime::Backend {
  void schedule(const Command &command, const runtime::Frame &frame) override {
    streams.push_back(command.stream());
    Backend::schedule(command, frame);
  }
  void communicate(const Collective &collective, const runtime::Frame &frame) override {
    sources.push_back(
        static_cast<std::byte *>(frame.resolve(collective.transfers()->Get(0)->source())) -
        frame.buffers[kInput].data());
  }
  int64_t getRank(uint32_t) const override { return rank; }
  void launch(const Launch &, const runtime::Frame &) override {}
  void zero(void *, int64_t, int64_t, int64_t, const runtime::Frame &) override {}
  void copy(const runtime::RowCopy &, const runtime::Frame &) override {}
  void gemm(const runtime::GemmCall &, const runtime::Frame &) override {}

  int64_t rank = 0;
  std::vector<uint32_t> streams;
  std::vector<ptrdiff_t> sources;
};

TEST(Ranks, PiecesFollowTheRankAndAProfiledRunKeepsToOneStream) {
  alignas(TE_ARENA_ALIGNMENT) std::array<std::byte, 2048> memory{};
  const std::array<void *, 2> tensors = {memory.data(), &memory[256]};
  const int64_t rows = 8;
  te_run_args args{.tensors = tensors.data(),
                   .num_tensors = tensors.size(),
                   .sizes = &rows,
                   .num_sizes = 1,
                   .saved = &memory[512],
                   .saved_bytes = 256,
                   .workspace = &memory[1024],
                   .workspace_bytes = 1024};
  RankBackend backend;
  runtime::Executor executor(runtime::Artifact::fromBytes(serializeArtifact(Gather().program)),
                             backend);
  executor.run(0, args);
  backend.rank = 3;
  args.before_command = [](void *, const char *) {};
  executor.run(0, args);
  EXPECT_THAT(backend.sources, ElementsAre(64, 0));
  EXPECT_THAT(backend.streams, ElementsAre(0, 1, 1));
}

} // namespace
} // namespace te::test
