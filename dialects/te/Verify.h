// Checks that the verifiers of the te dialect share. Labels are those of the .td descriptions.

#ifndef TE_DIALECTS_TE_VERIFY_H
#define TE_DIALECTS_TE_VERIFY_H

#include "dialects/te/Groups.h"
#include "dialects/te/Ops.h"

namespace mlir::te {

using EmitError = function_ref<InFlightDiagnostic()>;

/// G1 and G2, after which getShape is safe. Types other than tensors pass.
LogicalResult verifyBounded(EmitError emitError, Type type);

/// G1 and G2 for every operand and result.
LogicalResult verifyBounded(Operation *op);

/// G1 and G2 for the operands of an op that is being built, and that nothing has verified.
LogicalResult verifyBoundedTensors(Location location, ValueRange operands);

/// G1 and G2 for every operand and result, and G3 for `matrices`. Null ones are skipped.
LogicalResult verifyShapes(Operation *op, ArrayRef<Value> matrices);

/// The same with G3 for every operand and result.
LogicalResult verifyShapes(Operation *op);

/// The same, but scalars pass.
LogicalResult verifyElementwiseShapes(Operation *op);

/// Fails unless `value` has the shape `expected`, which `rule` puts in words.
LogicalResult expectShape(Operation *op, StringRef name, Value value, ArrayRef<Dim> expected,
                          const Twine &rule);
LogicalResult expectType(Operation *op, StringRef name, Value value, Type expected,
                         const Twine &rule);

/// Fails unless the operands have one element type, and the result has that or FP32.
LogicalResult verifyProductTypes(Operation *op, Value lhs, Value rhs, Value result);

/// Fails unless tensor cores can multiply codes of these two types.
LogicalResult verifyScaledFactors(Operation *op, QuantizedType lhs, QuantizedType rhs);

/// G4: fails unless `table`, which may be null, is what `matrix` needs. A matrix that is not
/// grouped takes any table of its rows if `mayBePlain`, and otherwise none.
LogicalResult verifyGroups(Operation *op, Value table, Value matrix, bool mayBePlain = false);

/// G5. Null passes.
LogicalResult verifyPerGroup(Operation *op, StringRef name, Value value, int64_t groups);

LogicalResult verifyEpsilon(EmitError emitError, float epsilon);

/// As in `[batch, 768]`, with run-time sizes by name and bound.
std::string describe(ArrayRef<Dim> shape);

inline Shape getShape(Value value) { return getShape(value.getType()); }

inline bool isFixed(ArrayRef<Dim> shape) { return llvm::all_of(shape, std::mem_fn(&Dim::isFixed)); }

} // namespace mlir::te

#endif // TE_DIALECTS_TE_VERIFY_H
