#ifndef TE_OP_BASE_TD
#define TE_OP_BASE_TD

include "dialects/te/Interfaces.td"
include "dialects/te/Types.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

// Traits.h describes these.
class TE_Trait<string name> : NativeOpTrait<name> {
  let cppNamespace = "::mlir::te";
}
def TE_KnownAttributes : TE_Trait<"KnownAttributes">; // G6
def TE_ViewLike : TE_Trait<"ViewLike">;
def TE_MovesData : TE_Trait<"MovesData">;
def TE_Rematerializable : TE_Trait<"Rematerializable">;
def TE_OpaqueDimensions : TE_Trait<"OpaqueDimensions">;
def TE_NoGradient : TE_Trait<"NoGradient">;

// An op says how its dimensions map, and has a gradient rule. It may decline either by the traits
// above, and a composite may leave both to its decomposition. A unit test holds every op to that.
class TE_Op<string mnemonic, list<Trait> traits = []>
    : Op<TE_Dialect, mnemonic, !listconcat([Pure, TE_KnownAttributes], traits)> {
  // Ends every assembly format.
  string types = " attr-dict `:` functional-type(operands, results)";
  let assemblyFormat = "operands" # types;
  let hasVerifier = 1;
}

#endif // TE_OP_BASE_TD
