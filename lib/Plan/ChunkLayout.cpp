#include "ChunkLayout.h"

#include "dialects/te/Ranks.h"

using namespace mlir;
using namespace mlir::te;

static int64_t getValue(AffineExpr constant) {
  return cast<AffineConstantExpr>(constant).getValue();
}

static ChunkLayout getOneRun(int64_t length, const Storage &own) {
  return {.length = length, .step = length, .ownBytes = own.bytes};
}

static ChunkLayout arrangeCodes(QuantizedType whole, QuantizedType chunk) {
  Storage all = getStorage(whole)[kCodesPart], own = getStorage(chunk)[kCodesPart];
  auto getBytes = [&](int64_t codes) { return getPackedBytes(own.elementType, codes); };
  if (!whole.isTransposed())
    return getOneRun(getBytes(getMaxRows(chunk) * own.pitch), own);
  return {.lines = getColumns(whole),
          .length = getBytes(getMaxRows(chunk)),
          .step = getBytes(getMaxRows(chunk)),
          .wholePitch = getBytes(all.pitch),
          .ownPitch = getBytes(own.pitch),
          .ownBytes = own.bytes,
          .padsWhole = all.pitch != getMaxRows(whole),
          .padsOwn = own.pitch != getMaxRows(chunk)};
}

static ChunkLayout arrangeScales(QuantizedType whole, QuantizedType chunk) {
  Storage own = getStorage(chunk)[kScalesPart];
  if (whole.getSwizzled())
    return getOneRun(own.bytes, own);
  ScaleLayout all = getScaleLayout(whole, getMaxRows(whole));
  int64_t width = getElementBytes(own.elementType);
  int64_t length = getMaxRows(chunk) / all.rows * getValue(all.rowStride) * width;
  ChunkLayout layout = getOneRun(length, own);
  if (getValue(all.rowStride) == 1) {
    layout.lines = llvm::divideCeilSigned(getColumns(whole), all.columns);
    layout.wholePitch = getValue(all.columnStride) * width;
    layout.ownPitch = getValue(getScaleLayout(chunk, getMaxRows(chunk)).columnStride) * width;
  }
  return layout;
}

SmallVector<ChunkLayout, 2> te::getChunkLayouts(Type whole, int64_t ranks) {
  Type chunk = getChunkType(whole, ranks);
  SmallVector<Storage, 2> own = getStorage(chunk);
  auto quantized = dyn_cast<QuantizedType>(whole);
  if (!quantized)
    return {getOneRun(own.front().bytes, own.front())};

  ChunkLayout shared = {.length = sizeof(float), .step = 0, .ownBytes = sizeof(float)};
  SmallVector<ChunkLayout, 2> layouts(own.size(), shared);
  layouts[kCodesPart] = arrangeCodes(quantized, cast<QuantizedType>(chunk));
  if (!quantized.isPerTensor())
    layouts[kScalesPart] = arrangeScales(quantized, cast<QuantizedType>(chunk));
  return layouts;
}
