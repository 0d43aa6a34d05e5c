// te_kernel.rehearse: a first pass of a kernel, which finds the amaxes for its cold slots.
//
// A warm kernel only loads its scales. In a cold one the CTAs that happen to be running draw all
// of the grid's CTA numbers from a counter. So none ever waits for a CTA that has yet to start,
// and the card may be shared with anything.

#pragma once

#include "core/math.cuh"
#include "tile/groups.cuh"

namespace te {

// The start of a rehearsal's buffer, which holds anything when the kernel starts.
struct alignas(16) Progress {
  // One of these only while a kernel's CTAs arrive, so that no launch has to clear the buffer.
  static constexpr u64 kClearing = 0x7FB1C0DEFFA59E37ull, kCleared = 0x7FB1C0DEFFA59E38ull;

  u64 phase;
  u32 arrived, drawn, done;
};
static_assert(sizeof(Progress) == 8 * sizeof(float), "the compiler puts the amaxes at element 8");

// The slots of one cast: one for each group. `newest` is null if the history has no such entry.
template <int Count, i64 HistoryPitch, class Groups>
struct Slots {
  // What can be told without the history. Experts can go without tokens for a whole run, and must
  // not send every CTA through `arrive`. So each CTA that finds one clears those amaxes itself.
  TE_DEVICE bool may_need_rehearsal() const {
    auto may_be_cold = [&](int slot) { return math::is_cold(scales[slot], 0); };
    if constexpr (Count == 1)
      return may_be_cold(0);
    if (!any(may_be_cold))
      return false;
    TE_NO_UNROLL
    for (int slot = thread_index(); slot < Count && thread_index() < kWarp; slot += kWarp)
      if (!has_rows(slot))
        amax(slot) = 0;
    sync_cta();
    return any([&](int slot) { return may_be_cold(slot) & has_rows(slot); });
  }

  TE_DEVICE bool is_cold() const {
    return any([&](int slot) { return is_cold(slot); });
  }

  TE_DEVICE bool has_cold_rows() const {
    return any([&](int slot) { return is_cold(slot) && has_rows(slot); });
  }

  TE_DEVICE Progress *progress() const { return reinterpret_cast<Progress *>(buffer); }

  TE_DEVICE void clear_amaxes() const {
    TE_NO_UNROLL
    for (int slot = 0; slot < Count; ++slot)
      amax(slot) = 0;
  }

  const float *scales, *newest;
  float *buffer;
  Groups groups;

private:
  TE_DEVICE float &amax(int slot) const { return buffer[sizeof(Progress) / sizeof(float) + slot]; }
  TE_DEVICE bool has_rows(int slot) const { return groups.group(slot).rows > 0; }

  TE_DEVICE bool is_cold(int slot) const {
    return math::is_cold(scales[slot], newest ? newest[slot * HistoryPitch] : 0);
  }

  // Each warp finds the answer for itself.
  template <class Test>
  static TE_DEVICE bool any(Test test) {
    if constexpr (Count == 1)
      return test(0);
    bool found = false;
    TE_UNROLL_BY(4)
    for (int first = 0; first < Count; first += kWarp)
      if (const int slot = first + int(u32(thread_index()) % kWarp);
          Count % kWarp == 0 || slot < Count)
        found |= test(slot);
    return ballot(found) != 0;
  }
};

template <int Count, i64 HistoryPitch, class Groups>
TE_DEVICE auto slots(const float *scales, const float *newest, float *buffer, Groups groups) {
  return Slots<Count, HistoryPitch, Groups>{scales, newest, buffer, groups};
}

// Only a slot that may be cold loads its history and its amax, which would delay a warm kernel.
template <class Scale, class Otherwise>
TE_DEVICE Fragment<1, 1> scale_if_warm(const Scale &scale, Otherwise otherwise) {
  const float given = scale.at(0, 0);
  return constant(__builtin_expect(math::is_cold(given, 0), false) ? otherwise().at(0, 0) : given);
}

// The first CTA to arrive clears the counters and amaxes, and the last resets the phase.
template <class... Casts>
TE_DEVICE void arrive(Progress *progress, const Casts &...casts) {
  for (u64 phase; (phase = load_coherent(&progress->phase)) != Progress::kCleared;) {
    if (phase == Progress::kClearing ||
        !atomic_replace(&progress->phase, phase, Progress::kClearing))
      continue;
    progress->arrived = progress->drawn = progress->done = 0;
    (casts.clear_amaxes(), ...);
    fence_device();
    atomic_replace(&progress->phase, Progress::kClearing, Progress::kCleared);
  }
  fence_device();
  if (atomic_increment(&progress->arrived) + 1 == cta_count())
    atomic_replace(&progress->phase, Progress::kCleared, 0);
}

// Whether any slot is cold. If so, thread 0, which raises the CTA's amaxes, has seen them
// cleared.
template <class First, class... Others>
TE_DEVICE bool clear_if_cold(const First &first, const Others &...others) {
  if (!(first.is_cold() || ... || others.is_cold()))
    return false;
  if (thread_index() == 0)
    arrive(first.progress(), first, others...);
  return true;
}

// For a launch that does nothing but rehearse: whether it has to go on.
template <class... Casts>
TE_DEVICE bool start_rehearsal(const Casts &...casts) {
  return clear_if_cold(casts...) && (casts.has_cold_rows() || ...);
}

// If a slot is cold, returns once `body` has run somewhere for each CTA of the grid.
template <class Body, class First, class... Others>
TE_DEVICE void rehearse(Body body, const First &first, const Others &...others) {
  if (!clear_if_cold(first, others...))
    return;
  if ((first.has_cold_rows() || ... || others.has_cold_rows())) {
    Progress *progress = first.progress();
    u32 *drawn = reinterpret_cast<u32 *>(shared_memory());
    TE_NO_UNROLL
    while (true) {
      if (thread_index() == 0)
        *drawn = atomic_increment(&progress->drawn);
      sync_cta();
      const u32 cta = *drawn;
      sync_cta();
      if (cta >= cta_count())
        break;
      body(cta);
      sync_cta();
      if (thread_index() == 0) {
        fence_device();
        atomic_increment(&progress->done);
      }
    }
    if (thread_index() == 0) {
      while (load_coherent(&progress->done) != cta_count())
        ;
      fence_device();
    }
  }
  sync_cta();
}

// Runs `body` for this CTA, after any rehearsal. `body` asks for its first data, and only then
// returns if it is told that it has to wait. So a warm CTA loads those and its scales at once.
template <class Rehearsal, class Body, class... Casts>
TE_DEVICE void with_rehearsal(Rehearsal rehearsal, Body body, const Casts &...casts) {
  bool is_due = (casts.may_need_rehearsal() | ...);
  TE_NO_UNROLL
  while (true) {
    body(cta_index(), __builtin_expect(is_due, false));
    if (__builtin_expect(!is_due, true))
      return;
    await_batches<0>();
    sync_cta();
    rehearse(rehearsal, casts...);
    is_due = false;
  }
}

} // namespace te
