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

/// Calls `visit` with the tokens of each tile.
static void forEachTile(HeadRows rows, int64_t tileTokens,
                        llvm::function_ref<void(llvm::iota_range<int64_t>)> visit) {
  for (int64_t end = rows.length; end > 0; end -= tileTokens)
    visit(llvm::seq(std::max<int64_t>(end - tileTokens, 0), end));
}

static void roundToInt8(HeadRows rows, int64_t tileTokens) {
  forEachTile(rows, tileTokens, [&](auto tokens) {
    float amax = kLeastAmax;
    for (int64_t token : tokens) {
      transform(rows[token]);
      amax = raiseAmax(amax, rows[token]);
    }
    for (int64_t token : tokens) {
      for (float &element : rows[token])
        element = float(std::rint(double(element) * (127 / amax))) * (amax / 127);
      transform(rows[token]);
    }
  });
}

void interpreter::roundQueries(HeadRows queries) { roundToInt8(queries, 1); }

void interpreter::roundKeys(HeadRows keys) {
  for (int64_t column = 0; column < keys.size && keys.length > 0; ++column) {
    float sum = 0;
    for (int64_t sample : llvm::seq(kSampledKeys))
      sum += keys[sample * keys.length / kSampledKeys][column];
    for (int64_t token : llvm::seq(keys.length))
      keys[token][column] -= sum / kSampledKeys;
  }
  roundToInt8(keys, kTileKeys);
}

void interpreter::roundValues(HeadRows values) {
  forEachTile(values, kTileKeys, [&](auto tokens) {
    float amax = kLeastAmax;
    for (int64_t token : tokens)
      amax = raiseAmax(amax, values[token]);
    auto scale = float(std::exp2(std::ceil(std::log2(double(amax / 448)))));
    for (int64_t token : tokens)
      roundToE4M3(values[token], scale);
  });
}

float interpreter::roundProbabilities(MutableArrayRef<float> probabilities, int64_t keysAfter) {
  constexpr double kLargestCode = 119.56;
  double sum = 0;
  MutableArrayRef<float> rest = probabilities;
  for (size_t room = kTileKeys - keysAfter % kTileKeys; !rest.empty(); room = kTileKeys) {
    MutableArrayRef<float> tile = rest.take_back(room);
    rest = rest.drop_back(tile.size());
    double largest = raiseAmax(kLeastAmax, tile);
    for (float &probability : tile) {
      double code = std::max(std::rint(kLargestCode + 8 * std::log2(probability / largest)), 0.0);
      // The value of that code of E4M3, as a share of 256.
      double exponent = std::max(std::floor(code / 8), 1.0);
      sum += probability = float(largest * (code - 8 * exponent + 8) * std::exp2(exponent - 18));
    }
  }
  if (sum == 0)
    return 0;
  for (float &probability : probabilities)
    probability /= float(sum);
  return float(std::log(sum));
}
