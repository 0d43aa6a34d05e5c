// Checks a program once, at its bounds, so that running it needs no checks of its own.

#include "runtime/core/Artifact.h"
#include "runtime/core/Error.h"
#include "runtime/core/SavedLayout.h"
#include "runtime/format/Libraries.h"
#include "runtime/format/Targets.h"
#include "te/runtime.h"

#include <algorithm>
#include <limits>
#include <set>

namespace te::runtime {
namespace {

using format::DataType;
using format::ScaleMode;

constexpr int64_t kLargestGrid = std::numeric_limits<int32_t>::max();
constexpr uint32_t kLargestBlock = 1024;
constexpr uint32_t kLargestCluster = 8;
/// What a tensor map can describe, and kernels can address in it.
constexpr uint32_t kLargestBox = 256;
constexpr int64_t kLargestMapExtent = std::numeric_limits<int32_t>::max();
constexpr int64_t kLargestMapPitch = (int64_t{1} << 40) - 1;
constexpr uint32_t kLargestGroup = 1 << 20;
constexpr int kDeepestPiece = 64;
constexpr uint32_t kMostSpareSms = 1024;
/// Far beyond any device, and small enough that sums and roundings of sizes cannot overflow.
constexpr int64_t kLargestSize = int64_t{1} << 56;

template <typename... Parts>
void require(bool condition, const Parts &...problem) {
  if (!condition)
    fail(TE_INVALID_ARTIFACT, problem...);
}

int64_t multiply(int64_t lhs, int64_t rhs) {
  int64_t product = 0;
  require(!__builtin_mul_overflow(lhs, rhs, &product) && product <= kLargestSize,
          "a size overflows");
  return product;
}

bool isWideFloat(DataType type) {
  return type == DataType::F32 || type == DataType::F16 || type == DataType::BF16;
}

template <typename Table>
void requireUniqueNames(const flatbuffers::Vector<flatbuffers::Offset<Table>> &tables,
                        const char *kind) {
  std::set<std::string_view> names;
  for (const Table *table : tables)
    require(names.insert(table->name()->c_str()).second, "two ", kind, " are named '",
            table->name()->c_str(), "'");
}

/// FlatBuffers' verifier aligns only the length of a list.
template <typename Struct>
void requireAligned(const flatbuffers::Vector<const Struct *> *list) {
  require(format::getSize(list) == 0 ||
              reinterpret_cast<uintptr_t>(list->Data()) % alignof(Struct) == 0,
          "a list is not aligned");
}

class Validator {
public:
  explicit Validator(const format::Program &program) : program(program), bounds(program) {}

  void checkProgram() {
    require(format::parseComputeCapability(program.target()->c_str()).has_value(),
            "unknown target '", program.target()->c_str(), "'");
    for (int64_t bytes : {program.saved_bytes(), program.workspace_bytes()})
      require(bytes >= 0 && bytes <= kLargestSize, "an arena has ", bytes, " bytes");
    checkSavedValues();
    requireUniqueNames(*program.dimensions(), "dimensions");
    requireUniqueNames(*program.tensors(), "tensors");
    requireUniqueNames(*program.entries(), "entries");
    if (program.groups()) {
      requireUniqueNames(*program.groups(), "groups");
      for (const format::Group *group : *program.groups())
        require(group->ranks() > 0 && group->ranks() <= kLargestGroup &&
                    group->spare_sms() <= kMostSpareSms,
                "group '", group->name()->c_str(), "' has an impossible size");
    }
    for (const format::Tensor *tensor : *program.tensors())
      withContext([&] { checkTensor(*tensor); }, "tensor '", tensor->name()->c_str(), "'");
    for (const format::Kernel *kernel : *program.kernels())
      require(kernel->cubin()->size() > 0 && kernel->threads() > 0 &&
                  kernel->threads() <= kLargestBlock,
              "kernel '", kernel->name()->c_str(), "' has no code or an impossible thread count");
    for (const format::Entry *next : *program.entries()) {
      entry = next;
      withContext([&] { checkEntry(); }, "entry '", entry->name()->c_str(), "'");
    }
  }

private:
  int64_t getSize(uint32_t index) const {
    require(index < program.sizes()->size(), "size ", index, " does not exist");
    require(bounds[index] <= kLargestSize, "size ", index, " overflows");
    return bounds[index];
  }

  const format::Buffer &getBuffer(uint32_t index) const {
    require(index < entry->buffers()->size(), "buffer ", index, " does not exist");
    return *entry->buffers()->Get(index);
  }

  /// Packing them then moves none further back, and keeps their alignment.
  void checkSavedValues() const {
    requireAligned(program.saved_values());
    int64_t end = 0;
    for (uint32_t index = 0; index < format::getSize(program.saved_values()); ++index) {
      const int64_t place = program.saved_values()->Get(index)->place();
      const int64_t bytes = getSize(program.saved_values()->Get(index)->bytes());
      require(place >= end && place % TE_ARENA_ALIGNMENT == 0 && bytes > 0 &&
                  bytes <= program.saved_bytes() - place,
              "saved value ", index, " has an impossible place or length");
      end = place + bytes;
    }
  }

  void checkTensor(const format::Tensor &tensor) const {
    require(tensor.role() <= format::Role::MAX, "unknown role");
    require(tensor.type() <= DataType::MAX, "unknown element type");
    int64_t rows = 1, columns = 1;
    for (uint32_t size : *tensor.shape()) {
      rows = multiply(rows, columns);
      columns = getSize(size);
      require(program.sizes()->Get(size)->op() <= format::SizeOp::Dimension,
              "an axis is neither a constant nor a dimension");
    }
    require(tensor.row_pitch() == 0 || tensor.row_pitch() >= columns, "its rows overlap");
    // A row of columnwise codes spans every axis but the first.
    const int64_t fewestRows = tensor.shape()->size() > 1 ? getSize(tensor.shape()->Get(0)) : 1;
    const int64_t elements =
        std::max(multiply(rows, columns), multiply(fewestRows, tensor.row_pitch()));
    require(format::getBytes(tensor.type(), elements) <= getSize(tensor.bytes()),
            "its shape needs more bytes than it has");
  }

  void checkEntry() const {
    requireAligned(entry->buffers());
    requireAligned(entry->pieces());
    std::set<int64_t> declared;
    for (const auto *list : {entry->reads(), entry->writes()})
      for (uint32_t tensor : *list) {
        require(tensor < program.tensors()->size(), "tensor ", tensor, " does not exist");
        declared.insert(tensor);
      }
    for (uint32_t index = 0; index < entry->buffers()->size(); ++index)
      withContext([&] { checkBuffer(index, declared); }, "buffer ", index);
    checkStreams();
    for (const format::Command *command : *entry->commands())
      withContext([&] { checkCommand(*command); }, "command '", command->label()->c_str(), "'");
  }

  /// That commands on different streams are independent is the compiler's to prove.
  void checkStreams() const {
    uint32_t events = 0;
    for (const format::Command *command : *entry->commands()) {
      require(command->stream() < format::kStreams, "stream ", command->stream(),
              " does not exist");
      if (const format::Signal *signal = command->action_as_Signal())
        require(signal->event() == events++, "its events are not numbered in order");
      if (const format::Wait *wait = command->action_as_Wait())
        require(wait->event() < events, "it waits for event ", wait->event(), " before its signal");
    }
  }

  int64_t getRanks(uint32_t group) const {
    require(group < format::getSize(program.groups()), "group ", group, " does not exist");
    return program.groups()->Get(group)->ranks();
  }

  void checkPiece(uint32_t index) const {
    const format::Buffer &buffer = getBuffer(index);
    require(buffer.place() < format::getSize(entry->pieces()), "its piece does not exist");
    const format::Piece &piece = *entry->pieces()->Get(buffer.place());
    const int64_t ranks = getRanks(piece.group());
    require(piece.buffer() < index, "it is a piece of no earlier buffer");
    int depth = 0;
    for (const format::Buffer *part = &buffer; part->space() == format::Space::Piece;
         part = &getBuffer(entry->pieces()->Get(part->place())->buffer()))
      require(++depth <= kDeepestPiece, "its pieces are nested too deeply");
    require(piece.shift() < ranks && piece.step() >= 0 &&
                buffer.bytes() <=
                    getBuffer(piece.buffer()).bytes() - multiply(ranks - 1, piece.step()),
            "on some rank it lies outside the buffer that it is a piece of");
  }

  void checkBuffer(uint32_t index, const std::set<int64_t> &declared) const {
    const format::Buffer &buffer = getBuffer(index);
    require(buffer.space() <= format::Space::MAX, "unknown memory space");
    require(buffer.place() >= 0 && buffer.bytes() >= 0, "its place or length is negative");
    if (buffer.space() == format::Space::Piece) {
      checkPiece(index);
      return;
    }
    if (buffer.space() == format::Space::Tensor) {
      require(declared.contains(buffer.place()), "the entry does not declare its tensor");
      require(buffer.bytes() <= getSize(program.tensors()->Get(buffer.place())->bytes()),
              "it is longer than its tensor");
      return;
    }
    const int64_t arena =
        buffer.space() == format::Space::Saved ? program.saved_bytes() : program.workspace_bytes();
    require(buffer.bytes() <= arena - buffer.place(), "it ends past its arena");
    const uint32_t values = format::getSize(program.saved_values());
    if (buffer.space() == format::Space::Saved && buffer.bytes() > 0 && values > 0) {
      const format::SavedValue &value = *program.saved_values()->Get(
          std::min(findSavedValue(program, buffer.place()), values - 1));
      require(value.place() == buffer.place() && getSize(value.bytes()) == buffer.bytes(),
              "it is none of the saved values");
    }
  }

  void checkAddress(const char *name, const format::Address *address, int64_t bytes,
                    int64_t alignment) const {
    require(address != nullptr, name, " is missing");
    const format::Buffer &buffer = getBuffer(address->buffer());
    const int64_t offset = address->offset();
    require(bytes >= 0 && offset >= 0 && bytes <= buffer.bytes() - offset, name,
            " lies outside its buffer");
    require(format::getAlignment(*entry, *address) % alignment == 0, name, " is not aligned to ",
            alignment, " bytes");
  }

  void checkMatrix(const char *name, const format::Matrix *matrix, int64_t rows, int64_t columns,
                   int64_t alignment = 1) const {
    require(matrix != nullptr, name, " is missing");
    const DataType type = matrix->type();
    require(isWideFloat(type) || format::isCode(type), name, " is not of a floating-point type");
    require(matrix->pitch() >= columns && matrix->pitch() <= kLargestSize &&
                (type != DataType::F4E2M1 || matrix->pitch() % 2 == 0),
            name, " has an impossible pitch");
    require(rows <= 1 || format::getBytes(type, matrix->pitch()) % alignment == 0, name,
            " has rows that are not aligned to ", alignment, " bytes");
    const int64_t elements =
        rows == 0 || columns == 0 ? 0 : multiply(rows - 1, matrix->pitch()) + columns;
    checkAddress(name, matrix->data(), format::getBytes(type, elements),
                 std::max(alignment, format::getBytes(type, 1)));
    require(format::isCode(type) ||
                (!matrix->scale_inv() && matrix->scale_mode() == ScaleMode::Tensor),
            name, " has a scale but is not FP8 or FP4");
  }

  /// The codes themselves have passed checkMatrix, so no product of their sizes overflows.
  void checkScales(const format::Matrix &codes, int64_t rows, int64_t columns) const {
    const ScaleMode mode = codes.scale_mode();
    require(mode <= ScaleMode::MAX, "unknown scale mode");
    require((mode == ScaleMode::Vector16) == (codes.type() == DataType::F4E2M1),
            "FP4 codes, and no others, have a scale for every 16");
    if (mode == ScaleMode::Tensor) {
      checkAddress("an FP8 scale", codes.scale_inv(), sizeof(float), sizeof(float));
      return;
    }
    const int64_t offset = getSize(codes.scale_offset());
    const int64_t entryBytes = format::getScaleEntryBytes(mode);
    int64_t entries = offset + format::countScales(mode, rows, columns);
    if (mode == ScaleMode::Vector128) {
      const int64_t pitch = getSize(codes.scale_pitch());
      // Only the last rows can be padding, and lack scales.
      require(offset + rows < pitch + format::kMatrixAlignment && offset <= pitch,
              "block scales have an impossible pitch");
      entries = multiply(pitch, format::countScales(mode, 1, columns));
    } else {
      require(offset * entryBytes % format::kMatrixAlignment == 0, "block scales are not aligned");
    }
    checkAddress("an array of block scales", codes.scale_inv(), multiply(entries, entryBytes),
                 format::kMatrixAlignment);
  }

  void checkCommand(const format::Command &command) const {
    if (const format::Launch *launch = command.action_as_Launch())
      checkLaunch(*launch);
    else if (const format::Zero *zero = command.action_as_Zero())
      checkZero(*zero->buffers());
    else if (const format::Gemm *gemm = command.action_as_Gemm())
      checkGemm(*gemm);
    else if (const format::Attention *attention = command.action_as_Attention())
      checkAttention(*attention);
    else if (const format::Collective *collective = command.action_as_Collective())
      checkCollective(*collective);
    else
      require(format::isEvent(command), "unknown action");
  }

  void checkCollective(const format::Collective &collective) const {
    using enum format::Pattern;
    const format::Pattern pattern = collective.pattern();
    require(pattern <= MAX, "unknown pattern");
    const int64_t ranks = getRanks(collective.group());
    const format::Chunks chunks = format::countChunks(pattern, ranks);
    const bool reduces =
        pattern == ReduceScatter || pattern == AllReduceSum || pattern == AllReduceMax;
    if (collective.sent_rows() || collective.received_rows()) {
      require(pattern == AllToAll && collective.sent_rows() && collective.received_rows() &&
                  collective.counts_per_rank() > 0,
              "only an all-to-all counts its rows, and then both ways");
      constexpr int64_t kWidth = sizeof(int32_t);
      for (const format::Address *counts : {collective.sent_rows(), collective.received_rows()})
        checkAddress("a count of rows", counts,
                     multiply(kWidth * collective.counts_per_rank(), ranks), kWidth);
    }
    for (const format::Transfer *transfer : *collective.transfers()) {
      require(transfer->type() <= DataType::MAX && (!reduces || isWideFloat(transfer->type())),
              "it cannot transfer this element type");
      const int64_t bytes = transfer->bytes(), width = format::getBytes(transfer->type(), 1);
      require(bytes >= 0 && bytes % width == 0 && transfer->shift() < ranks &&
                  transfer->row_bytes() >= 0,
              "a transfer has an impossible length or shift");
      checkAddress("a source", transfer->source(), multiply(bytes, chunks.source), width);
      checkAddress("a target", transfer->target(), multiply(bytes, chunks.target), width);
    }
  }

  void checkLaunch(const format::Launch &launch) const {
    require(launch.kernel() < program.kernels()->size(), "kernel ", launch.kernel(),
            " does not exist");
    require(getSize(launch.blocks()) <= kLargestGrid, "the grid has too many blocks");
    requireAligned(launch.arguments());
    for (const format::Argument *argument : *launch.arguments()) {
      require(argument->kind() <= format::ArgumentKind::MAX, "unknown kind of argument");
      if (argument->kind() == format::ArgumentKind::Pointer)
        checkAddress("an argument", &argument->address(), 0, 1);
    }
    const uint32_t cluster = program.kernels()->Get(launch.kernel())->persistent_cluster();
    require(cluster <= kLargestCluster, "its clusters are too large");
    require(launch.spare_sms() <= kMostSpareSms, "it spares too many multiprocessors");
    if (launch.tensor_maps())
      for (const format::TensorMap *map : *launch.tensor_maps())
        checkTensorMap(*map);
  }

  void checkTensorMap(const format::TensorMap &map) const {
    const int64_t rows = getSize(map.rows()), rowBytes = getSize(map.row_bytes());
    const int64_t pitch = map.pitch_bytes();
    require(pitch >= rowBytes && pitch <= kLargestMapPitch &&
                pitch % format::kMatrixAlignment == 0 && map.box_rows() > 0 &&
                map.box_rows() <= kLargestBox,
            "a tensor map has an impossible pitch or box");
    const int64_t layers = map.layers(), layerPitch = map.layer_pitch_bytes();
    require(layers > 0 && (layers == 1 || !map.sliding()) && layerPitch >= 0 &&
                layerPitch <= kLargestMapPitch && layerPitch % format::kMatrixAlignment == 0,
            "a tensor map has impossible layers");
    require(std::max({rows, rowBytes, layers}) <= kLargestMapExtent, "a tensor map is too large");
    const int64_t lastRow =
        multiply(layers - 1, layerPitch) + multiply(std::max<int64_t>(rows - 1, 0), pitch);
    checkAddress("a tensor map", map.data(), rows == 0 ? 0 : lastRow + rowBytes,
                 format::kMatrixAlignment);
  }

  void checkZero(const flatbuffers::Vector<uint32_t> &buffers) const {
    require(buffers.size() > 0, "it clears no buffer");
    const format::Buffer *previous = nullptr;
    for (uint32_t index : buffers) {
      const format::Buffer &buffer = getBuffer(index);
      require(!previous ||
                  (buffer.space() != format::Space::Tensor &&
                   buffer.space() != format::Space::Piece && buffer.space() == previous->space() &&
                   buffer.place() >= previous->place() + previous->bytes()),
              "its buffers do not follow one another in one arena");
      previous = &buffer;
    }
  }

  void checkGemm(const format::Gemm &gemm) const {
    const int64_t m = getSize(gemm.m()), n = getSize(gemm.n());
    const int64_t k = format::padCodes(gemm.a()->type(), getSize(gemm.k()));
    const bool scaled = format::isCode(gemm.a()->type());
    const int64_t alignment = scaled ? format::kMatrixAlignment : 1;
    if (scaled) {
      require(format::isCode(gemm.b()->type()), "only one operand is FP8 or FP4");
      require(!gemm.a_transposed() && !gemm.b_transposed(), "an FP8 operand is transposed");
    } else {
      require(gemm.a()->type() == gemm.b()->type(), "its operands differ in type");
    }
    checkMatrix("a", gemm.a(), gemm.a_transposed() ? k : m, gemm.a_transposed() ? m : k, alignment);
    checkMatrix("b", gemm.b(), gemm.b_transposed() ? k : n, gemm.b_transposed() ? n : k, alignment);
    require(isWideFloat(gemm.result()->type()), "the result is not FP32, FP16 or BF16");
    checkMatrix("the result", gemm.result(), m, n, alignment);
    if (scaled)
      checkScaling(gemm, m, n, k);
    if (const format::Matrix *bias = gemm.bias()) {
      require(isWideFloat(bias->type()), "the bias is not FP32, FP16 or BF16");
      checkAddress("the bias", bias->data(), format::getBytes(bias->type(), n),
                   format::getBytes(bias->type(), 1));
    }
    if (gemm.alpha())
      checkAddress("alpha", gemm.alpha(), sizeof(float), sizeof(float));
    require(gemm.spare_sms() <= kMostSpareSms, "it spares too many multiprocessors");
    checkAddress("the scratch", gemm.scratch(), gemm.scratch_bytes(), format::kScratchAlignment);
  }

  void checkScaling(const format::Gemm &gemm, int64_t m, int64_t n, int64_t k) const {
    checkScales(*gemm.a(), m, k);
    checkScales(*gemm.b(), n, k);
    const char *target = program.target()->c_str();
    const std::optional<std::string> refusal =
        format::whyCublasRefuses(gemm.a()->scale_mode(), gemm.b()->scale_mode(),
                                 format::parseComputeCapability(target).value_or(0));
    require(!refusal, target, " ", refusal.value_or(""));
    if (!format::hasFp32Blocks(gemm.a()->scale_mode()))
      return;

    constexpr int64_t kRows = format::kBlockGemmRows;
    require(n % kRows == 0, "under FP32 block scales, n is no multiple of ", kRows);
    checkMatrix("a, with its padding,", gemm.a(), (m + kRows - 1) / kRows * kRows, k,
                format::kMatrixAlignment);
    const int64_t resultPitch = format::getBytes(gemm.result()->type(), gemm.result()->pitch());
    require(resultPitch % format::kMatrixAlignment == 0, "the result has an impossible pitch");
    checkAddress("the staging memory", gemm.staging(),
                 format::GemmStaging(m, n, k, resultPitch).end, format::kScratchAlignment);
  }

  void checkAttention(const format::Attention &attention) const {
    const int64_t heads = attention.heads(), kvHeads = attention.kv_heads();
    const int64_t headDim = attention.head_dim(), valueDim = attention.value_dim();
    require(heads > 0 && kvHeads > 0 && heads % kvHeads == 0 && headDim > 0 && valueDim > 0,
            "impossible heads or head sizes");
    require(attention.window_left() >= -1 && attention.window_right() >= -1, "impossible window");
    require(attention.dropout() >= 0 && attention.dropout() < 1, "impossible dropout rate");
    require(attention.query()->type() == DataType::F16 ||
                attention.query()->type() == DataType::BF16,
            "the query is not FP16 or BF16");

    const int64_t batch = getSize(attention.batch());
    const int64_t queries = multiply(batch, getSize(attention.query_length()));
    const int64_t keys = multiply(batch, getSize(attention.key_length()));
    auto check = [&](const char *name, const format::Matrix *matrix, int64_t rows, int64_t count,
                     int64_t size) {
      checkMatrix(name, matrix, rows, multiply(count, size), format::kMatrixAlignment);
      require(matrix->type() == attention.query()->type(), name, " differs from the query in type");
    };
    check("the query", attention.query(), queries, heads, headDim);
    check("the key", attention.key(), keys, kvHeads, headDim);
    check("the value", attention.value(), keys, kvHeads, valueDim);
    check("the output", attention.output(), queries, heads, valueDim);
    const bool backward = attention.output_grad() || attention.query_grad() ||
                          attention.key_grad() || attention.value_grad();
    if (backward) {
      check("the output gradient", attention.output_grad(), queries, heads, valueDim);
      check("the query gradient", attention.query_grad(), queries, heads, headDim);
      check("the key gradient", attention.key_grad(), keys, kvHeads, headDim);
      check("the value gradient", attention.value_grad(), keys, kvHeads, valueDim);
    }
    if (backward || attention.log_sum_exp())
      checkAddress("log_sum_exp", attention.log_sum_exp(), multiply(queries, heads) * 4,
                   format::kMatrixAlignment);
    if (attention.query_lengths() || attention.key_lengths()) {
      checkAddress("query_lengths", attention.query_lengths(), batch * 4, format::kMatrixAlignment);
      checkAddress("key_lengths", attention.key_lengths(), batch * 4, format::kMatrixAlignment);
    }
    if (attention.dropout() > 0 || attention.seed())
      checkAddress("the seed", attention.seed(), 2 * sizeof(int64_t), format::kMatrixAlignment);
    checkAddress("the scratch", attention.scratch(), attention.scratch_bytes(),
                 format::kScratchAlignment);
    require(attention.generic()->size() > 0, "it has no generic kernels");
    for (const format::Launch *launch : *attention.generic())
      checkLaunch(*launch);
  }

  const format::Program &program;
  const Sizes bounds;
  const format::Entry *entry = nullptr;
};

} // namespace

void validateProgram(const format::Program &program) {
  requireAligned(program.sizes());
  Validator(program).checkProgram();
}

} // namespace te::runtime
