#include "Timing.h"

#include "dialects/te/Ranks.h"
#include "dialects/te/Storage.h"
#include "te/Target/Speeds.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::shard;
using namespace mlir::te::speeds;
using llvm::divideCeilSigned;

constexpr int64_t kTile = 128;

bool shard::isProduct(Operation *op) {
  return isa<GemmOpInterface, AttentionOp, AttentionGradOp>(op);
}

bool shard::isWeightGradient(Operation *op) {
  auto gemm = dyn_cast<GemmOpInterface>(op);
  return gemm && gemm.getRole() == GemmRole::Wgrad;
}

StringAttr shard::getLayer(Operation *product) {
  auto gemm = dyn_cast<GemmOpInterface>(product);
  return gemm ? gemm.getLayerAttr() : nullptr;
}

static double getElements(Type type) { return double(getMaxElements(getShape(type))); }

static double getBytes(Type type) {
  return double(llvm::sum_of(llvm::map_range(getStorage(type), std::mem_fn(&Storage::bytes))));
}

template <class Op>
static double timeAttention(Op op, int products) {
  double pairs =
      getElements(op.getQuery().getType()) * double(getShape(op.getKey().getType())[1].bound);
  double flops = 2 * products * pairs / (op.getConfig().getCausal() ? 2 : 1);
  return flops / (kFlops * kMultiprocessors) + kLaunch;
}

double Timing::compute(Operation *product, int64_t chunks) const {
  if (auto attention = dyn_cast<AttentionOp>(product))
    return timeAttention(attention, /*products=*/2);
  if (auto attention = dyn_cast<AttentionGradOp>(product))
    return timeAttention(attention, /*products=*/5);

  Type lhs = product->getOperand(0).getType(), result = product->getResult(0).getType();
  int64_t rows = getMaxRows(result);
  double depth = getElements(lhs) / double(rows);
  // Codes with 8-bit scales are multiplied in BF16.
  auto codes = dyn_cast<QuantizedType>(lhs);
  double rate = codes && codes.getScaleType().isF32() ? 2 * kFlops : kFlops;
  int64_t tiles =
      divideCeilSigned(rows / chunks, kTile) * divideCeilSigned(getColumns(result), kTile);
  int64_t busy = std::max<int64_t>(kMultiprocessors - (chunks > 1 ? spareMultiprocessors : 0), 1);
  return double(divideCeilSigned(tiles, busy)) * 2 * kTile * kTile * depth / rate + kLaunch;
}

double Timing::getSlowdown() const {
  return double(spareMultiprocessors) /
         double(std::max<int64_t>(kMultiprocessors - spareMultiprocessors, 1));
}

double Timing::transfer(Operation *collective) const {
  auto ranks = double(getRanks(collective).getSize());
  double bytes = llvm::sum_of(llvm::map_range(collective->getOperandTypes(), getBytes));
  auto hop = [&](double sent) { return latency + sent / (gigabytesPerSecond * 1e3); };
  if (isa<RingExchangeOp>(collective))
    return hop(bytes);
  // Its rows are taken to fill one chunk.
  if (isa<AllToAllVOp>(collective))
    bytes /= ranks;
  double hops = (ranks - 1) * (isa<AllReduceOp>(collective) ? 2 : 1);
  return hops * hop(isa<AllGatherOp>(collective) ? bytes : bytes / ranks);
}

double Timing::stream(Type type) { return getBytes(type) / kBytes; }
