// Whatever the loader accepts, the executor can walk without leaving the caller's memory.

#include "runtime/core/Error.h"
#include "runtime/core/Executor.h"
#include "runtime/format/Libraries.h"
#include "test/fuzz/Require.h"

#include <algorithm>
#include <cstring>
#include <random>

using namespace te;
using namespace te::runtime;
using test::require;

namespace {

/// Hands out addresses with nothing behind them, and checks each range that a command would touch.
class CheckedDevice : public Backend {
public:
  explicit CheckedDevice(const format::Program &program) : program(program) {}

  void *allocate(int64_t bytes) {
    if (next > int64_t{1} << 62)
      fail(TE_OUT_OF_MEMORY, "out of memory");
    const Range range = ranges.emplace_back(Range{next, next + bytes});
    next += (bytes / TE_ARENA_ALIGNMENT + 2) * TE_ARENA_ALIGNMENT;
    return reinterpret_cast<void *>(range.begin); // NOLINT(performance-no-int-to-ptr)
  }

  void launch(const format::Launch &launch, const Frame &frame) override {
    require(launch.kernel() < program.kernels()->size(), "a launch has a kernel");
    for (const format::Argument *argument : *launch.arguments())
      if (argument->kind() == format::ArgumentKind::Pointer)
        touch(frame.resolve(argument->address()), 0);
    for (uint32_t index = 0; index < format::getSize(launch.tensor_maps()); ++index) {
      const format::TensorMap &map = *launch.tensor_maps()->Get(index);
      touchRows(frame.resolve(map.data()), frame.sizes[map.rows()], frame.sizes[map.row_bytes()],
                map.pitch_bytes());
    }
  }

  void zero(void *data, int64_t rows, int64_t rowBytes, int64_t pitchBytes,
            const Frame &) override {
    touchRows(data, rows, rowBytes, pitchBytes);
  }

  void copy(const RowCopy &copy, const Frame &frame) override {
    touchRows(frame.resolve(copy.from), copy.rows, copy.rowBytes, copy.fromPitch);
    touchRows(frame.resolve(copy.to), copy.rows, copy.rowBytes, copy.toPitch);
  }

  void gemm(const GemmCall &call, const Frame &frame) override {
    const format::Gemm &gemm = *call.command;
    auto touchOperand = [&](const format::Matrix &matrix, format::Address data, bool transposed,
                            const std::optional<format::Address> &scales, int64_t rows) {
      touchMatrix(matrix, frame.resolve(data), transposed ? call.k : rows,
                  transposed ? rows : call.k);
      if (scales)
        touch(frame.resolve(scales), format::countScales(matrix.scale_mode(), rows, call.k) *
                                         format::getScaleEntryBytes(matrix.scale_mode()));
    };
    touchOperand(*gemm.a(), call.a, gemm.a_transposed(), call.aScale, call.m);
    touchOperand(*gemm.b(), call.b, gemm.b_transposed(), call.bScale, call.n);
    touchMatrix(*gemm.result(), frame.resolve(call.result), call.m, call.n);
    if (gemm.bias())
      touch(frame.resolve(gemm.bias()), format::getBytes(gemm.bias()->type(), call.n));
    if (gemm.alpha())
      touch(frame.resolve(gemm.alpha()), sizeof(float));
    touch(frame.resolve(gemm.scratch()), gemm.scratch_bytes());
  }

  void attention(const format::Attention &attention, const Frame &frame) override {
    auto touchHeads = [&](const format::Matrix *matrix, uint32_t length, int64_t heads,
                          int64_t size) {
      if (matrix)
        touchMatrix(*matrix, frame.resolve(matrix),
                    frame.sizes[attention.batch()] * frame.sizes[length], heads * size);
    };
    for (const format::Matrix *query : {attention.query(), attention.query_grad()})
      touchHeads(query, attention.query_length(), attention.heads(), attention.head_dim());
    for (const format::Matrix *key : {attention.key(), attention.key_grad()})
      touchHeads(key, attention.key_length(), attention.kv_heads(), attention.head_dim());
    for (const format::Matrix *value : {attention.value(), attention.value_grad()})
      touchHeads(value, attention.key_length(), attention.kv_heads(), attention.value_dim());
    for (const format::Matrix *output : {attention.output(), attention.output_grad()})
      touchHeads(output, attention.query_length(), attention.heads(), attention.value_dim());
    touch(frame.resolve(attention.scratch()), attention.scratch_bytes());
    Backend::attention(attention, frame);
  }

  void communicate(const format::Collective &collective, const Frame &frame) override {
    const format::Chunks chunks =
        format::countChunks(collective.pattern(), getRank(collective.group()) + 1);
    for (const format::Address *counts : {collective.sent_rows(), collective.received_rows()})
      if (counts)
        touch(frame.resolve(counts), chunks.source * collective.counts_per_rank() * 4);
    for (const format::Transfer *transfer : *collective.transfers()) {
      touch(frame.resolve(transfer->source()), transfer->bytes() * chunks.source);
      touch(frame.resolve(transfer->target()), transfer->bytes() * chunks.target);
    }
  }

  /// The last one.
  int64_t getRank(uint32_t group) const override {
    return program.groups()->Get(group)->ranks() - 1;
  }

private:
  struct Range {
    int64_t begin, end;
  };

  void touch(const void *data, int64_t bytes) const {
    require(bytes >= 0, "a length is not negative");
    const auto first = reinterpret_cast<int64_t>(data);
    auto holds = [&](Range range) { return range.begin <= first && bytes <= range.end - first; };
    require((!data && bytes == 0) || std::ranges::any_of(ranges, holds),
            "a command stays within a tensor or an arena");
  }

  void touchRows(const void *data, int64_t rows, int64_t rowBytes, int64_t pitchBytes) const {
    require(rowBytes >= 0 && rowBytes <= pitchBytes, "rows do not overlap");
    touch(data, rows == 0 || rowBytes == 0 ? 0 : (rows - 1) * pitchBytes + rowBytes);
  }

  void touchMatrix(const format::Matrix &matrix, const void *data, int64_t rows,
                   int64_t columns) const {
    touchRows(data, rows, format::getBytes(matrix.type(), columns),
              format::getBytes(matrix.type(), matrix.pitch()));
  }

  const format::Program &program;
  std::vector<Range> ranges;
  int64_t next = TE_ARENA_ALIGNMENT;
};

/// Runs each entry at the bounds, just below them, at half of them and at 0.
void runEntries(const std::shared_ptr<const Artifact> &artifact) {
  const format::Program &program = artifact->getProgram();
  const Sizes bounds(program);
  CheckedDevice device(program);
  std::vector<void *> tensors;
  for (const format::Tensor *tensor : *program.tensors())
    tensors.push_back(device.allocate(bounds[tensor->bytes()]));
  std::vector<int64_t> sizes(bounds.getDimensions().size());
  const te_run_args args{.struct_size = sizeof(te_run_args),
                         .tensors = tensors.data(),
                         .num_tensors = tensors.size(),
                         .sizes = sizes.data(),
                         .num_sizes = sizes.size(),
                         .saved = device.allocate(program.saved_bytes()),
                         .saved_bytes = size_t(program.saved_bytes()),
                         .workspace = device.allocate(program.workspace_bytes()),
                         .workspace_bytes = size_t(program.workspace_bytes())};
  Executor executor(artifact, device);
  for (int64_t divisor : {INT64_MAX, int64_t{64}, int64_t{2}, int64_t{1}}) {
    std::ranges::transform(bounds.getDimensions(), sizes.begin(),
                           [&](int64_t bound) { return bound - bound / divisor; });
    for (size_t entry = 0; entry < program.entries()->size(); ++entry)
      executor.run(entry, args);
  }
}

} // namespace

extern "C" size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room);

/// Most of libFuzzer's mutations break the FlatBuffer. These change an index or a size in place.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed) {
  std::minstd_rand draw(seed);
  uint32_t word = 0;
  if (size < sizeof(word) || draw() % 4 == 0)
    return LLVMFuzzerMutate(data, size, room);
  uint8_t *place = data + draw() % (size / sizeof(word)) * sizeof(word);
  std::memcpy(&word, place, sizeof(word));
  const auto other = uint32_t(draw());
  const std::array choices = {other % 4, other % 64, word + other % 33 - 16,
                              word * 2,  word / 2,   1U << other % 32};
  std::memcpy(place, &choices[draw() % choices.size()], sizeof(word));
  return size;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  // No mutation would keep a checksum right, so an input that is no file is sealed as a program.
  const bool isFile = size >= 8 && format::ArtifactBufferHasIdentifier(data);
  std::shared_ptr<const Artifact> artifact;
  try {
    artifact = Artifact::fromBytes(isFile ? std::vector(data, data + size)
                                          : format::sealArtifact({data, size}));
    runEntries(artifact);
  } catch (const Error &error) {
    const std::string_view message = error.what();
    require(artifact ? error.getCode() == TE_OUT_OF_MEMORY || message.ends_with("its full size")
                     : error.getCode() == TE_INVALID_ARTIFACT,
            "what loads also runs, unless it is too large or is sharded and below its bounds");
  }
  return 0;
}
