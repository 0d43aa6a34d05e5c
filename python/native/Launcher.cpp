// Runs an entry on PyTorch's tensors. It calls their Python methods, and so links no libtorch.

#include "python/native/Module.h"
#include "python/native/Runnable.h"

#include <nanobind/stl/vector.h>

namespace nb = nanobind;
using te::python::Runnable;

namespace {

constexpr int64_t kUnread = -1, kSavedSlot = -2, kWorkspaceSlot = -3;
/// A view of freed storage has its offset for an address. No storage is as long as this.
constexpr uintptr_t kLongestOffset = uintptr_t{1} << 40;

/// An entry at fixed sizes. A run takes the first of its tensors, and allocates the others.
class Launcher {
public:
  /// `slots` is for the tensors that are taken, and then for those of `layouts`. A layout is the
  /// arguments of an allocator. `plain` has the classes that hold their own data, the base first.
  Launcher(Runnable &runnable, size_t entry, std::vector<int64_t> sizes, std::vector<int64_t> slots,
           nb::tuple layouts, nb::tuple plain)
      : runnable(runnable), entry(entry), sizes(std::move(sizes)), slots(std::move(slots)),
        layouts(std::move(layouts)), plain(std::move(plain)),
        dataPtr(this->plain[0].attr("data_ptr")),
        isContiguous(this->plain[0].attr("is_contiguous")),
        isNegated(this->plain[0].attr("is_neg")) {}

  /// The new tensors, but for the workspace. With `checks`, it gives None and does nothing if one
  /// of `tensors` cannot be read where it lies.
  nb::object run(const nb::list &tensors, nb::handle allocate, uintptr_t stream, bool record,
                 bool checks) const {
    if (tensors.size() + layouts.size() != slots.size())
      throw std::invalid_argument("there must be one slot for each tensor");
    std::vector<uintptr_t> addresses;
    addresses.reserve(slots.size());
    for (nb::handle tensor : tensors) {
      const bool isRead = slots[addresses.size()] != kUnread;
      addresses.push_back(!isRead ? 0 : checks ? findDense(tensor) : getAddress(tensor));
      if (isRead && checks && !addresses.back())
        return nb::none();
    }

    nb::list results;
    // Once it is freed, the allocator hands it on only to later work of this stream.
    nb::object workspace;
    for (nb::handle layout : layouts) {
      const nb::object made = nb::steal(PyObject_Call(allocate.ptr(), layout.ptr(), nullptr));
      if (!made)
        throw nb::python_error();
      if (slots[addresses.size()] == kWorkspaceSlot)
        workspace = made;
      else
        results.append(made);
      addresses.push_back(getAddress(made));
    }

    auto findArena = [&](int64_t slot) {
      const auto found = std::ranges::find(slots, slot);
      return found == slots.end() ? 0 : addresses[found - slots.begin()];
    };
    runnable.run(entry, slots, addresses, sizes, findArena(kSavedSlot), findArena(kWorkspaceSlot),
                 stream, record);
    return results;
  }

private:
  uintptr_t getAddress(nb::handle tensor) const { return nb::cast<uintptr_t>(dataPtr(tensor)); }

  /// Its address, or 0 unless it is plain, dense, aligned, allocated and not negated lazily.
  uintptr_t findDense(nb::handle tensor) const {
    bool isPlain = false;
    for (nb::handle kind : plain)
      isPlain |= kind.is(tensor.type());
    try {
      const uintptr_t address = isPlain ? getAddress(tensor) : 0;
      if (address && address < kLongestOffset &&
          !nb::cast<uintptr_t>(tensor.attr("untyped_storage")().attr("data_ptr")()))
        return 0;
      const bool isAligned = address && address % TE_TENSOR_ALIGNMENT == 0;
      const bool isDense = isAligned && isContiguous(tensor).is(Py_True);
      return isDense && isNegated(tensor).is(Py_False) ? address : 0;
    } catch (const nb::python_error &error) {
      // It has no storage, and the caller finds out why.
      if (error.matches(PyExc_RuntimeError))
        return 0;
      throw;
    }
  }

  Runnable &runnable;
  size_t entry;
  std::vector<int64_t> sizes, slots;
  nb::tuple layouts, plain;
  nb::object dataPtr, isContiguous, isNegated;
};

} // namespace

void te::python::bindLauncher(nb::module_ &module) {
  nb::class_<Launcher> launcher(module, "Launcher");
  launcher
      .def(nb::init<Runnable &, size_t, std::vector<int64_t>, std::vector<int64_t>, nb::tuple,
                    nb::tuple>(),
           nb::keep_alive<1, 2>())
      .def("run", &Launcher::run);
  launcher.attr("UNREAD") = kUnread;
  launcher.attr("SAVED") = kSavedSlot;
  launcher.attr("WORKSPACE") = kWorkspaceSlot;
}
