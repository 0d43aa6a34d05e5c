#include "runtime/api/Handles.h"

struct te_status {
  te_code code;
  const char *message;
  /// Owns `message`, unless that is a literal.
  std::unique_ptr<const std::string> storage;
};

namespace {

/// Needs no memory, so that the lack of it can be reported.
constinit const te_status kOutOfMemory{TE_OUT_OF_MEMORY, "the host is out of memory", nullptr};

te_status *createStatus(te_code code, const char *message) {
  auto storage = std::make_unique<const std::string>(message);
  const char *text = storage->c_str();
  return new te_status{code, text, std::move(storage)};
}

} // namespace

te_status *te::runtime::captureException() noexcept {
  try {
    try {
      throw;
    } catch (const Error &error) {
      return createStatus(error.getCode(), error.what());
    } catch (const std::bad_alloc &) {
      throw;
    } catch (const std::exception &error) {
      return createStatus(TE_INTERNAL_ERROR, error.what());
    } catch (...) {
      return createStatus(TE_INTERNAL_ERROR, "unknown exception");
    }
  } catch (const std::bad_alloc &) {
    return const_cast<te_status *>(&kOutOfMemory);
  }
}

te_code te_status_code(const te_status *status) { return status ? status->code : TE_OK; }

const char *te_status_message(const te_status *status) { return status ? status->message : ""; }

void te_status_destroy(te_status *status) {
  if (status != &kOutOfMemory)
    delete status;
}
