#include "te/Runner/DeviceLayout.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using namespace mlir::te::runner;

namespace {

/// The bytes of a quantized tensor's codes.
struct Codes {
  int64_t rows;
  /// Of one row: those that hold codes, and from one row to the next.
  int64_t bytes, pitch;
};

/// Where the entries of a matrix of block scales lie, which has the rows of the stored codes.
struct BlockScales {
  ScaleLayout layout;
  TensorSpec spec;
  bool transposed;

  /// Calls `copy` with the offsets, in bytes, of each entry in the matrix and on the device.
  void forEachEntry(function_ref<void(int64_t, int64_t)> copy) const {
    int64_t width = getByteWidth(spec.type);
    for (int64_t line : llvm::seq(spec.shape[0])) {
      for (int64_t block : llvm::seq(spec.shape[1])) {
        auto [row, column] = transposed ? std::pair(block, line) : std::pair(line, block);
        copy((line * spec.shape[1] + block) * width,
             layout.locate(row * layout.rows, column * layout.columns) * width);
      }
    }
  }
};

} // namespace

static int64_t getLiveRows(Type type, const LiveSizes &sizes) {
  return getElementCount(getLiveShape(getStoredRowShape(type), sizes));
}

static std::optional<Codes> getCodes(const ProgramTensor &tensor, const LiveSizes &sizes) {
  auto type = dyn_cast<QuantizedType>(tensor.entryValue.type);
  if (!type || tensor.part != kCodesPart)
    return std::nullopt;
  int64_t rows = getLiveRows(type, sizes), length = getColumns(type);
  if (type.isTransposed())
    std::swap(rows, length);
  Type format = tensor.storage.elementType;
  return Codes{rows, getPackedBytes(format, length), getPackedBytes(format, tensor.storage.pitch)};
}

static std::optional<BlockScales> getScales(const ProgramTensor &tensor, const LiveSizes &sizes) {
  auto type = dyn_cast<QuantizedType>(tensor.entryValue.type);
  if (!type || type.isPerTensor() || tensor.part != kScalesPart)
    return std::nullopt;
  ScaleLayout layout = getScaleLayout(type, getLiveRows(type, sizes));
  if (layout.perGroup)
    return std::nullopt;
  return BlockScales{layout, getSpec(tensor, sizes), type.isTransposed()};
}

int64_t runner::getStoredBytes(const ProgramTensor &tensor, const LiveSizes &sizes) {
  if (std::optional<Codes> codes = getCodes(tensor, sizes))
    return int64_t(llvm::alignTo(codes->rows, kQuantizedPadding)) * codes->pitch;
  return getPackedBytes(tensor.storage.elementType,
                        getElementCount(getLiveShape(tensor.storage.shape, sizes)));
}

Bytes runner::store(const ProgramTensor &tensor, const LiveSizes &sizes, const Tensor &value) {
  ArrayRef<std::byte> dense = value.getBytes();
  if (std::optional<BlockScales> scales = getScales(tensor, sizes)) {
    Bytes stored(getStoredBytes(tensor, sizes));
    scales->forEachEntry([&](int64_t source, int64_t target) {
      llvm::copy(dense.slice(source, getByteWidth(value.getType())), &stored[target]);
    });
    return stored;
  }
  std::optional<Codes> codes = getCodes(tensor, sizes);
  if (!codes)
    return dense.vec();
  Bytes stored(getStoredBytes(tensor, sizes), kPoison);
  for (int64_t row = 0; row < codes->rows; ++row) {
    std::byte *target = stored.data() + row * codes->pitch;
    std::fill_n(target, llvm::alignTo(codes->bytes, kQuantizedPadding), std::byte{0});
    llvm::copy(dense.slice(row * codes->bytes, codes->bytes), target);
  }
  return stored;
}

Tensor runner::load(const ProgramTensor &tensor, const LiveSizes &sizes,
                    ArrayRef<std::byte> stored) {
  auto [type, shape] = getSpec(tensor, sizes);
  int64_t width = getByteWidth(type);
  Bytes dense(getElementCount(shape) * width);
  if (std::optional<BlockScales> scales = getScales(tensor, sizes))
    scales->forEachEntry([&](int64_t target, int64_t source) {
      llvm::copy(stored.slice(source, width), &dense[target]);
    });
  else if (std::optional<Codes> codes = getCodes(tensor, sizes))
    for (int64_t row = 0; row < codes->rows && codes->bytes > 0; ++row)
      llvm::copy(stored.slice(row * codes->pitch, codes->bytes), &dense[row * codes->bytes]);
  else
    llvm::copy(stored.take_front(dense.size()), dense.begin());
  return {type, shape, std::move(dense)};
}
