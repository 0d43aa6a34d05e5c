// Part of Attributes.td: the list of activations. docs/extending.md says how to add one.

class TE_Parameter<string label, string value, bit mustBePositive = false> {
  string description = label # " = " # value # !if(mustBePositive, " (positive)", "");
  string initializer = "{" # value # "f, " # !if(mustBePositive, "true", "false") # "}";
}

class TE_ActivationCase<string symbol, int value, string keyword, list<TE_Parameter> taken = []>
    : TE_Case<symbol, value, keyword> {
  list<TE_Parameter> parameters = taken;
}

// A name that ends in "glu" is gated. The importer and the frontends offer a pair NAME and NAME_glu
// under NAME.
defvar TE_Activations = [
  TE_ActivationCase<"Gelu", 0, "gelu">,
  TE_ActivationCase<"Geglu", 1, "geglu">,
  TE_ActivationCase<"ErfGelu", 2, "erf_gelu">,
  TE_ActivationCase<"ErfGeglu", 3, "erf_geglu">,
  TE_ActivationCase<"Qgelu", 4, "qgelu">,
  TE_ActivationCase<"Qgeglu", 5, "qgeglu">,
  TE_ActivationCase<"Silu", 6, "silu">,
  TE_ActivationCase<"Swiglu", 7, "swiglu">,
  TE_ActivationCase<"Relu", 8, "relu">,
  TE_ActivationCase<"Reglu", 9, "reglu">,
  TE_ActivationCase<"Srelu", 10, "srelu">,
  TE_ActivationCase<"Sreglu", 11, "sreglu">,
  TE_ActivationCase<"Glu", 12, "glu">,
  TE_ActivationCase<"ClampedSwiglu", 13, "clamped_swiglu", [
    TE_Parameter<"limit", "7.0", true>, TE_Parameter<"alpha", "1.702">,
    TE_Parameter<"linear offset", "1.0">]>,
  TE_ActivationCase<"SituGlu", 14, "situ_glu", [
    TE_Parameter<"first beta", "4.0", true>, TE_Parameter<"second beta", "25.0", true>]>,
  TE_ActivationCase<"Mish", 15, "mish">,
  TE_ActivationCase<"MishGlu", 16, "mish_glu">,
];

def TE_Activation : TE_Enum<"Activation", "activation function", TE_Activations>;

defvar TE_ActivationsWithParameters = !filter(case, TE_Activations, !not(!empty(case.parameters)));

// A line of documentation for each.
defvar TE_ActivationParameterList = !interleave(
  !foreach(case, TE_ActivationsWithParameters,
           "    - `" # case.str # "`: "
           # !interleave(!foreach(each, case.parameters, each.description), ", ")), "\n");

def TE_ActivationAttr : EnumAttr<TE_Dialect, TE_Activation, "activation"> {
  let extraClassDeclaration = [{
    struct Parameter {
      float defaultValue;
      bool mustBePositive;
    };
    static ::llvm::SmallVector<Parameter> getParametersOf(Activation kind);
  }];
  let extraClassDefinition =
    "::llvm::SmallVector<$cppClass::Parameter> $cppClass::getParametersOf(Activation kind) {\n"
    # !interleave(!foreach(case, TE_ActivationsWithParameters,
        "  if (kind == Activation::" # case.symbol # ")\n    return {"
        # !interleave(!foreach(each, case.parameters, each.initializer), ", ") # "};\n"), "")
    # "  return {};\n}";
}
