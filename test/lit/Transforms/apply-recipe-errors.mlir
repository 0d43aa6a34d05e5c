// RUN: te-opt %s -te-lower-dense -te-apply-recipe=recipe=delayed -split-input-file \
// RUN:   -verify-diagnostics

!t = tensor<8x8xf32>

func.func @forward(%x: !t) -> !t {
  %h = te.dense %x, %x contract [1] x [1] {layer = "fc"} : (!t, !t) -> !t
  // expected-error @+1 {{layer "fc" has the recipes #te.recipe<delayed> and #te.recipe<current>}}
  %y = te.dense %h, %x contract [1] x [1] {layer = "fc", recipe = #te.recipe<current>}
      : (!t, !t) -> !t
  return %y : !t
}

// -----

!t = tensor<8x8xf32>

func.func @forward(%x: !t) -> !t {
  %h = te.dense %x, %x contract [1] x [1] {layer = "fc"} : (!t, !t) -> !t
  // expected-error @+1 {{layer "fc" sums over both dimensions of its weight}}
  %y = te.dense %h, %x contract [1] x [0] {layer = "fc"} : (!t, !t) -> !t
  return %y : !t
}

// -----

!t = tensor<8x8xf32>

// expected-error @+1 {{delayed layers must agree on history, algorithm and te_exact}}
module {
  func.func @forward(%x: !t) -> !t {
    %h = te.dense %x, %x contract [1] x [1] : (!t, !t) -> !t
    %y = te.dense %h, %x contract [1] x [1] {recipe = #te.recipe<delayed, history = 2>}
        : (!t, !t) -> !t
    return %y : !t
  }
}

// -----

!t = tensor<8x8xf32>

// expected-error @+1 {{delayed scaling adds a tensor named "scale", but the program has one}}
func.func @forward(%x: !t {te.name = "scale"}) -> !t {
  %y = te.dense %x, %x contract [1] x [1] : (!t, !t) -> !t
  return %y : !t
}
