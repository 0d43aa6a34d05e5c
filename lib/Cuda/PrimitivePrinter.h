// Prints each primitive of a tile program as a call of the device library.

#ifndef TE_LIB_CUDA_PRIMITIVEPRINTER_H
#define TE_LIB_CUDA_PRIMITIVEPRINTER_H

#include "TileProgramPrinter.h"

namespace mlir::te::cuda {

/// Statements, sorted by where they go relative to the loop over a tile's steps. What is the same
/// in every row goes before that loop, and what completes a reduction after it.
struct Phase {
  // Loads come first, before and in the loop, so that nothing delays them.
  std::string readers, guard, prologue, reads, loop, epilogue;
  SmallVector<std::string> asyncReaders;

  std::string join() const;
  /// For a tile of one step.
  std::string joinWithoutLoop() const { return readers + prologue + reads + loop + epilogue; }
};

class PrimitivePrinter {
public:
  /// Prints the primitives that are `wanted`. `label` keeps its declarations apart from others.
  PrimitivePrinter(kernel::TileProgramOp tileProgram, std::string label,
                   function_ref<bool(Operation *)> wanted, KernelText &text)
      : tileProgram(tileProgram), label(std::move(label)), wanted(wanted), text(text) {}

  std::string declareSchedule(kernel::ScheduleAttr schedule);
  void printPrimitives(Block &body);
  void printPrimitive(Operation *primitive);
  std::string newName(StringRef stem);
  std::string listNames(ValueRange values);
  StringRef spellReduction(Reduction kind);
  /// `partials` are what this thread has reduced of each input.
  void finishRows(kernel::RowReduceOp op, ArrayRef<std::string> partials);

  /// What has been printed, for the caller to take.
  Phase phase;

private:
  void define(Value result, const std::string &expression, std::string *place = nullptr);
  std::string takeSharedMemory(Operation *primitive);
  /// An object that is fed `value` at each step and finished after the last.
  void feed(StringRef stem, const std::string &type, const std::string &arguments, Value value,
            StringRef tile = "tile");
  std::string spellColumnMap(kernel::ColumnMapAttr map);
  template <class Op>
  std::string declareScaleArray(Op op);
  int getPart(kernel::AccumulatorOp op);
  template <class Op>
  void printMax(Op op, uint64_t offset, const std::string &enable);

  void print(kernel::SplatOp op);
  void print(kernel::TableOp op);
  void print(kernel::ColumnIndexOp op);
  void print(kernel::RowIndexOp op);
  void print(kernel::LoadOp op);
  void print(kernel::LoadScalesOp op);
  void print(kernel::StoreScalesOp op);
  void print(kernel::BlockAmaxOp op);
  void print(kernel::HadamardOp op);
  void print(kernel::TransposedOp op);
  void print(kernel::CountOp op);
  void print(kernel::AccumulatorOp op);
  void print(kernel::ComputeOp op);
  void print(kernel::RoundOp op);
  void print(kernel::CompareOp op);
  void print(kernel::RowReduceOp op);
  void print(kernel::TileRotateHalfOp op);
  void print(kernel::RandomOp op);
  void print(kernel::StoreOp op);
  void print(kernel::StorePerRowOp op);
  void print(kernel::StoreScalarOp op);
  void print(kernel::AtomicAmaxOp op);
  void print(kernel::RehearseOp op);
  void print(kernel::ColumnReduceOp op);

  kernel::TileProgramOp tileProgram;
  std::string label;
  function_ref<bool(Operation *)> wanted;
  KernelText &text;
  DenseMap<Value, std::string> names;
  unsigned nextName = 0;
  int64_t sharedEnd = 0;
};

} // namespace mlir::te::cuda

#endif // TE_LIB_CUDA_PRIMITIVEPRINTER_H
