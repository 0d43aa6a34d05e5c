#ifndef TE_PLAN_BASE_TD
#define TE_PLAN_BASE_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"

def Plan_Dialect : Dialect {
  let name = "te_plan";
  let cppNamespace = "::mlir::te::plan";
  let summary = "Buffers, launches and library calls";
  let description = [{
    The commands that the runtime replays. Each entry point stays behind as a declaration that
    gives its signature. Sizes that vary are affine maps whose symbols are the program's run-time
    dimensions.

    A command runs on the caller's stream, number 0, unless `te_plan.stream` names another. With
    `te_plan.spare_sms`, a GEMM leaves so many multiprocessors free. `te_plan.raises` lists the
    inputs in which a launch only raises maxima, which other launches may do at the same time.

    This dialect is the compiler's own, and may change in any release.
  }];
  let dependentDialects = ["::mlir::te::TEDialect", "::mlir::te::kernel::KernelDialect"];
  let useDefaultTypePrinterParser = 1;
}

class Plan_Op<string mnemonic, list<Trait> traits = []> : Op<Plan_Dialect, mnemonic, traits>;

def Plan_Space : I32EnumAttr<"Space", "where a buffer lies", [
    I32EnumAttrCase<"Tensor", 0, "tensor">, I32EnumAttrCase<"Saved", 1, "saved">,
    I32EnumAttrCase<"Workspace", 2, "workspace">]> {
  let cppNamespace = "::mlir::te::plan";
}

// The cases have the numbers of the artifact's ScaleMode.
def Plan_ScaleMode : I32EnumAttr<"ScaleMode", "which codes share a scale", [
    I32EnumAttrCase<"Vector128", 1, "vector128">, I32EnumAttrCase<"Square128", 2, "square128">,
    I32EnumAttrCase<"Vector32", 3, "vector32">, I32EnumAttrCase<"Vector16", 4, "vector16">]> {
  let cppNamespace = "::mlir::te::plan";
}

// The cases have the numbers of the artifact's Pattern.
def Plan_Pattern : I32EnumAttr<"Pattern", "what ranks do with their buffers", [
    I32EnumAttrCase<"AllGather", 0, "all_gather">,
    I32EnumAttrCase<"ReduceScatter", 1, "reduce_scatter">,
    I32EnumAttrCase<"AllReduceSum", 2, "all_reduce_sum">,
    I32EnumAttrCase<"AllReduceMax", 3, "all_reduce_max">,
    I32EnumAttrCase<"AllToAll", 4, "all_to_all">,
    I32EnumAttrCase<"Exchange", 5, "exchange">]> {
  let cppNamespace = "::mlir::te::plan";
}

def Plan_EventType : TypeDef<Plan_Dialect, "Event"> {
  let mnemonic = "event";
  let summary = "The moment at which a stream has finished its commands so far";
}

#endif // TE_PLAN_BASE_TD
