#include "runtime/format/Format.h"

#include "te/runtime.h"

#include <algorithm>
#include <numeric>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace te::format {

uint64_t computeChecksum(std::span<const uint8_t> program) {
  return XXH3_64bits(program.data(), program.size());
}

std::vector<uint8_t> sealArtifact(std::span<const uint8_t> program) {
  flatbuffers::FlatBufferBuilder builder;
  builder.ForceVectorAlignment(program.size(), 1, alignof(int64_t));
  auto bytes = builder.CreateVector(program.data(), program.size());
  FinishArtifactBuffer(builder, CreateArtifact(builder, kVersion, computeChecksum(program), bytes));
  return {builder.GetBufferPointer(), builder.GetBufferPointer() + builder.GetSize()};
}

int64_t getBytes(DataType type, int64_t elements) {
  switch (type) {
  case DataType::F4E2M1:
    return (elements + 1) / 2;
  case DataType::F8E4M3:
  case DataType::F8E5M2:
  case DataType::F8E8M0:
  case DataType::Bool:
    return elements;
  case DataType::F16:
  case DataType::BF16:
    return 2 * elements;
  case DataType::F32:
  case DataType::I32:
    return 4 * elements;
  case DataType::I64:
    return 8 * elements;
  }
  return 0;
}

int64_t countUsedBytes(const Transfer &transfer, std::span<const int32_t> counts) {
  if (transfer.row_bytes() == 0)
    return transfer.bytes();
  int64_t rows = 0;
  for (const int32_t count : counts)
    rows += std::max(count, 0);
  return std::min(rows, transfer.bytes() / transfer.row_bytes()) * transfer.row_bytes();
}

int64_t getAlignment(const Entry &entry, const Address &address) {
  const Buffer &buffer = *entry.buffers()->Get(address.buffer());
  if (buffer.space() == Space::Piece) {
    const Piece &piece = *entry.pieces()->Get(buffer.place());
    return std::gcd(getAlignment(entry, {piece.buffer(), address.offset()}), piece.step());
  }
  if (buffer.space() == Space::Tensor)
    return std::gcd(int64_t{TE_TENSOR_ALIGNMENT}, address.offset());
  return std::gcd(int64_t{TE_ARENA_ALIGNMENT}, buffer.place() + address.offset());
}

} // namespace te::format
