#ifndef TE_LIB_PLAN_ENTRYMEMORY_H
#define TE_LIB_PLAN_ENTRYMEMORY_H

#include "dialects/plan/Ops.h"
#include "dialects/te/Signature.h"

namespace mlir::te {

/// Decides which buffers hold each value of an entry point, and declares them as they are needed.
/// It is told of reads and writes in program order, and fails with a diagnostic where the caller's
/// names make two values that are both still wanted share memory.
class EntryMemory {
public:
  EntryMemory(func::FuncOp function, OpBuilder &builder) : function(function), builder(builder) {}

  /// Sends each result to the caller's memory. Comes before everything else.
  LogicalResult bindResults();

  /// The buffers of what `value` is a view of, one for each element of getStorage.
  SmallVector<Value, 2> getBuffers(Value value);

  Value getBuffer(Value value, unsigned part);

  /// Chunk `(rank + shift) mod size` of `whole`, whose chunks are `step` apart and `bytes` long.
  struct Place {
    Value whole;
    RankGroupAttr ranks;
    int64_t shift, step, bytes;
  };
  /// Has a buffer of `value` computed straight into `place`, unless it is needed elsewhere.
  void placeInWhole(Value value, unsigned part, Place place);
  /// The same for a value that cannot lie anywhere else.
  void pinInWhole(Value value, unsigned part, Place place) { places[{value, part}] = place; }

  /// Whether a buffer of `value` may be memory of `source`, which it may if neither changes and it
  /// has no other place.
  bool canAlias(Value value, unsigned part, Value source);
  void alias(Value value, unsigned part, Value memory) { buffers[{value, part}] = memory; }

  /// Where `value` lies in the first of those.
  Value getMatrix(Value value);

  Value allocateScratch(Location location, Type elementType, int64_t bytes);

  /// Notes that `op` reads its operands and then writes its results.
  LogicalResult recordAccesses(Operation *op);

private:
  Value declare(Location location, plan::Space space, StringAttr name, Type element, int64_t bytes);
  /// The value that first filled the memory in which `value` lies.
  Value getOwner(Value value);
  /// The caller's name for the memory that `value` lies in, if it is the caller's.
  std::optional<EntryValue> findEntryValue(Value value);

  func::FuncOp function;
  OpBuilder &builder;
  /// Of the results that kernels compute in place.
  DenseMap<Value, Value> owners;
  /// Of the entry's results, by their names.
  DenseMap<StringAttr, Value> resultOwners;
  /// Keyed by the value that first fills the memory, as are the parts in the next two.
  DenseMap<Value, EntryValue> entryResults;
  DenseMap<std::pair<Value, unsigned>, Value> buffers;
  DenseMap<std::pair<Value, unsigned>, Place> places;
  /// Keyed by the buffer's space and name, for an argument and a result may have the same.
  DenseMap<std::pair<unsigned, StringAttr>, Value> namedBuffers;
  /// For each first buffer that has been written, the value that it now holds.
  DenseMap<Value, Value> contents;
};

} // namespace mlir::te

#endif // TE_LIB_PLAN_ENTRYMEMORY_H
