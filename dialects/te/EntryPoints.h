// Which functions of a program are its entry points, and how one function holds two of them while
// the forward and the backward pass are joined.

#ifndef TE_DIALECTS_TE_ENTRYPOINTS_H
#define TE_DIALECTS_TE_ENTRYPOINTS_H

#include "dialects/te/Ops.h"
#include "dialects/te/Signature.h"

#define GET_OP_CLASSES
#include "dialects/te/StepOps.h.inc"

namespace mlir::te {

/// On a function: it is an entry point, whatever its name.
constexpr StringLiteral kEntryAttr = "te.entry";
/// On an argument or result of a joined step: it belongs to the backward pass.
constexpr StringLiteral kBackwardAttr = "te.backward";
/// On an op of a joined step: the program's own @backward computes this again, so CSE is not to
/// merge it with the forward pass's.
constexpr StringLiteral kRepeatedAttr = "te.repeated";

bool isEntryPoint(func::FuncOp function);
/// Whether it is an entry point, and none of the four whose names the compiler gives a meaning.
bool isDeclaredEntryPoint(func::FuncOp function);

/// Refuses an op of another dialect in the body of an entry point.
LogicalResult emitForeignOpError(Operation *op);

/// A function, or one of the two passes of a joined step.
class EntryPoint {
public:
  /// The whole of `function`.
  EntryPoint(func::FuncOp function) : function(function) {}
  static EntryPoint getForward(BeginBackwardOp boundary) { return {boundary, false}; }
  static EntryPoint getBackward(BeginBackwardOp boundary) { return {boundary, true}; }

  func::FuncOp getFunction() const { return function; }
  StringRef getName() const;
  /// Whether its arguments and results have the attribute `te.backward`.
  bool isJoinedBackward() const { return isBackward; }

  SmallVector<BlockArgument> getArguments() const;
  /// Among those of the function.
  SmallVector<unsigned> getResultIndices() const;
  SmallVector<OpOperand *> getReturned() const;

  /// Without the op that ends them.
  llvm::iterator_range<Block::iterator> getOps() const;
  /// The op that ends them: a return, or the te.begin_backward.
  Operation *getEnd() const;

private:
  EntryPoint(BeginBackwardOp boundary, bool isBackward)
      : function(cast<func::FuncOp>(boundary->getParentOp())), boundary(boundary),
        isBackward(isBackward) {}

  func::FuncOp function;
  BeginBackwardOp boundary;
  bool isBackward = false;
};

/// Null unless the step is joined.
BeginBackwardOp findBoundary(ModuleOp module);

/// In the module's order. A joined step gives its forward pass, and then its backward pass.
SmallVector<EntryPoint> getEntryPoints(ModuleOp module);

/// As verifyProgram, but the step may be joined.
LogicalResult verifyJoinedProgram(ModuleOp module);

} // namespace mlir::te

#endif // TE_DIALECTS_TE_ENTRYPOINTS_H
