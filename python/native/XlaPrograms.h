// The programs that XLA's executables call by a key. Failures are std::runtime_error.

#ifndef TE_PYTHON_NATIVE_XLAPROGRAMS_H
#define TE_PYTHON_NATIVE_XLAPROGRAMS_H

#include "te/runtime.h"

#include <memory>
#include <string>
#include <string_view>

namespace te::python {

/// Where a program runs.
struct XlaDevice {
  bool isGpu = false;
  int32_t ordinal = 0;
  /// XLA's ncclComm_t, for a program with collectives.
  void *communicator = nullptr;

  auto operator<=>(const XlaDevice &) const = default;
};

/// Any thread may use it.
class XlaProgram {
public:
  virtual ~XlaProgram() = default;

  /// Does the work that precedes the first run on `device`, whose CUDA context is current.
  virtual void load(const XlaDevice &device) = 0;
  virtual void run(const XlaDevice &device, size_t entry, const te_run_args &args) = 0;
  /// Forgets XLA's communicators.
  virtual void disconnect() {}
};

void addInterpretedProgram(const std::string &key, const std::string &ir);
void addCompiledProgram(const std::string &key, std::string_view artifact);
std::shared_ptr<XlaProgram> getXlaProgram(std::string_view key);
/// Returns whether there was such a program. No executable may still name it.
bool removeXlaProgram(const std::string &key);

/// To be called before XLA destroys its communicators.
void disconnectXlaPrograms();

} // namespace te::python

#endif // TE_PYTHON_NATIVE_XLAPROGRAMS_H
