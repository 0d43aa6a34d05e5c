#ifndef TE_DIFFERENTIABLE_TD
#define TE_DIFFERENTIABLE_TD

include "mlir/IR/Interfaces.td"

def TE_DifferentiableOpInterface : OpInterface<"DifferentiableOpInterface"> {
  let cppNamespace = "::mlir::te";
  let description = [{
    An op with a gradient rule. An op declines one by the trait `NoGradient`, and a composite that
    does neither is differentiated through its decomposition.
  }];
  let methods = [
    InterfaceMethod<"Whether a gradient flows from a result to an operand.", "bool",
      "passesGradient", (ins "::mlir::OpResult":$result, "::mlir::OpOperand &":$operand)>,
    InterfaceMethod<"Fails, with a diagnostic, for a form of the op that the rule does not cover.",
      "::llvm::LogicalResult", "verifyDifferentiable",
      (ins "const ::mlir::te::Activity &":$activity)>,
    InterfaceMethod<"Given the gradients of the results, adds to those of the operands.", "void",
      "backpropagate", (ins "const ::mlir::te::Pullback &":$pullback)>
  ];
}

#endif // TE_DIFFERENTIABLE_TD
