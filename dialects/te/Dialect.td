#ifndef TE_DIALECT_TD
#define TE_DIALECT_TD

include "mlir/IR/OpBase.td"

def TE_Dialect : Dialect {
  let name = "te";
  let cppNamespace = "::mlir::te";
  let summary = "Transformer layers, their gradients and their low-precision casts";
  let description = [{
    Most ops see a tensor as a matrix: its last dimension gives the columns, and all the others
    together the rows. Heads lie side by side along the columns. Arithmetic is FP32, rounded once
    to the element type of the result, so every rounding of a program can be read off its types.
  }];
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
  let extraClassDeclaration = [{
    void registerAttributesAndTypes();
  }];
}

#endif // TE_DIALECT_TD
