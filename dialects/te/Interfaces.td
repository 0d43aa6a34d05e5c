#ifndef TE_INTERFACES_TD
#define TE_INTERFACES_TD

include "mlir/IR/Interfaces.td"

class TE_Getter<string type, string name, string summary> : InterfaceMethod<summary, type, name>;

// For what only some of the ops can have.
class TE_OptionalGetter<string type, string name, string summary>
    : InterfaceMethod<summary # " Null if there is none.", type, name, (ins),
        "if constexpr (requires { $_op." # name # "(); }) return $_op." # name # "(); "
        # "else return nullptr;">;

def TE_GemmOpInterface : OpInterface<"GemmOpInterface"> {
  let cppNamespace = "::mlir::te";
  let description = [{
    One of the three matrix products of a layer: grouped or not, and of floats or of codes.
  }];
  let methods = [
    TE_Getter<"::mlir::te::GemmRole", "getRole", "Which of the three it is.">,
    TE_Getter<"::mlir::StringAttr", "getLayerAttr", "The name of the layer.">,
    TE_Getter<"::mlir::OpOperand &", "getLhsMutable", "The left operand.">,
    TE_Getter<"::mlir::OpOperand &", "getRhsMutable", "The right operand.">,
    TE_Getter<"::mlir::te::Direction", "getLhsDirection", "How the left operand is summed.">,
    TE_Getter<"::mlir::te::Direction", "getRhsDirection", "How the right operand is summed.">,
    TE_OptionalGetter<"::mlir::Value", "getBias", "What is added to each row.">,
    TE_OptionalGetter<"::mlir::Value", "getAlpha", "What multiplies the product.">,
    TE_OptionalGetter<"::mlir::Value", "getGroups", "The table that cuts the rows.">,
    TE_OptionalGetter<"::mlir::te::RecipeAttr", "getRecipeAttr", "The op's own recipe.">
  ];
  let extraClassDeclaration = [{
    Value getLhs() { return getLhsMutable().get(); }
    Value getRhs() { return getRhsMutable().get(); }
    /// Whether the operands are codes.
    bool isScaled() { return ::llvm::isa<QuantizedType>(getLhs().getType()); }
    /// As in "fc.wgrad".
    std::string getLabel() { return getLayerAttr().str() + "." + stringifyGemmRole(getRole()).str(); }
  }];
}

// For a GEMM of codes.
defvar TE_DirectionsOfTypes = [{
  Direction getLhsDirection() { return getLhs().getType().getDirection(); }
  Direction getRhsDirection() { return getRhs().getType().getDirection(); }
}];

#endif // TE_INTERFACES_TD
