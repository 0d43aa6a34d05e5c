// RUN: split-file %s %t
// RUN: te-opt %t/derived.mlir -te-autodiff | te-opt | FileCheck %t/derived.mlir
// RUN: not te-opt %t/derived.mlir -te-autodiff -te-legalize 2>&1 | FileCheck %s --check-prefix=JOINED
// JOINED: @forward still holds the backward pass; run te-split-step
// RUN: te-opt %t/written.mlir -te-autodiff -canonicalize -cse -te-split-step \
// RUN:   | FileCheck %t/written.mlir --implicit-check-not=te.repeated --implicit-check-not=te.backward
// RUN: te-opt %t/invalid.mlir -split-input-file -verify-diagnostics

//--- derived.mlir
!t = tensor<8x8xf32>

// CHECK: func @forward(%[[X:.*]]: tensor<8x8xf32> {te.name = "x"},
// CHECK-SAME: %[[DY:.*]]: tensor<8x8xf32> {te.backward, te.name = "grad.y"
// CHECK-SAME: {te.name = "y"}, tensor<8x8xf32> {te.backward, te.name = "grad.x"
// CHECK-NEXT: %[[H:.*]] = te.activation relu %[[X]]
// CHECK-NEXT: %[[Y:.*]] = te.activation gelu %[[H]]
// CHECK-NEXT: te.begin_backward
// CHECK-NEXT: %[[DH:.*]] = te.activation_grad gelu %[[DY]], %[[H]]
// CHECK-NEXT: %[[DX:.*]] = te.activation_grad relu %[[DH]], %[[X]]
// CHECK-NEXT: return %[[Y]], %[[DX]]
// CHECK-NOT: func
func.func @forward(%x: !t {te.name = "x"}) -> (!t {te.name = "y"}) {
  %h = te.activation relu %x : (!t) -> !t
  %y = te.activation gelu %h : (!t) -> !t
  return %y : !t
}

//--- written.mlir
!t = tensor<8x8xf32>

// What a program's own backward computes again is not saved in its place.
// CHECK-LABEL: func @forward
// CHECK-NOT: saved
// CHECK-LABEL: func @backward
// CHECK-NEXT: %[[H:.*]] = te.activation relu
// CHECK-NEXT: te.activation_grad gelu %{{.*}}, %[[H]]
func.func @forward(%x: !t {te.name = "x"}) -> (!t {te.name = "y"}) {
  %h = te.activation relu %x : (!t) -> !t
  %y = te.activation gelu %h : (!t) -> !t
  return %y : !t
}
func.func @backward(%x: !t {te.name = "x"}, %dy: !t {te.name = "dy"}) -> (!t {te.name = "dh"}) {
  %h = te.activation relu %x : (!t) -> !t
  %dh = te.activation_grad gelu %dy, %h : (!t, !t) -> !t
  return %dh : !t
}

//--- invalid.mlir
func.func @begin_backward_c1() {
  // expected-error @+1 {{must stand once in a @forward}}
  te.begin_backward
  return
}

// -----

func.func @forward(%dy: tensor<8xf32> {te.backward}) {
  // expected-error @+1 {{uses a value of the backward pass; move it behind te.begin_backward}}
  %copy = te.copy %dy : (tensor<8xf32>) -> tensor<8xf32>
  te.begin_backward
  return
}

// -----

// expected-error @+1 {{result #0 is a value of the backward pass; mark it te.backward}}
func.func @forward() -> tensor<8xf32> {
  te.begin_backward
  %zeros = te.zeros : tensor<8xf32>
  return %zeros : tensor<8xf32>
}
