#include "TrainingLog.h"

#include "Errors.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::runner;
namespace fs = llvm::sys::fs;
namespace json = llvm::json;

/// JSON has no NaN and no infinity.
static json::Value toJson(double number) {
  return std::isfinite(number) ? json::Value(number) : nullptr;
}

static std::string formatLine(int64_t step, function_ref<void(json::OStream &)> addFields) {
  std::string line;
  llvm::raw_string_ostream text(line);
  json::OStream stream(text);
  stream.object([&] {
    stream.attribute("step", step);
    addFields(stream);
  });
  return line + '\n';
}

static void print(const std::string &line) {
  llvm::outs() << line << '\n';
  llvm::outs().flush();
}

llvm::Expected<TrainingLog> TrainingLog::open(StringRef path) {
  TrainingLog log;
  if (path.empty())
    return log;
  bool endsInLine = false;
  if (fs::is_regular_file(path)) {
    auto old = llvm::MemoryBuffer::getFile(path);
    if (!old)
      return fail("cannot read {0}: {1}", path, old.getError().message());
    StringRef text = (*old)->getBuffer(), start = "{\"step\":";
    if (!start.starts_with(text.take_front(start.size())))
      return fail("{0} is not a log of te-run, so --log does not append to it", path);
    endsInLine = !text.empty() && !text.ends_with('\n');
  }
  std::error_code error;
  log.path = path;
  log.file = std::make_unique<llvm::raw_fd_ostream>(path, error, fs::OF_Append);
  if (error)
    return fail("cannot write {0}: {1}", path, error.message());
  // Each line is then one write, which a kill does not tear. A full disk may have torn the last.
  log.file->SetUnbuffered();
  if (endsInLine)
    if (llvm::Error failure = log.append("\n"))
      return failure;
  return log;
}

llvm::Error TrainingLog::append(const std::string &text) {
  if (!file)
    return llvm::Error::success();
  *file << text;
  std::error_code error = file->error();
  file->clear_error();
  return error ? fail("cannot write {0}: {1}", path, error.message()) : llvm::Error::success();
}

llvm::Error TrainingLog::addStep(const StepRecord &record, bool prints) {
  double speed = double(record.tokens) / record.seconds;
  bool isSkipped = record.update && !std::isfinite(record.update->gradientNorm);
  std::string line = llvm::formatv("step {0}: loss {1:f4}", record.step, record.loss);
  if (isSkipped)
    line += ", skipped since the gradient norm is not finite";
  else if (record.update)
    line += llvm::formatv(", gradient norm {0:f4}, learning rate {1:e2}",
                          record.update->gradientNorm, record.update->learningRate);
  if (prints || isSkipped)
    print(llvm::formatv("{0}, {1:f0} tokens/s", line, speed));

  return append(formatLine(record.step, [&](json::OStream &stream) {
    stream.attribute("loss", toJson(record.loss));
    if (record.update) {
      stream.attribute("grad_norm", toJson(record.update->gradientNorm));
      stream.attribute("learning_rate", toJson(record.update->learningRate));
      stream.attribute("skipped", isSkipped);
    }
    stream.attribute("tokens", record.tokens);
    stream.attribute("tokens_per_second", toJson(speed));
  }));
}

llvm::Error TrainingLog::addValidation(int64_t step, double loss, int64_t tokens) {
  print(llvm::formatv("step {0}: validation loss {1:f4} over {2} tokens", step, loss, tokens));
  return append(formatLine(step, [&](json::OStream &stream) {
    stream.attribute("validation_loss", toJson(loss));
    stream.attribute("validation_tokens", tokens);
  }));
}
