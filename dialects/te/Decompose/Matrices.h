// A vector is both a row and a value for each column, so decompositions see it as a matrix.

#ifndef TE_DIALECTS_TE_DECOMPOSE_MATRICES_H
#define TE_DIALECTS_TE_DECOMPOSE_MATRICES_H

#include "dialects/te/Ops.h"

namespace mlir::te {

inline Value reshapeTo(ImplicitLocOpBuilder &builder, Type type, Value value) {
  return value.getType() == type ? value : ReshapeOp::create(builder, type, value);
}

inline Value asMatrix(ImplicitLocOpBuilder &builder, Value value) {
  Shape shape = getShape(value.getType());
  if (shape.size() == 1)
    shape.insert(shape.begin(), Dim{1});
  return reshapeTo(builder, withShape(value.getType(), shape), value);
}

} // namespace mlir::te

#endif // TE_DIALECTS_TE_DECOMPOSE_MATRICES_H
