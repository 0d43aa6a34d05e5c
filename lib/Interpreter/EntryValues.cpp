// Between the tensors of Memory and the values of a Frame.

#include "Frame.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;

TensorSpec interpreter::getPartSpec(Type type, unsigned part, const LiveSizes &sizes) {
  Storage storage = getStorage(type)[part];
  TensorSpec spec{getDataType(storage.elementType), getLiveShape(storage.shape, sizes)};
  auto quantized = dyn_cast<QuantizedType>(type);
  if (!quantized || quantized.isPerTensor() || part == kAmaxPart ||
      (part == kCodesPart ? !quantized.isFp4() : getScaleLayout(quantized, 0).perGroup))
    return spec;

  int64_t rows = getElementCount(getLiveShape(getStoredRowShape(type), sizes));
  spec.shape = {rows, getColumns(type)};
  if (part == kScalesPart) {
    ScaleLayout layout = getScaleLayout(quantized, rows);
    spec.shape = {llvm::divideCeilSigned(rows, layout.rows),
                  llvm::divideCeilSigned(getColumns(type), layout.columns)};
  }
  if (quantized.isTransposed())
    std::swap(spec.shape[0], spec.shape[1]);
  if (part == kCodesPart)
    return {DataType::U8, {spec.shape[0], getPackedBytes(storage.elementType, spec.shape[1])}};
  return spec;
}

Tensor interpreter::packNibbles(const Tensor &matrix) {
  int64_t rows = matrix.getRows(), columns = matrix.getColumns(), pitch = (columns + 1) / 2;
  Bytes packed(rows * pitch);
  for (int64_t row : llvm::seq(rows))
    for (int64_t column : llvm::seq(columns))
      packed[row * pitch + column / 2] |= matrix.getBytes()[row * columns + column]
                                          << (column % 2 * 4);
  return {DataType::U8, {rows, pitch}, std::move(packed)};
}

Tensor interpreter::unpackNibbles(const Tensor &packed, int64_t columns) {
  int64_t rows = packed.getRows(), pitch = packed.getColumns();
  Bytes codes(rows * columns);
  for (int64_t row : llvm::seq(rows))
    for (int64_t column : llvm::seq(columns))
      codes[row * columns + column] =
          packed.getBytes()[row * pitch + column / 2] >> (column % 2 * 4) & std::byte{0xF};
  return {DataType::F4E2M1, {rows, columns}, std::move(codes)};
}

/// Turns a matrix that lies like the tensor into one that lies like the stored codes, and back.
static Tensor turn(const Tensor &matrix, QuantizedType type) {
  return type.isTransposed() ? matrix.transpose({1, 0}) : matrix;
}

static TensorMap &getHome(const EntryValue &entryValue, Memory &memory) {
  return entryValue.role == Role::Saved ? memory.saved : memory.tensors;
}

llvm::Error interpreter::readArgument(const EntryValue &entryValue, Value argument,
                                      const LiveSizes &sizes, Memory &memory, Frame &frame) {
  SmallVector<Tensor, 3> parts;
  for (unsigned part : llvm::seq(unsigned(getStorage(entryValue.type).size()))) {
    std::string name = getPartName(entryValue, part);
    const TensorMap &home = getHome(entryValue, memory);
    auto found = home.find(name);
    auto [type, shape] = getPartSpec(entryValue.type, part, sizes);
    if (found == home.end() || found->second.getType() != type ||
        found->second.getShape() != ArrayRef<int64_t>(shape))
      return llvm::createStringError("'" + name + "' has no value of type " +
                                     describe(type, shape));
    parts.push_back(found->second);
  }
  auto type = dyn_cast<QuantizedType>(entryValue.type);
  if (!type) {
    frame.set(argument, parts.front());
    return llvm::Error::success();
  }

  Extents shape = frame.getShape(argument);
  int64_t lines = getElementCount(ArrayRef(shape).drop_back()), length = shape.back();
  if (type.isTransposed())
    std::swap(lines, length);
  Tensor codes = type.isFp4() ? unpackNibbles(parts[kCodesPart], length)
                              : parts[kCodesPart].reshape({lines, length});
  Scales scales;
  if (type.isPerTensor() || type.isFp4())
    scales.whole = parts.back().toFloats();
  if (!type.isPerTensor())
    scales.blocks = turn(parts[kScalesPart], type);
  frame.set(argument, turn(codes, type).reshape(shape), scales);
  return llvm::Error::success();
}

void interpreter::writeResult(const EntryValue &entryValue, Value result, const Frame &frame,
                              Memory &memory) {
  auto write = [&](unsigned part, const Tensor &tensor) {
    getHome(entryValue, memory).insert_or_assign(getPartName(entryValue, part), tensor);
  };
  Tensor tensor = frame.get(result);
  auto type = dyn_cast<QuantizedType>(entryValue.type);
  if (!type)
    return write(0, tensor);

  Extents stored(tensor.getShape());
  if (type.isTransposed())
    std::rotate(stored.begin(), stored.end() - 1, stored.end());
  Tensor codes = turn(tensor.reshape({tensor.getRows(), tensor.getColumns()}), type);
  write(kCodesPart, type.isFp4() ? packNibbles(codes) : codes.reshape(stored));
  Scales scales = frame.getScales(result);
  Tensor whole = Tensor::fromFloats(DataType::F32, {std::ssize(scales.whole)}, scales.whole);
  write(kScalesPart, scales.blocks ? turn(*scales.blocks, type) : whole);
  if (type.isFp4())
    write(kAmaxPart, whole);
}
