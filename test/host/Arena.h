// An arena of device memory, fenced for AddressSanitizer.

#ifndef TE_TEST_HOST_ARENA_H
#define TE_TEST_HOST_ARENA_H

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

namespace te::host {

using Span = std::span<std::byte>;

void fillWithNans(Span span);

/// It starts as NaNs, and the sanitizer reports any access to a part that is not open.
class Arena {
public:
  explicit Arena(size_t size);

  Span getBytes() const { return {bytes.get(), size}; }

  /// Does nothing to memory of others.
  void open(Span part);
  void closeAll();
  /// Fills all of it with NaNs again.
  void spoil();

private:
  size_t size;
  std::unique_ptr<std::byte, void (*)(std::byte *)> bytes;
  std::vector<Span> opened;
};

} // namespace te::host

#endif // TE_TEST_HOST_ARENA_H
