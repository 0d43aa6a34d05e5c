// RUN: te-opt %s -te-lower-dense -te-apply-recipe=recipe=delayed -split-input-file \
// RUN:   -verify-diagnostics | FileCheck %s
// RUN: te-opt %s -te-lower-dense -te-apply-recipe='recipe=delayed keep-bf16=proj' -split-input-file \
// RUN:   -verify-diagnostics | FileCheck %s --check-prefix=KEPT

// KEPT: te.record_amax %{{.*}}[6]

!t = tensor<8x8xf32>

// The listed layers come first, whether the program has them or not.
// CHECK-LABEL: func @forward
// CHECK-SAME:    te.slots = ["qkv.input", "qkv.weight", "qkv.grad_output", "proj.input", "proj.weight", "proj.grad_output", "own.input", "own.weight", "own.grad_output"]
// CHECK:         te.record_amax %{{.*}}[6]
// CHECK:         te.record_amax %{{.*}}[3]
module attributes {te.slot_layers = ["qkv", "proj"]} {
  func.func @forward(%x: !t, %w: !t) -> !t {
    %h = te.dense %x, %w contract [1] x [1] {layer = "own"} : (!t, !t) -> !t
    %y = te.dense %h, %w contract [1] x [1] {layer = "proj"} : (!t, !t) -> !t
    return %y : !t
  }
}

// -----

// expected-error @+1 {{it is a list of the names of layers}}
module attributes {te.slot_layers = "qkv"} {
}
