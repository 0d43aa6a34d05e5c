// The order in which the CTAs of generated attention take their tiles.
//
// Each CTA draws its next tile from a counter, so a multiprocessor that is busy with something else
// holds up no other. Under a causal mask the longest tiles come first.

#pragma once

#include "attention/sequences.cuh"
#include "core/warp.cuh"

namespace te::attention {

// Some queries or keys of one head. Tiles end where their sequence does, so only the one at its
// start can be partial, and under a causal mask that is the cheapest of the queries.
template <class Config>
struct Work {
  Sequence<Config> sequence;
  int head;
  // Counted from the last queries, or from the first keys. It is negative when no work is left.
  int tile;
  // Whether a tile of keys takes its queries from the first on.
  bool rises;
};

constexpr int kWorkBytes = 48;

template <class Config, int TileRows, int Heads, bool OfKeys>
class WorkQueue {
public:
  TE_DEVICE WorkQueue(const Sequences<Config> &sequences, u32 *counter)
      : sequences(sequences), side(OfKeys ? sequences.keys : sequences.queries), counter(counter) {}

  // All lanes of a warp call this, and get the same.
  TE_DEVICE Work<Config> draw() const {
    for (;;) {
      const u32 index = shuffle_bits(lane_index() == 0 ? atomic_increment(counter) : 0, 0);
      if constexpr (Config::kPacked) {
        const int slot = int(index / Heads);
        if (slot >= side.template count_slots<TileRows>())
          return {.tile = -1};
        const int owner = find_owner(slot), first = side.template first_slot<TileRows>(owner);
        // Offsets that fall would otherwise leave out tiles that later ones wait for.
        if ((slot - first) * TileRows < side.span(owner).room && find_owner(first) == owner)
          return {sequences.at(owner), int(index % Heads), slot - first};
      } else {
        const u32 tiles = u32(side.length + TileRows - 1) / TileRows, all = side.batch * Heads;
        if (index >= all * tiles)
          return {.tile = -1};
        const u32 size = section_size(all, tiles), first = index / (size * tiles) * size;
        const u32 inside = index - first * tiles, width = least(size, all - first);
        const u32 head = first + inside % width;
        return {sequences.at(int(head / Heads)), int(head % Heads), int(inside / width),
                may_rise() && inside >= most(cta_count(), width)};
      }
    }
  }

private:
  // Under a causal mask, the first tiles of a section start together and the rest end together.
  // Those share their queries in L2 only if they rise. They must not, where a tile waits for others
  // than the first.
  static TE_DEVICE bool may_rise() {
    if constexpr (OfKeys)
      return Config::kLeft < 0 && Config::kRight >= 0 && !Config::kDeterministic;
    return false;
  }

  TE_DEVICE int find_owner(int slot) const { return side.template owner_of<TileRows>(slot); }

  // The heads are taken in sections, so that what their tiles share stays in L2. For tiles of
  // queries that is all keys and values. Tiles of keys share the queries only if they start at
  // about the same time, and yet two for each CTA are needed to even out their lengths.
  TE_DEVICE u32 section_size(u32 all, u32 tiles) const {
    constexpr u32 kGroup = Config::kHeads / Config::kKvHeads;
    constexpr u32 kCachedKeys = (24 << 20) / (2 * (Config::kKeySize + Config::kValueSize));
    if constexpr (OfKeys) {
      const u32 sections = most((all * tiles + cta_count()) / (2 * cta_count()), 1u);
      return (all + sections - 1) / sections;
    }
    const u32 groups = all / kGroup, fitting = most(kCachedKeys / (sequences.keys.length + 1), 1u);
    const u32 sections = (groups + fitting - 1) / fitting;
    return (groups + sections - 1) / sections * kGroup;
  }

  const Sequences<Config> &sequences;
  const Side<Config> &side;
  u32 *counter;
};

} // namespace te::attention
