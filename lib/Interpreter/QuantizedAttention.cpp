#include "QuantizedAttention.h"

#include "te/Interpreter/Tensor.h"
#include "llvm/ADT/Sequence.h"

#include <cmath>

using namespace mlir::te;
using namespace mlir::te::interpreter;
using llvm::MutableArrayRef;

static constexpr int64_t kTileKeys = 128, kSampledKeys = 64, kHadamardColumns = 64;
/// Keeps every scale positive.
static constexpr float kLeastAmax = 0x1p-100f;

/// It is its own inverse.
static void transform(MutableArrayRef<float> row) {
  for (int64_t distance = 1; distance < kHadamardColumns; distance *= 2)
    for (int64_t column : llvm::seq(std::ssize(row)))
      if (!(column & distance))
        row[column + distance] = std::exchange(row[column], row[column] + row[column + distance]) -
                                 row[column + distance];
  for (float &element : row)
    element /= 8;
}

static float raiseAmax(float amax, llvm::ArrayRef<float> values) {
  for (float value : values)
    amax = std::max(amax, std::fabs(value));
  return amax;
}

void interpreter::roundTo(DataType type, MutableArrayRef<float> values) {
  llvm::copy(Tensor::fromFloats(type, {std::ssize(values)}, values).toFloats(), values.begin());
}

static void roundToE4M3(MutableArrayRef<float> values, float scale) {
  for (float &value : values)
    value /= scale;
  roundTo(DataType::F8E4M3, values);
  for (float &value : values)
    value *= scale;
}

void interpreter::roundQueries(HeadRows queries) {
  for (int64_t token : llvm::seq(queries.length)) {
    MutableArrayRef<float> row = queries[token];
    transform(row);
    float amax = raiseAmax(kLeastAmax, row);
    for (float &element : row)
      element = float(std::rint(double(element) * (127 / amax))) * (amax / 127);
    transform(row);
  }
}

void interpreter::roundKeys(HeadRows keys) {
  for (int64_t column = 0; column < keys.size && keys.length > 0; ++column) {
    float sum = 0;
    for (int64_t sample : llvm::seq(kSampledKeys))
      sum += keys[sample * keys.length / kSampledKeys][column];
    for (int64_t token : llvm::seq(keys.length))
      keys[token][column] -= sum / kSampledKeys;
  }
  roundQueries(keys);
}

void interpreter::roundValues(HeadRows values) {
  for (int64_t end = values.length; end > 0; end -= kTileKeys) {
    auto tokens = llvm::seq(std::max<int64_t>(end - kTileKeys, 0), end);
    float amax = kLeastAmax;
    for (int64_t token : tokens)
      amax = raiseAmax(amax, values[token]);
    auto scale = float(std::exp2(std::ceil(std::log2(double(amax / 448)))));
    for (int64_t token : tokens)
      roundToE4M3(values[token], scale);
  }
}

void interpreter::roundProbabilities(MutableArrayRef<float> probabilities, int64_t keysAfter) {
  for (size_t room = kTileKeys - keysAfter % kTileKeys; !probabilities.empty(); room = kTileKeys) {
    MutableArrayRef<float> tile = probabilities.take_back(room);
    roundToE4M3(tile, raiseAmax(kLeastAmax, tile) / 256);
    probabilities = probabilities.drop_back(tile.size());
  }
}
