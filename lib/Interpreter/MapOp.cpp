#include "ScalarBody.h"
#include "dialects/te/Scalar.h"
#include "te/Interpreter/Parallel.h"

#include <bit>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;

static void setWords(Frame &frame, Value value, const Words &words) {
  Type element = getElementType(value.getType());
  if (element.isInteger(32))
    return frame.setIntegers(value, std::vector<int64_t>(words.begin(), words.end()));
  Floats floats(words.begin(), words.end());
  if (!element.isInteger(1))
    llvm::transform(words, floats.begin(), std::bit_cast<float, uint32_t>);
  frame.setFloats(value, floats);
}

namespace {

/// An operand, read at the positions of the results' elements.
struct Broadcast {
  Words words;
  /// How many neighbouring positions share an element. After the last, the elements start again.
  int64_t repeats;

  Words read(int64_t begin, int64_t end) const {
    Words run(end - begin);
    for (int64_t at = begin; at < end; ++at)
      run[at - begin] = words[at / repeats % std::ssize(words)];
    return run;
  }
};

} // namespace

void interpreter::evaluate(MapOp op, Frame &frame) {
  int64_t elements = getElementCount(frame.getShape(op.getResult(0)));
  std::vector<Broadcast> inputs;
  for (OpOperand &operand : op->getOpOperands()) {
    int64_t repeats = op.getOperandMapping(operand) == Mapping::PerRow
                          ? getColumns(op.getDomain()) / getColumns(operand.get().getType())
                          : 1;
    inputs.push_back({toWords(frame.get(operand.get())), repeats});
  }
  std::vector<Words> results(op.getNumResults(), Words(elements));
  forEachRange(
      elements, std::ssize(op.getBody()->getOperations()), [&](int64_t begin, int64_t end) {
        auto runs = llvm::map_to_vector(
            inputs, [&](const Broadcast &input) { return input.read(begin, end); });
        for (auto [run, result] :
             llvm::zip_equal(runBody(*op.getBody(), std::move(runs), end - begin), results))
          llvm::copy(run, result.begin() + begin);
      });
  for (auto [value, words] : llvm::zip_equal(op.getResults(), results))
    setWords(frame, value, words);
}

void interpreter::evaluate(YieldOp, Frame &) { llvm_unreachable("only a body holds one"); }

void interpreter::evaluate(ConstantOp op, Frame &frame) {
  if (auto list = dyn_cast<DenseF32ArrayAttr>(op.getValue()))
    return frame.setFloats(op, list);
  setWords(frame, op, Words(getElementCount(frame.getShape(op)), getConstantBits(op.getValue())));
}
