// What the interpreter and a loaded artifact have in common.

#ifndef TE_PYTHON_NATIVE_RUNNABLE_H
#define TE_PYTHON_NATIVE_RUNNABLE_H

#include "te/runtime.h"

#include <nanobind/nanobind.h>

#include <algorithm>
#include <mutex>
#include <string>
#include <vector>

namespace te::python {

/// Lets any thread run a program that takes one thread at a time.
class Runnable {
public:
  virtual ~Runnable() = default;

  /// `slots` has the index in the program of each of `addresses`, or is negative to leave it out.
  void run(size_t entry, const std::vector<int64_t> &slots, const std::vector<uintptr_t> &addresses,
           const std::vector<int64_t> &sizes, uintptr_t saved, uintptr_t workspace,
           uintptr_t stream, bool record) {
    if (slots.size() != addresses.size())
      throw std::invalid_argument("there must be one slot for each address");
    const nanobind::gil_scoped_release unlocked;
    const std::scoped_lock lock(mutex);
    std::ranges::fill(table, nullptr);
    for (size_t index = 0; index < slots.size(); ++index)
      if (slots[index] >= 0)
        table.at(slots[index]) = reinterpret_cast<void *>(addresses[index]);
    const uint32_t flags = TE_RUN_REPLAY | (record ? TE_RUN_RECORD : 0);
    enqueue(entry, makeArgs(table, sizes, saved, workspace, stream, flags));
  }

  /// Does now what the first run at `sizes` would. Returns what te_program_fallbacks then says.
  virtual std::string prepare(const std::vector<int64_t> &sizes) { return ""; }

  virtual size_t getSavedBytes(const std::vector<int64_t> &sizes) = 0;

  /// With the keys of te_interpreter_describe.
  const nanobind::dict &describe() const { return description; }

protected:
  void setDescription(nanobind::dict described) {
    description = std::move(described);
    table.resize(nanobind::cast<nanobind::list>(description["tensors"]).size());
    savedBytes = nanobind::cast<size_t>(description["saved_bytes"]);
    workspaceBytes = nanobind::cast<size_t>(description["workspace_bytes"]);
  }

  /// The callers have checked the lengths of the arenas.
  te_run_args makeArgs(const std::vector<void *> &tensors, const std::vector<int64_t> &sizes,
                       uintptr_t saved, uintptr_t workspace, uintptr_t stream,
                       uint32_t flags) const {
    return {.struct_size = sizeof(te_run_args),
            .stream = reinterpret_cast<void *>(stream),
            .tensors = tensors.data(),
            .num_tensors = tensors.size(),
            .sizes = sizes.data(),
            .num_sizes = sizes.size(),
            .saved = reinterpret_cast<void *>(saved),
            .saved_bytes = savedBytes,
            .workspace = reinterpret_cast<void *>(workspace),
            .workspace_bytes = workspaceBytes,
            .flags = flags};
  }

  std::mutex mutex;

private:
  virtual void enqueue(size_t entry, const te_run_args &args) = 0;

  nanobind::dict description;
  std::vector<void *> table;
  size_t savedBytes = 0, workspaceBytes = 0;
};

} // namespace te::python

#endif // TE_PYTHON_NATIVE_RUNNABLE_H
