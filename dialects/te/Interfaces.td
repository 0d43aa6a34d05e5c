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

def TE_DimensionMappingOpInterface : OpInterface<"DimensionMappingOpInterface"> {
  let cppNamespace = "::mlir::te";
  let description = [{
    An op that goes over one matrix, and says how its operands and results line up with that.
    Fusion and sharding need to know no more of it.
  }];
  let methods = [
    InterfaceMethod<"A type with the shape of the matrix.", "::mlir::Type", "getDomain", (ins), "",
      "return $_op->getResult(0).getType();">,
    InterfaceMethod<"How an operand lines up.", "::mlir::te::Mapping", "getOperandMapping",
      (ins "::mlir::OpOperand &":$operand)>,
    InterfaceMethod<"How a result lines up.", "::mlir::te::Mapping", "getResultMapping",
      (ins "::mlir::OpResult":$result), "",
      "return result.getResultNumber() == 0 ? Mapping::Full : Mapping::Opaque;">,
    InterfaceMethod<"How many neighbouring columns it needs together, or 0 if each stands alone.",
      "int64_t", "getSegmentColumns", (ins), "", "return 0;">
  ];
}
class TE_Mapped<list<string> overridden = []>
    : DeclareOpInterfaceMethods<TE_DimensionMappingOpInterface, overridden>;

def TE_CompositeOpInterface : OpInterface<"CompositeOpInterface"> {
  let cppNamespace = "::mlir::te";
  let description = [{
    An op that stands for simpler ones. The kernel generator never sees it.
  }];
  let methods = [
    InterfaceMethod<"Builds those ops, and gives what stands for each result.",
      "::llvm::SmallVector<::mlir::Value>", "decompose",
      (ins "::mlir::ImplicitLocOpBuilder &":$builder)>,
    InterfaceMethod<"What reports call those ops, or nothing if they go by their own names.",
      "std::string", "getCompositeLabel", (ins), "",
      "return $_op->getName().stripDialect().str();">
  ];
}
class TE_Composite<list<string> overridden = []>
    : DeclareOpInterfaceMethods<TE_CompositeOpInterface, overridden>;

def TE_TiedOpInterface : OpInterface<"TiedOpInterface"> {
  let cppNamespace = "::mlir::te";
  let description = [{
    An op that writes a result over one of its operands.
  }];
  let methods = [
    InterfaceMethod<"The operand whose memory a result takes, or null.", "::mlir::OpOperand *",
      "getTiedOperand", (ins "::mlir::OpResult":$result)>
  ];
}
defvar TE_Tied = DeclareOpInterfaceMethods<TE_TiedOpInterface>;

def TE_BitExact : OpInterface<"BitExactOpInterface"> {
  let cppNamespace = "::mlir::te";
  let description = [{
    An op for which equal operands may give equal bits on every device.
  }];
  let methods = [
    InterfaceMethod<"Whether they do.", "bool", "isBitExact", (ins), "", "return true;">
  ];
}
defvar TE_BitExactIf = DeclareOpInterfaceMethods<TE_BitExact, ["isBitExact"]>;

// For a GEMM of codes.
defvar TE_DirectionsOfTypes = [{
  Direction getLhsDirection() { return getLhs().getType().getDirection(); }
  Direction getRhsDirection() { return getRhs().getType().getDirection(); }
}];

#endif // TE_INTERFACES_TD
