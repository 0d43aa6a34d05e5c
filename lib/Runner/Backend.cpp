#include "te/Runner/Backend.h"

#include <chrono>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using namespace mlir::te::runner;

llvm::Expected<double> Backend::measure(function_ref<llvm::Error()> work) {
  auto start = std::chrono::steady_clock::now();
  if (llvm::Error error = work())
    return error;
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

namespace {

/// The matrix of one-byte codes that a quantized tensor stores.
struct Codes {
  int64_t rows;
  int64_t columns;
};

} // namespace

/// Nothing but codes is padded.
static std::optional<Codes> getCodes(const ProgramTensor &tensor, const LiveSizes &sizes) {
  auto type = dyn_cast<QuantizedType>(tensor.port.type);
  if (!type || tensor.part != 0)
    return std::nullopt;
  Extents shape = getLiveShape(getShape(type), sizes);
  int64_t rows = getElementCount(ArrayRef(shape).drop_back());
  return type.isColumnwise() ? Codes{shape.back(), rows} : Codes{rows, shape.back()};
}

int64_t runner::getStoredBytes(const ProgramTensor &tensor, const LiveSizes &sizes) {
  if (std::optional<Codes> codes = getCodes(tensor, sizes))
    return int64_t(llvm::alignTo(codes->rows, kQuantizedPadding)) * tensor.storage.pitch;
  return getElementCount(getLiveShape(tensor.storage.shape, sizes)) *
         getElementBytes(tensor.storage.elementType);
}

Bytes runner::store(const ProgramTensor &tensor, const LiveSizes &sizes, const Tensor &value) {
  std::optional<Codes> codes = getCodes(tensor, sizes);
  if (!codes)
    return value.getBytes().vec();
  Bytes stored(getStoredBytes(tensor, sizes), kPoison);
  for (int64_t row = 0; row < codes->rows; ++row) {
    std::byte *target = stored.data() + row * tensor.storage.pitch;
    std::fill_n(target, llvm::alignTo(codes->columns, kQuantizedPadding), std::byte{0});
    llvm::copy(value.getBytes().slice(row * codes->columns, codes->columns), target);
  }
  return stored;
}

Tensor runner::load(const ProgramTensor &tensor, const LiveSizes &sizes,
                    ArrayRef<std::byte> stored) {
  DataType type = getDataType(tensor.storage.elementType);
  Extents shape = getLiveShape(tensor.storage.shape, sizes);
  std::optional<Codes> codes = getCodes(tensor, sizes);
  if (!codes)
    return {type, shape, stored.take_front(getStoredBytes(tensor, sizes)).vec()};
  Bytes dense;
  for (int64_t row = 0; row < codes->rows && codes->columns > 0; ++row)
    llvm::append_range(dense, stored.slice(row * tensor.storage.pitch, codes->columns));
  return {type, shape, std::move(dense)};
}
