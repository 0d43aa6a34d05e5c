// The walk over commands, on a back end that only takes notes.

#include "runtime/core/Executor.h"
#include "runtime/core/Error.h"
#include "test/runtime/Support.h"

#include <array>

namespace te::test {
namespace {

using namespace runtime;
using testing::ElementsAre;
using testing::IsEmpty;

/// Stands for device memory; nothing reads or writes it.
struct alignas(TE_ARENA_ALIGNMENT) Memory {
  std::array<std::byte, 256> x, y, saved;
  std::array<std::byte, 1024> workspace;
};

class NoteTaker : public Backend {
public:
  explicit NoteTaker(const Memory &memory) : base(memory.x.data()) {}

  void prepare(const Sizes &sizes) override {
    if (sizes.getDimensions()[0] == refusedRows)
      fail(TE_DEVICE_ERROR, "no algorithm");
    preparedRows.push_back(sizes.getDimensions()[0]);
  }
  void beginEntry(const format::Entry &, const Frame &) override { ++openEntries; }
  void endEntry() noexcept override { --openEntries; }
  void launch(const format::Launch &launch, const Frame &frame) override {
    notes.push_back(join("launch ", frame.sizes[launch.blocks()], " at ",
                         getOffset(frame.resolve(launch.arguments()->Get(1)->address())),
                         frame.record ? " recording" : ""));
  }
  void zero(void *data, int64_t rows, int64_t rowBytes, int64_t, const Frame &) override {
    notes.push_back(join("zero ", rows, "x", rowBytes, " at ", getOffset(data)));
  }
  void copy(const RowCopy &, const Frame &) override { notes.emplace_back("copy"); }
  void gemm(const GemmCall &call, const Frame &frame) override {
    if (gemmFails)
      fail(TE_DEVICE_ERROR, "cublasLtMatmul failed");
    notes.push_back(join("gemm over ", frame.sizes[call.command->k()]));
  }

  std::vector<std::string> notes;
  std::vector<int64_t> preparedRows;
  int openEntries = 0;
  int64_t refusedRows = -1;
  bool gemmFails = false;

private:
  ptrdiff_t getOffset(void *data) const { return static_cast<std::byte *>(data) - base; }

  const std::byte *base;
};

class ExecutorTest : public testing::Test {
protected:
  /// The message of the error, if there is one.
  std::string run(size_t entry = 0) {
    try {
      executor.run(entry, args);
      return "";
    } catch (const Error &error) {
      return error.what();
    }
  }

  template <typename Field, typename Value>
  void expectRefusal(Field &field, Value value, const std::string &message) {
    const Field good = std::exchange(field, value);
    EXPECT_EQ(run(), "forward: " + message);
    EXPECT_THAT(backend.notes, IsEmpty());
    field = good;
  }

  Memory memory{};
  NoteTaker backend{memory};
  Executor executor{Artifact::fromBytes(serializeArtifact(makeSampleProgram())), backend};
  int64_t rows = 5;
  std::array<void *, 2> tensors{memory.x.data(), memory.y.data()};
  te_run_args args{.tensors = tensors.data(),
                   .num_tensors = tensors.size(),
                   .sizes = &rows,
                   .num_sizes = 1,
                   .saved = memory.saved.data(),
                   .saved_bytes = memory.saved.size(),
                   .workspace = memory.workspace.data(),
                   .workspace_bytes = memory.workspace.size()};
};

TEST_F(ExecutorTest, ResolvesSizesAndAddresses) {
  args.flags = TE_RUN_RECORD;
  EXPECT_EQ(run(), "");
  EXPECT_THAT(backend.notes, ElementsAre("zero 1x768 at 768", "launch 5 at 544 recording",
                                         "gemm over 5", "launch 5 at 544 recording"));
}

TEST_F(ExecutorTest, AnEmptyInputLaunchesNothingAndZeroesASumOverIt) {
  rows = 0;
  tensors = {};
  EXPECT_EQ(run(), "");
  EXPECT_THAT(backend.notes, ElementsAre("zero 1x768 at 768", "zero 16x32 at 1024"));
}

TEST_F(ExecutorTest, PreparesTheBoundsAndThenEachChangeOfSize) {
  for (int64_t next : {8, 5, 5, 8}) {
    rows = next;
    EXPECT_EQ(run(), "");
  }
  EXPECT_THAT(backend.preparedRows, ElementsAre(8, 5, 8));
}

TEST_F(ExecutorTest, NeverRunsSizesThatCouldNotBePrepared) {
  backend.refusedRows = rows;
  EXPECT_EQ(run(), "forward: no algorithm");
  EXPECT_EQ(run(), "forward: no algorithm");
  EXPECT_THAT(backend.notes, IsEmpty());
}

TEST_F(ExecutorTest, NamesTheCommandThatFailed) {
  backend.gemmFails = true;
  EXPECT_EQ(run(), "forward: command 'product': cublasLtMatmul failed");
  EXPECT_EQ(backend.openEntries, 0);
}

TEST_F(ExecutorTest, AnnouncesEachCommand) {
  std::vector<std::string> labels;
  args.user_data = &labels;
  args.before_command = [](void *list, const char *label) {
    static_cast<std::vector<std::string> *>(list)->emplace_back(label);
  };
  EXPECT_EQ(run(), "");
  EXPECT_THAT(labels, ElementsAre("clear", "cast", "product", "attend"));
}

TEST_F(ExecutorTest, RefusesBadArgumentsBeforeAnyWork) {
  EXPECT_EQ(run(1), "there is no entry 1 in a program with 1");
  expectRefusal(rows, 9, "dimension 'rows' is 9, but the program was compiled for 0 to 8");
  expectRefusal(rows, -1, "dimension 'rows' is -1, but the program was compiled for 0 to 8");
  expectRefusal(args.num_sizes, 0, "got 0 sizes for a program with 1 dimensions");
  expectRefusal(args.sizes, nullptr, "sizes is NULL");
  expectRefusal(args.num_tensors, 1, "got 1 tensors for a program with 2");
  expectRefusal(args.tensors, nullptr, "tensors is NULL");
  expectRefusal(tensors[1], nullptr, "tensor 'y' is NULL");
  expectRefusal(tensors[0], &memory.x[2], "tensor 'x' is not aligned to 16 bytes");
  expectRefusal(args.saved, nullptr, "the saved arena is NULL");
  expectRefusal(args.saved_bytes, 255, "the saved arena has 255 bytes, but needs 256");
  expectRefusal(args.workspace_bytes, 1023, "the workspace arena has 1023 bytes, but needs 1024");
  expectRefusal(args.workspace, &memory.workspace[16],
                "the workspace arena is not aligned to 256 bytes");
  expectRefusal(args.flags, 8, "unknown run flags 8");
  EXPECT_EQ(run(), "");
}

} // namespace
} // namespace te::test
