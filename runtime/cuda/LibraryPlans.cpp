#include "runtime/cuda/LibraryPlans.h"
#include "runtime/core/Error.h"

#include <algorithm>
#include <tuple>

namespace te::runtime {
namespace {

/// How many choices of sizes keep their plans, pinned ones aside.
constexpr int kCachedSizes = 64;

template <typename Action, typename Visit>
void forEachAction(const format::Program &program, const Visit &visit) {
  for (const format::Entry *entry : *program.entries())
    for (const format::Command *command : *entry->commands())
      if (const Action *action = command->action_as<Action>()) {
        const std::string place =
            join(entry->name()->c_str(), ": command '", command->label()->c_str(), "'");
        withContext([&] { visit(*entry, *action, place); }, place);
      }
}

/// Equal for a forward pass and its backward pass.
auto getSettings(const format::Attention &attention, const Sizes &sizes) {
  return std::tuple(sizes[attention.batch()], sizes[attention.query_length()],
                    sizes[attention.key_length()], attention.heads(), attention.kv_heads(),
                    attention.head_dim(), attention.value_dim(), attention.window_left(),
                    attention.window_right(), attention.bottom_right(), attention.dropout());
}

} // namespace

void LibraryPlans::select(const Sizes &sizes) {
  const std::span dimensions = sizes.getDimensions();
  const auto known = std::ranges::find_if(cache, [&](const Specialization &plans) {
    return std::ranges::equal(plans.dimensions, dimensions);
  });
  if (known != cache.end()) {
    cache.splice(cache.begin(), cache, known);
    return;
  }

  const ContextScope scope(driver);
  const RelaxedCapture relaxed(driver);
  const bool atBounds = cache.empty();
  Specialization plans{.dimensions = {dimensions.begin(), dimensions.end()}, .pinned = atBounds};
  planGemms(plans, sizes, atBounds);
  planAttention(plans, sizes);
  cache.push_front(std::move(plans));
  evict();
}

void LibraryPlans::evict() {
  auto isRunning = [&](const auto &use) {
    return driver.cuEventQuery(use.second.get()) == CUDA_ERROR_NOT_READY;
  };
  int unpinned = 0;
  for (auto plans = cache.begin(); plans != cache.end();) {
    const bool isSpare = !plans->pinned && ++unpinned > kCachedSizes &&
                         std::ranges::none_of(plans->lastUses, isRunning);
    plans = isSpare ? cache.erase(plans) : std::next(plans);
  }
}

GemmPlan &LibraryPlans::getGemm(const GemmCall &call) {
  return cache.front().gemms.at({call.command, call.firstRow});
}

const AttentionPlan *LibraryPlans::findAttention(const format::Attention &attention) const {
  const auto found = cache.front().attentions.find(&attention);
  return found == cache.front().attentions.end() ? nullptr : found->second.get();
}

void LibraryPlans::keepUntilDone(CUstream stream) {
  Specialization &plans = cache.front();
  if (plans.pinned)
    return;
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  TE_CHECKED(driver, cuStreamIsCapturing, stream, &status);
  plans.pinned = status != CU_STREAM_CAPTURE_STATUS_NONE;
  if (plans.pinned)
    return;
  if (!plans.lastUses.contains(stream)) {
    const ContextScope scope(driver);
    plans.lastUses.emplace(stream, driver.createEvent(CU_EVENT_DISABLE_TIMING));
  }
  TE_CHECKED(driver, cuEventRecord, plans.lastUses.at(stream).get(), stream);
}

void LibraryPlans::planGemms(Specialization &plans, const Sizes &sizes, bool atBounds) {
  forEachAction<format::Gemm>(
      program, [&](const format::Entry &entry, const format::Gemm &gemm, const std::string &place) {
        if (sizes[gemm.m()] == 0 || sizes[gemm.n()] == 0 || sizes[gemm.k()] == 0)
          return;
        if (!cublas)
          cublas.emplace(driver);
        for (const GemmSteps::Step &step : GemmSteps(gemm, sizes)) {
          const auto *call = std::get_if<GemmCall>(&step);
          if (!call)
            continue;
          GemmPlan &plan =
              plans.gemms.try_emplace({&gemm, call->firstRow}, *cublas, entry, *call).first->second;
          if (atBounds && gemm.algorithm() && call->firstRow == 0 &&
              !plan.selectAlgorithm(gemm.algorithm()->string_view()))
            plans.fallbacks += join(place, " runs cuBLASLt's first choice, because the tuned one, ",
                                    gemm.algorithm()->c_str(), ", is not offered here\n");
        }
      });
}

void LibraryPlans::planAttention(Specialization &plans, const Sizes &sizes) {
  std::vector<std::pair<const format::Attention *, std::string>> refusals;
  forEachAction<format::Attention>(
      program, [&](auto &, const format::Attention &attention, auto &) {
        if (sizes[attention.batch()] == 0 || sizes[attention.query_length()] == 0 ||
            sizes[attention.key_length()] == 0)
          return;
        if (!cudnn)
          cudnn.emplace(driver);
        auto outcome = cudnn->plan(attention, sizes);
        auto *reason = std::get_if<std::string>(&outcome);
        if (reason && program.require_native())
          fail(TE_DEVICE_ERROR,
               "--require-native rules out the generic kernels, but cuDNN refused: ", *reason);
        if (reason)
          refusals.emplace_back(&attention, std::move(*reason));
        else
          plans.attentions[&attention] = std::move(std::get<0>(outcome));
      });

  // The two passes fall back together: cuDNN's dropout mask is not that of the generic kernels.
  forEachAction<format::Attention>(program, [&](auto &, const format::Attention &attention,
                                                const std::string &place) {
    const auto refusal =
        std::ranges::find(refusals, getSettings(attention, sizes),
                          [&](const auto &refused) { return getSettings(*refused.first, sizes); });
    if (refusal == refusals.end())
      return;
    plans.attentions.erase(&attention);
    plans.fallbacks += join(place, " runs on generic kernels, because cuDNN refused the ",
                            refusal->first->output_grad() ? "backward" : "forward",
                            " pass: ", refusal->second, "\n");
  });
}

} // namespace te::runtime
