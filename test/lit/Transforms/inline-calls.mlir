// RUN: te-opt %s -te-inline-calls -split-input-file -verify-diagnostics | FileCheck %s

!t = tensor<8x8xf32>

// CHECK-NOT: func private
// CHECK-LABEL: func @forward
// CHECK-NEXT: %[[FIRST:.*]] = te.activation relu %arg0
// CHECK-NEXT: %[[SECOND:.*]] = te.activation relu %[[FIRST]]
// CHECK-NEXT: %[[SUM:.*]] = te.add %[[SECOND]], %arg0
// CHECK-NEXT: return %[[SUM]]
// CHECK-LABEL: func @other
// CHECK-NEXT: te.activation relu %arg0
// CHECK-NOT: func private
func.func private @relu(%x: !t) -> !t {
  %y = te.activation relu %x : (!t) -> !t
  return %y : !t
}
func.func @forward(%x: !t) -> !t {
  %y, %same = call @twice(%x) : (!t) -> (!t, !t)
  %sum = te.add %y, %same : (!t, !t) -> !t
  return %sum : !t
}
func.func @other(%x: !t) -> !t attributes {te.entry} {
  %y = call @relu(%x) : (!t) -> !t
  return %y : !t
}
func.func private @twice(%x: !t) -> (!t, !t) {
  %once = call @relu(%x) : (!t) -> !t
  %y = call @relu(%once) : (!t) -> !t
  return %y, %x : !t, !t
}

// -----

func.func @forward() {
  call @ping() : () -> ()
  return
}
func.func private @ping() {
  call @pong() : () -> ()
  return
}
func.func private @pong() {
  // expected-error @+1 {{@ping calls itself, but a program is straight-line code}}
  call @ping() : () -> ()
  return
}

// -----

func.func @forward() {
  // expected-error @+1 {{@other cannot be called; call only a private function}}
  call @other() : () -> ()
  return
}
func.func @other() attributes {te.entry} { return }

// -----

func.func @forward() {
  // expected-error @+1 {{@external must have a body of one block}}
  call @external() : () -> ()
  return
}
func.func private @external()

// -----

func.func @forward(%x: tensor<f32>) {
  // expected-error @+1 {{@helper has attributes on its arguments or results}}
  call @helper(%x) : (tensor<f32>) -> ()
  return
}
func.func private @helper(%x: tensor<f32> {te.frozen}) { return }
