#include "TrainingOptions.h"

#include "Errors.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::runner;
namespace cl = llvm::cl;

TrainingFlags::TrainingFlags()
    : microbatches("microbatches", cl::value_desc("N"), cl::init(1), cl::cat(category),
                   cl::desc("Batches whose mean gradient makes one step (default 1)")),
      warmupSteps("warmup-steps", cl::value_desc("N"), cl::cat(category),
                  cl::desc("Steps over which the rate rises to --learning-rate (default 0)")),
      decaySteps("decay-steps", cl::value_desc("N"), cl::cat(category),
                 cl::desc("The step at which the decay ends (default: the last)")),
      validateEvery("validate-every", cl::value_desc("N"), cl::cat(category),
                    cl::desc("Validate after every N steps, and not only after the last")),
      validationBatches("validation-batches", cl::value_desc("N"), cl::cat(category),
                        cl::desc("Validate on the first N batches (default: all)")),
      checkpointEvery("checkpoint-every", cl::value_desc("N"), cl::cat(category),
                      cl::desc("Save after every N steps, and not only after the last")),
      keptCheckpoints("keep-checkpoints", cl::value_desc("N"), cl::cat(category),
                      cl::desc("Delete all but the last N checkpoints (default: keep all)")),
      printEvery("print-every", cl::value_desc("N"), cl::init(1), cl::cat(category),
                 cl::desc("Print every Nth step, beside the first and the last (default 1)")),
      minLearningRate("min-learning-rate", cl::value_desc("rate"), cl::cat(category),
                      cl::desc("The rate at the end of the decay (default 0)")),
      decay("decay", cl::value_desc("linear|cosine"), cl::cat(category),
            cl::desc("How the rate falls after the warm-up (default: it stays)")),
      validationData("validation-data", cl::value_desc("file"), cl::cat(category),
                     cl::desc("Tokens for the validation loss")),
      checkpoints("checkpoints", cl::value_desc("folder"), cl::cat(category),
                  cl::desc("Save checkpoints there, and resume from the last that it has")),
      log("log", cl::value_desc("file"), cl::cat(category),
          cl::desc("Append a line of JSON for each step and each validation")) {}

llvm::Expected<TrainingOptions> TrainingFlags::getOptions(const cl::Option &data,
                                                          const cl::opt<float> &rate) const {
  using Needs = std::initializer_list<std::pair<const cl::Option *, const cl::Option *>>;
  for (auto [flag, needed] : Needs{{&microbatches, &data},
                                   {&microbatches, &rate},
                                   {&warmupSteps, &data},
                                   {&warmupSteps, &rate},
                                   {&decay, &data},
                                   {&decay, &rate},
                                   {&decaySteps, &decay},
                                   {&minLearningRate, &decay},
                                   {&validationData, &data},
                                   {&validateEvery, &validationData},
                                   {&validationBatches, &validationData},
                                   {&checkpoints, &data},
                                   {&checkpoints, &rate},
                                   {&checkpointEvery, &checkpoints},
                                   {&keptCheckpoints, &checkpoints},
                                   {&printEvery, &data},
                                   {&log, &data}})
    if (flag->getNumOccurrences() && !needed->getNumOccurrences())
      return fail("--{0} needs --{1}", flag->ArgStr, needed->ArgStr);
  for (const auto *flag : {&microbatches, &warmupSteps, &decaySteps, &validateEvery,
                           &validationBatches, &checkpointEvery, &keptCheckpoints, &printEvery})
    if (int64_t least = flag == &warmupSteps ? 0 : 1;
        flag->getNumOccurrences() && (*flag < least || *flag > INT32_MAX))
      return fail("--{0} must be from {1} to {2}, not {3}", flag->ArgStr, least, INT32_MAX,
                  flag->getValue());
  // A step is queued whole, with all its tokens.
  constexpr int64_t kMostMicrobatches = 1 << 16;
  if (microbatches > kMostMicrobatches)
    return fail("--microbatches must be at most {0}", kMostMicrobatches);
  for (const auto *flag : {&validationData, &checkpoints, &log})
    if (flag->getNumOccurrences() && flag->empty())
      return fail("--{0} needs a {1}", flag->ArgStr, flag->ValueStr);
  if (decay.getNumOccurrences() && decay != "linear" && decay != "cosine")
    return fail("--decay takes linear or cosine, not '{0}'", decay.getValue());
  if (std::isnan(minLearningRate.getValue()) || minLearningRate < 0 ||
      float(minLearningRate) > rate)
    return fail("--min-learning-rate must be from 0 to --learning-rate");

  auto ifGiven = [](const cl::opt<int64_t> &flag) {
    return flag.getNumOccurrences() ? std::optional(flag.getValue()) : std::nullopt;
  };
  Decay curve = decay == "linear" ? Decay::Linear : Decay::Cosine;
  return TrainingOptions{.microbatches = microbatches,
                         .warmupSteps = warmupSteps,
                         .decay = decay.empty() ? Decay::None : curve,
                         .decaySteps = ifGiven(decaySteps),
                         .minLearningRate = minLearningRate,
                         .validationData = validationData,
                         .validateEvery = validateEvery,
                         .validationBatches = ifGiven(validationBatches),
                         .checkpoints = checkpoints,
                         .checkpointEvery = checkpointEvery,
                         .keptCheckpoints = ifGiven(keptCheckpoints),
                         .printEvery = printEvery,
                         .log = log};
}
