// Part of Attributes.td: the list of activations. docs/extending.md says how to add one.

class TE_Parameter<string label, string value, bit mustBePositive = false> {
  string description = label # " = " # value # !if(mustBePositive, " (positive)", "");
  string initializer = "{" # value # "f, " # !if(mustBePositive, "true", "false") # "}";
}

class TE_ActivationCase<string symbol, int value, string keyword, string definition,
                        list<TE_Parameter> taken = []> : TE_Case<symbol, value, keyword> {
  list<TE_Parameter> parameters = taken;
  string row = "    | `" # keyword # "` | `" # definition # "` | "
               # !interleave(!foreach(each, taken, each.description), ", ") # " |";
}

// A name that ends in "glu" is gated. The importer and the frontends offer a pair NAME and NAME_glu
// under NAME.
defvar TE_Activations = [
  TE_ActivationCase<"Gelu", 0, "gelu", "x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2">,
  TE_ActivationCase<"Geglu", 1, "geglu", "gelu(a) * b">,
  TE_ActivationCase<"ErfGelu", 2, "erf_gelu", "x * (1 + erf(x / sqrt(2))) / 2">,
  TE_ActivationCase<"ErfGeglu", 3, "erf_geglu", "erf_gelu(a) * b">,
  TE_ActivationCase<"Qgelu", 4, "qgelu", "x * sigmoid(1.702 * x)">,
  TE_ActivationCase<"Qgeglu", 5, "qgeglu", "qgelu(a) * b">,
  TE_ActivationCase<"Silu", 6, "silu", "x * sigmoid(x)">,
  TE_ActivationCase<"Swiglu", 7, "swiglu", "silu(a) * b">,
  TE_ActivationCase<"Relu", 8, "relu", "max(x, 0)">,
  TE_ActivationCase<"Reglu", 9, "reglu", "relu(a) * b">,
  TE_ActivationCase<"Srelu", 10, "srelu", "relu(x)^2">,
  TE_ActivationCase<"Sreglu", 11, "sreglu", "srelu(a) * b">,
  TE_ActivationCase<"Glu", 12, "glu", "sigmoid(a) * b">,
  TE_ActivationCase<"ClampedSwiglu", 13, "clamped_swiglu",
    "min(a, limit) * sigmoid(alpha * min(a, limit)) * (clamp(b, -limit, limit) + offset)", [
    TE_Parameter<"limit", "7.0", true>, TE_Parameter<"alpha", "1.702">,
    TE_Parameter<"offset", "1.0">]>,
  TE_ActivationCase<"SituGlu", 14, "situ_glu",
    "beta1 * tanh(a / beta1) * sigmoid(a) * beta2 * tanh(b / beta2)", [
    TE_Parameter<"beta1", "4.0", true>, TE_Parameter<"beta2", "25.0", true>]>,
  TE_ActivationCase<"Mish", 15, "mish", "x * tanh(softplus(x))">,
  TE_ActivationCase<"MishGlu", 16, "mish_glu", "mish(a) * b">,
];

def TE_Activation : TE_Enum<"Activation", "activation function", TE_Activations>;

defvar TE_ActivationsWithParameters = !filter(case, TE_Activations, !not(!empty(case.parameters)));

defvar TE_ActivationTableRows = !interleave(!foreach(case, TE_Activations, case.row), "\n");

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
