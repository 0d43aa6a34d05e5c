// RUN: te-opt %s -split-input-file -verify-diagnostics

// expected-error @+1 {{a name is a string}}
func.func private @name(tensor<2xf32> {te.name = 3})

// -----

// expected-error @+1 {{a role is written as in}}
func.func private @role(tensor<2xf32> {te.role = "input"})

// -----

// expected-error @+1 {{only a result has that role}}
func.func private @argument_role(tensor<2xf32> {te.role = #te.role<output>})

// -----

// expected-error @+1 {{only an argument has that role}}
func.func private @result_role() -> (tensor<2xf32> {te.role = #te.role<input>})

// -----

// expected-error @+1 {{marks only inputs and parameters}}
func.func private @frozen() -> (tensor<2xf32> {te.frozen})

// -----

// expected-error @+1 {{but it takes no value; the function's name is the entry point's}}
func.func private @entry() attributes {te.entry = "step"}

// -----

// expected-error @+1 {{on a state argument}}
func.func private @initial(tensor<2xf32> {te.initial = 1.0})

// -----

// expected-error @+1 {{lists a string for each index}}
func.func private @slots(tensor<2xf32> {te.role = #te.role<state>, te.slots = ["a"]})

// -----

// expected-error @+1 {{unknown attribute te.froze}}
func.func private @misspelt(tensor<2xf32> {te.froze})

// -----

// expected-error @+1 {{give each '?' a name and a bound}}
func.func private @unbounded(tensor<?xf32> {te.name = "x"})

// -----

func.func @g6_misspelt(%x: tensor<2x8xf32>, %gamma: tensor<8xf32>) {
  // expected-error @+1 {{unknown attribute "eps"; it takes "epsilon", "kind", "zero_centered"}}
  %y = te.norm rms %x, %gamma {eps = 0.5 : f32} : (tensor<2x8xf32>, tensor<8xf32>) -> tensor<2x8xf32>
  return
}

// -----

func.func @g6_prefixed(%x: tensor<2x8xf32>) {
  %y = te.copy %x {other.note} : (tensor<2x8xf32>) -> tensor<2x8xf32>
  // expected-error @+1 {{has the attribute "te.frozen", which no op takes}}
  %z = te.copy %x {te.frozen} : (tensor<2x8xf32>) -> tensor<2x8xf32>
  return
}
