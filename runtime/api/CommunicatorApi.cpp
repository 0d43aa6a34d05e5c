#include "runtime/api/Handles.h"
#include "runtime/cuda/Communicator.h"

using namespace te::runtime;

te_status *te_communicator_unique_id(void *id) {
  return toStatus([&] { Communicator::makeUniqueId(&require(static_cast<char *>(id), "id")); });
}

te_status *te_communicator_create(const void *id, int32_t rank, int32_t ranks, int32_t max_blocks,
                                  double timeout_seconds, te_communicator **communicator) {
  return toStatus([&] {
    require(communicator, "communicator") = nullptr;
    require(static_cast<const char *>(id), "id");
    if (rank < 0 || rank >= ranks)
      fail(TE_INVALID_ARGUMENT, "there is no rank ", rank, " in a group of ", ranks);
    if (max_blocks < 0)
      fail(TE_INVALID_ARGUMENT, "max_blocks is negative");
    *communicator = new te_communicator{std::make_shared<Communicator>(
        id, rank, ranks, max_blocks, Communicator::Seconds(timeout_seconds))};
  });
}

te_status *te_communicator_wrap(void *nccl_comm, double timeout_seconds,
                                te_communicator **communicator) {
  return toStatus([&] {
    require(communicator, "communicator") = nullptr;
    require(static_cast<char *>(nccl_comm), "nccl_comm");
    *communicator = new te_communicator{std::make_shared<Communicator>(
        static_cast<ncclComm *>(nccl_comm), Communicator::Seconds(timeout_seconds))};
  });
}

te_status *te_communicator_make_loss_fatal(te_communicator *communicator) {
  return toStatus([&] { require(communicator, "communicator").shared->makeLossFatal(); });
}

te_status *te_communicator_check(const te_communicator *communicator) {
  return toStatus([&] { require(communicator, "communicator").shared->check(); });
}

void te_communicator_destroy(te_communicator *communicator) { delete communicator; }
