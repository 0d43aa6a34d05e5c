// Inside the runtime, failures are exceptions. The C API turns them into statuses.

#ifndef TE_RUNTIME_CORE_ERROR_H
#define TE_RUNTIME_CORE_ERROR_H

#include "te/runtime.h"

#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace te::runtime {

class Error : public std::runtime_error {
public:
  Error(te_code code, const std::string &message) : std::runtime_error(message), code(code) {}

  te_code getCode() const { return code; }

private:
  te_code code;
};

/// Joins strings and numbers.
template <typename... Parts>
std::string join(const Parts &...parts) {
  std::string text;
  auto append = [&]<typename Part>(const Part &part) {
    if constexpr (std::is_arithmetic_v<Part>)
      text += std::to_string(part);
    else
      text += std::string_view(part);
  };
  (append(parts), ...);
  return text;
}

template <typename... Parts>
[[noreturn, gnu::cold]] void fail(te_code code, const Parts &...parts) {
  throw Error(code, join(parts...));
}

/// Calls `body`, and puts `context` in front of the message if it fails.
template <typename Body, typename... Parts>
decltype(auto) withContext(const Body &body, const Parts &...context) {
  try {
    return body();
  } catch (const Error &error) {
    fail(error.getCode(), context..., ": ", error.what());
  }
}

/// For the project's own callers of the C API: destroys a status, and throws it if it is a failure.
inline void throwIfFailed(te_status *status) {
  const std::unique_ptr<te_status, void (*)(te_status *)> owner(status, te_status_destroy);
  if (status)
    throw Error(te_status_code(status), te_status_message(status));
}

} // namespace te::runtime

#endif // TE_RUNTIME_CORE_ERROR_H
