#include "runtime/core/GemmSteps.h"
#include "runtime/format/Libraries.h"

#include <algorithm>

namespace te::runtime {

using format::Address;
using format::ScaleMode;

static Address advance(Address address, int64_t bytes) {
  return {address.buffer(), address.offset() + bytes};
}

static int64_t getPitchBytes(const format::Matrix &matrix) {
  return format::getBytes(matrix.type(), matrix.pitch());
}

GemmSteps::GemmSteps(const format::Gemm &gemm, const Sizes &sizes) : gemm(gemm), sizes(sizes) {
  const int64_t m = sizes[gemm.m()], n = sizes[gemm.n()];
  const int64_t k = format::padCodes(gemm.a()->type(), sizes[gemm.k()]);
  const bool isStaged = format::hasFp32Blocks(gemm.a()->scale_mode());
  const int64_t resultPitch = getPitchBytes(*gemm.result());
  const format::GemmStaging layout(m, n, k, resultPitch);
  const Address staging = isStaged ? *gemm.staging() : Address();

  GemmCall call{.command = &gemm, .n = n, .k = k, .b = *gemm.b()->data()};
  call.bScale = placeScales(*gemm.b(), 0, n, advance(staging, layout.bScales));
  call.result = *gemm.result()->data();
  const int64_t lastRows = isStaged ? m % format::kBlockGemmRows : 0;
  const int64_t wholeRows = m - lastRows;
  if (wholeRows > 0)
    addRows(call, 0, wholeRows, advance(staging, layout.aScales));
  if (lastRows == 0)
    return;

  call.result = advance(staging, layout.lastRows);
  addRows(call, wholeRows, format::kBlockGemmRows, advance(staging, layout.aScales));
  steps[count++] = RowCopy{.from = call.result,
                           .fromPitch = resultPitch,
                           .to = advance(*gemm.result()->data(), wholeRows * resultPitch),
                           .toPitch = resultPitch,
                           .rows = lastRows,
                           .rowBytes = format::getBytes(gemm.result()->type(), n)};
}

void GemmSteps::addRows(GemmCall call, int64_t firstRow, int64_t rows, Address scaleStaging) {
  call.firstRow = firstRow;
  call.m = rows;
  call.a = advance(*gemm.a()->data(), firstRow * getPitchBytes(*gemm.a()));
  call.aScale = placeScales(*gemm.a(), firstRow, rows, scaleStaging);
  steps[count++] = call;
}

std::optional<Address> GemmSteps::placeScales(const format::Matrix &matrix, int64_t firstRow,
                                              int64_t rows, Address staging) {
  if (!matrix.scale_inv())
    return std::nullopt;
  const ScaleMode mode = matrix.scale_mode();
  if (mode == ScaleMode::Tensor)
    return *matrix.scale_inv();

  const int64_t k = sizes[gemm.k()], entryBytes = format::getScaleEntryBytes(mode);
  const Address start = advance(*matrix.scale_inv(), sizes[matrix.scale_offset()] * entryBytes);
  if (mode != ScaleMode::Vector128) {
    const int64_t wholeTiles = firstRow - firstRow % format::kScaleTileRows;
    return advance(start, format::countScales(mode, wholeTiles, k) * entryBytes);
  }

  const int64_t first = sizes[matrix.scale_offset()] + firstRow;
  const int64_t pitch = sizes[matrix.scale_pitch()];
  if (first == 0 && pitch == rows)
    return start;
  // The scales of rows that are only padding may be anything.
  steps[count++] = RowCopy{.from = advance(start, firstRow * entryBytes),
                           .fromPitch = pitch * entryBytes,
                           .to = staging,
                           .toPitch = rows * entryBytes,
                           .rows = format::countScales(mode, 1, k),
                           .rowBytes = std::min(rows, pitch - first) * entryBytes};
  return staging;
}

} // namespace te::runtime
