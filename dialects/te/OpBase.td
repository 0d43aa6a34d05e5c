#ifndef TE_OP_BASE_TD
#define TE_OP_BASE_TD

include "dialects/te/Interfaces.td"
include "dialects/te/Types.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

// G6
def TE_KnownAttributes : NativeOpTrait<"KnownAttributes"> {
  let cppNamespace = "::mlir::te";
}

class TE_Op<string mnemonic, list<Trait> traits = []>
    : Op<TE_Dialect, mnemonic, !listconcat([Pure, TE_KnownAttributes], traits)> {
  // Ends every assembly format.
  string types = " attr-dict `:` functional-type(operands, results)";
  let assemblyFormat = "operands" # types;
  let hasVerifier = 1;
}

#endif // TE_OP_BASE_TD
