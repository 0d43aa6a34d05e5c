// RUN: te-opt %s -split-input-file -te-autodiff -te-split-step | FileCheck %s
// RUN: te-opt %s -split-input-file -te-autodiff=fp32-gradients=w -te-split-step \
// RUN:   | FileCheck %s --check-prefix=WIDE

!x = tensor<4x8xbf16>
!w = tensor<8xbf16>

// One map repeats what it needs, and a sum follows for the operand that was broadcast.
// CHECK-LABEL: func @backward
// CHECK: %[[TERMS:.*]]:2 = te.map (%[[A:[^ ]*]] = %{{[^ ]*}}, %[[B:[^ ]*]] = %{{[^ ]*}}, %[[G:[^ ]*]] = %{{[^ ]*}}) {te.label = "gate_grad"}
// CHECK-SAME: -> (tensor<4x8xbf16>, tensor<4x8xf32>)
// CHECK-NEXT: math.tanh %[[A]] fastmath<afn>
// CHECK-NOT: arith.addf
// CHECK: te.yield
// CHECK: te.reduce sum %[[TERMS]]#1 per_column {te.label = "gate_grad", width = 8 : i64} : (tensor<4x8xf32>) -> tensor<8xbf16>
// WIDE-LABEL: func @backward
// WIDE: te.reduce sum {{.*}} -> tensor<8xf32>
// WIDE-NEXT: return
func.func @forward(%x: !x, %w: !w {te.name = "w"}) -> !x {
  %y = te.map (%a = %x, %b = %w) {te.label = "gate"} : (!x, !w) -> !x {
    %t = math.tanh %a fastmath<afn> : f32
    %p = arith.mulf %t, %b : f32
    te.yield %p : f32
  }
  return %y : !x
}

// -----

!x = tensor<4x8xbf16>

// What only feeds te.stop_gradient or an integer needs no gradient, and nothing is saved for it.
// CHECK-LABEL: func @forward
// CHECK-NOT: saved
// CHECK: func @backward(%[[G:[^:]*]]:
// CHECK-NEXT: te.map (%{{[^ ]*}} = %[[G]]) :
// CHECK-NEXT: arith.negf
// CHECK-NEXT: te.yield
// WIDE-LABEL: func @backward
// WIDE-NEXT: te.map {{.*}} -> tensor<4x8xf32>
func.func @forward(%w: !x {te.name = "w"}) -> (!x, tensor<4x8xi1>) {
  %amax = te.amax %w : (!x) -> tensor<f32>
  %shift = te.stop_gradient %amax : (tensor<f32>) -> tensor<f32>
  %y:2 = te.map (%a = %w, %b = %shift, %c = %amax)
      : (!x, tensor<f32>, tensor<f32>) -> (!x, tensor<4x8xi1>) {
    %gap = arith.subf %b, %a : f32
    %is_largest = arith.cmpf oeq, %a, %c : f32
    te.yield %gap, %is_largest : f32, i1
  }
  return %y#0, %y#1 : !x, tensor<4x8xi1>
}

// -----

// A composite without a rule goes through its decomposition.
// CHECK-LABEL: func @forward
// CHECK: te.reduce sum {{.*}} per_column {te.label = "column_sum"
// CHECK: func @backward
// CHECK-NEXT: te.map {{.*}} {te.label = "column_sum_grad"} : (tensor<8xbf16>) -> tensor<4x8xbf16>
// CHECK: te.scatter_add_rows {{.*}} {rows = 5 : i64} {{.*}} -> tensor<5x8xbf16>
// WIDE-LABEL: func @backward
// WIDE: te.scatter_add_rows {{.*}} -> tensor<5x8xf32>
// WIDE-NEXT: return
func.func @forward(%w: tensor<5x8xbf16> {te.name = "w"}, %i: tensor<4xi32>) -> tensor<8xbf16> {
  %x = te.gather_rows %w, %i : (tensor<5x8xbf16>, tensor<4xi32>) -> tensor<4x8xbf16>
  %y = te.column_sum %x : (tensor<4x8xbf16>) -> tensor<8xbf16>
  return %y : tensor<8xbf16>
}
