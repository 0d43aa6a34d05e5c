// The directions in which the result of each primitive varies.

#include "dialects/kernel/Ops.h"

using namespace mlir;
using namespace mlir::te::kernel;

static LogicalResult inferAs(SmallVectorImpl<Type> &types, MLIRContext *context, bool byRow,
                             bool byColumn) {
  types.push_back(TileType::getVarying(context, byRow, byColumn));
  return success();
}

static bool variesByRow(Value tile) { return cast<TileType>(tile.getType()).variesByRow(); }
static bool variesByColumn(Value tile) { return cast<TileType>(tile.getType()).variesByColumn(); }

LogicalResult SplatOp::inferReturnTypes(MLIRContext *context, std::optional<Location>, Adaptor,
                                        SmallVectorImpl<Type> &types) {
  return inferAs(types, context, false, false);
}

LogicalResult TableOp::inferReturnTypes(MLIRContext *context, std::optional<Location>, Adaptor,
                                        SmallVectorImpl<Type> &types) {
  return inferAs(types, context, false, true);
}

LogicalResult ColumnIndexOp::inferReturnTypes(MLIRContext *context, std::optional<Location>,
                                              Adaptor, SmallVectorImpl<Type> &types) {
  return inferAs(types, context, false, true);
}

LogicalResult RowIndexOp::inferReturnTypes(MLIRContext *context, std::optional<Location>, Adaptor,
                                           SmallVectorImpl<Type> &types) {
  return inferAs(types, context, true, false);
}

LogicalResult CompareOp::inferReturnTypes(MLIRContext *context, std::optional<Location>, Adaptor op,
                                          SmallVectorImpl<Type> &types) {
  return inferAs(types, context, llvm::any_of(op.getOperands(), variesByRow),
                 llvm::any_of(op.getOperands(), variesByColumn));
}

LogicalResult LoadOp::inferReturnTypes(MLIRContext *context, std::optional<Location>, Adaptor op,
                                       SmallVectorImpl<Type> &types) {
  return inferAs(types, context, op.getRowStride() != 0, op.getColumnStride() != 0);
}

LogicalResult ComputeOp::inferReturnTypes(MLIRContext *context, std::optional<Location>, Adaptor op,
                                          SmallVectorImpl<Type> &types) {
  return inferAs(types, context, llvm::any_of(op.getInputs(), variesByRow),
                 llvm::any_of(op.getInputs(), variesByColumn));
}

LogicalResult RowReduceOp::inferReturnTypes(MLIRContext *context, std::optional<Location>,
                                            Adaptor op, SmallVectorImpl<Type> &types) {
  types.append(op.getInputs().size(), TileType::get(context, Variation::PerRow));
  return success();
}

LogicalResult TileRotateHalfOp::inferReturnTypes(MLIRContext *context, std::optional<Location>,
                                                 Adaptor, SmallVectorImpl<Type> &types) {
  return inferAs(types, context, true, true);
}

LogicalResult RandomOp::inferReturnTypes(MLIRContext *context, std::optional<Location>, Adaptor,
                                         SmallVectorImpl<Type> &types) {
  return inferAs(types, context, true, true);
}

LogicalResult BlockAmaxOp::inferReturnTypes(MLIRContext *context, std::optional<Location>, Adaptor,
                                            SmallVectorImpl<Type> &types) {
  return inferAs(types, context, true, true);
}

LogicalResult HadamardOp::inferReturnTypes(MLIRContext *context, std::optional<Location>, Adaptor,
                                           SmallVectorImpl<Type> &types) {
  return inferAs(types, context, true, true);
}

LogicalResult LoadScalesOp::inferReturnTypes(MLIRContext *context, std::optional<Location>, Adaptor,
                                             SmallVectorImpl<Type> &types) {
  return inferAs(types, context, true, true);
}
