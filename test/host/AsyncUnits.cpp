// Hopper's asynchronous units: barriers, TMA and the tensor cores. Each does its work as late as it
// may, and leaves NaNs in its target until then, so that a missing wait spoils the results.

#include "AsyncUnits.h"

#include "Simulator.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <utility>
#include <vector>

using namespace te::host;

namespace {

constexpr unsigned kRowBytes = 128;
/// What one product takes of each row.
using Bytes = std::array<unsigned char, 32>;
using Terms = std::array<float, sizeof(Bytes)>;

struct Barrier {
  unsigned arrivals = 0, missing = 0, phase = 0;
  long long bytes = 0;
  std::vector<std::function<void()>> copies;
};

struct NamedBarrier {
  int arrived = 0;
  unsigned round = 0;
};

struct State {
  std::map<unsigned, Barrier> barriers;
  std::array<NamedBarrier, 16> named;
  /// By thread. The last group of products is still open.
  std::map<int, std::deque<std::vector<Product>>> products;
  std::map<int, std::vector<std::function<void()>>> additions;
};

State state;
unsigned long long events = 0;

/// The 128-byte swizzle works on the bits of an address.
unsigned char *locate(unsigned address) {
  if (address >= getSharedBytes())
    fail("an asynchronous unit leaves shared memory");
  return getSharedMemory() + (address ^ (address >> 3 & 0x70));
}

Barrier &getBarrier(unsigned address) {
  auto found = state.barriers.find(address);
  if (found == state.barriers.end())
    fail("a barrier is used that has not been initialized");
  return found->second;
}

void endPhaseIfComplete(Barrier &barrier) {
  ++events;
  if (barrier.missing > 0 || barrier.bytes != 0)
    return;
  barrier.missing = barrier.arrivals;
  ++barrier.phase;
}

int countTerms(Format format) { return format == Format::F16 || format == Format::BF16 ? 16 : 32; }

float decodeE4M3(unsigned code) {
  // Read as FP16, the fields are right but for the bias.
  return (code & 0x7F) == 0x7F ? NAN : decodeF16((code & 0x80) << 8 | (code & 0x7F) << 7) * 256;
}

Terms decode(Format format, const Bytes &bytes) {
  Terms terms{};
  auto halves = std::bit_cast<std::array<unsigned short, 16>>(bytes);
  for (int term = 0; term < countTerms(format); ++term)
    terms[term] = format == Format::S8     ? float(static_cast<signed char>(bytes[term]))
                  : format == Format::E4M3 ? decodeE4M3(bytes[term])
                  : format == Format::F16  ? decodeF16(halves[term])
                                           : std::bit_cast<float>(unsigned(halves[term]) << 16);
  return terms;
}

/// One row of an operand in shared memory. Only 16-bit operands are transposed.
Bytes readRow(const Product::Operand &operand, unsigned row) {
  auto field = [&](int first) { return unsigned(operand.descriptor >> first & 0x3FFF) << 4; };
  unsigned start = field(0), leading = field(16), stride = field(32);
  Bytes bytes{};
  for (size_t half = 0; half < bytes.size() / 2; ++half) {
    unsigned offset = operand.transposed ? row / 64 * leading + row % 64 * 2 + half / 8 * stride +
                                               half % 8 * kRowBytes
                                         : row / 8 * stride + row % 8 * kRowBytes + half * 2;
    std::memcpy(&bytes[2 * half], locate(start + offset), 2);
  }
  return bytes;
}

/// This thread's two rows, and two of each eight columns.
void multiply(const Product &product) {
  const unsigned thread = getThreadIndex(), lane = thread % kWarpSize;
  std::array<Terms, 2> left{};
  for (unsigned row : {0, 1})
    left[row] = decode(product.format,
                       product.hasPairs
                           ? std::bit_cast<Bytes>(product.pairs[row])
                           : readRow(product.a, thread / kWarpSize % 4 * 16 + 8 * row + lane / 4));
  for (int index = 0; index < product.columns / 4; ++index) {
    Terms right =
        decode(product.format, readRow(product.b, index / 2 * 8 + lane % 4 * 2 + index % 2));
    for (int row : {0, 1}) {
      float &sum = product.acc[index / 2 * 4 + 2 * row + index % 2];
      float added = dot(left[row].data(), right.data(), countTerms(product.format));
      sum = product.format == Format::S8
                ? std::bit_cast<float>((product.adds ? std::bit_cast<int>(sum) : 0) + int(added))
                : (product.adds ? sum : 0) + added;
    }
  }
}

} // namespace

void te::host::resetAsyncUnits() { state = {}; }
unsigned long long te::host::countEvents() { return events; }

void te::host::initializeBarrier(unsigned address, unsigned arrivals) {
  state.barriers[address] = {.arrivals = arrivals, .missing = arrivals};
}

void te::host::arrive(unsigned address, unsigned bytes) {
  Barrier &barrier = getBarrier(address);
  if (barrier.missing-- == 0)
    fail("a barrier gets more arrivals than it expects");
  barrier.bytes += bytes;
  endPhaseIfComplete(barrier);
}

bool te::host::hasPhaseEnded(unsigned address, unsigned parity) {
  Barrier &barrier = getBarrier(address);
  if (barrier.phase % 2 == parity && barrier.missing == 0 && !barrier.copies.empty()) {
    for (const auto &copy : std::exchange(barrier.copies, {}))
      copy();
    endPhaseIfComplete(barrier);
  }
  return barrier.phase % 2 != parity;
}

unsigned te::host::arriveAtNamed(int number, int threads) {
  NamedBarrier &barrier = state.named.at(number);
  ++events;
  if (++barrier.arrived < threads)
    return barrier.round;
  barrier.arrived = 0;
  return barrier.round++;
}

unsigned te::host::getRound(int number) { return state.named.at(number).round; }

void te::host::copyBox(unsigned target, const TensorMap &map, int byte, int row, int layer,
                       unsigned barrier) {
  if (target % 1024 != 0 || byte % 16 != 0 || !map.sliding || byte + kRowBytes > map.rowBytes ||
      layer < 0 || layer + row + map.boxRows > map.rows)
    fail("a box is misaligned, or lies outside its sliding map");
  auto forEachVector = [=](auto visit) {
    for (unsigned place = 0; place < map.boxRows * kRowBytes; place += 16)
      visit(locate(target + place), row + int(place / kRowBytes), byte + place % kRowBytes);
  };
  forEachVector([](unsigned char *vector, int, unsigned) { std::memset(vector, 0xFF, 16); });
  getBarrier(barrier).copies.emplace_back([=] {
    forEachVector([&](unsigned char *vector, int own, unsigned column) {
      if (own < 0 || own >= map.boxRows)
        std::memset(vector, 0, 16);
      else
        std::memcpy(vector, map.data + (layer + own) * map.pitch + column, 16);
    });
    getBarrier(barrier).bytes -= map.boxRows * kRowBytes;
  });
}

void te::host::copyBytes(unsigned target, const void *source, unsigned bytes, unsigned barrier) {
  if ((target | bytes | reinterpret_cast<uintptr_t>(source)) % 16 != 0 ||
      target + bytes > getSharedBytes())
    fail("a bulk copy is misaligned, or leaves shared memory");
  std::memset(getSharedMemory() + target, 0xFF, bytes);
  getBarrier(barrier).copies.emplace_back([=] {
    std::memcpy(getSharedMemory() + target, source, bytes);
    getBarrier(barrier).bytes -= bytes;
  });
}

void te::host::writeBox(const TensorMap &map, int column, int row, unsigned source, bool adds) {
  if (source % 1024 != 0 || !map.floats || row < 0 || row + map.boxRows > map.rows)
    fail("a box to be written is misaligned, or lies outside its map");
  state.additions[getThreadIndex()].emplace_back([=] {
    for (unsigned place = 0; place < map.boxRows * kRowBytes; place += sizeof(float)) {
      auto *target = reinterpret_cast<float *>(map.data + (row + place / kRowBytes) * map.pitch +
                                               place % kRowBytes);
      float value = *reinterpret_cast<const float *>(locate(source + place));
      target[column] = adds ? target[column] + value : value;
    }
  });
}

void te::host::completeAdditions() {
  for (const auto &addition : std::exchange(state.additions[getThreadIndex()], {}))
    addition();
}

void te::host::startProduct(const Product &product) {
  auto &groups = state.products[getThreadIndex()];
  if (groups.empty())
    groups.emplace_back();
  groups.back().push_back(product);
  if (!product.adds)
    std::fill_n(product.acc, product.columns / 2, NAN);
}

void te::host::commitProducts() { state.products[getThreadIndex()].emplace_back(); }

void te::host::completeProducts(int stillPending) {
  auto &groups = state.products[getThreadIndex()];
  for (; std::ssize(groups) > stillPending + 1; groups.pop_front())
    for (const Product &product : groups.front())
      multiply(product);
}
