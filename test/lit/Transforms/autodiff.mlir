// RUN: te-opt %s -te-autodiff -te-split-step -split-input-file | FileCheck %s
// A program that has a backward is left alone.
// RUN: te-opt %s -te-autodiff -te-split-step -te-autodiff -te-split-step -split-input-file \
// RUN:   | FileCheck %s

!x = tensor<4x8xbf16>
!y = tensor<4x6xbf16>
!w = tensor<6x8xbf16>

// A linear layer saves nothing.
// CHECK-LABEL: func @forward
// CHECK-NOT: saved
// CHECK: func @backward
// CHECK-SAME: %[[DY:.*]]: tensor<4x6xbf16> {te.name = "grad.y", te.role = #te.role<output_gradient>}
// CHECK-SAME: %[[X:.*]]: tensor<4x8xbf16> {te.name = "x"
// CHECK-SAME: %[[W:.*]]: tensor<6x8xbf16> {te.name = "w", te.role = #te.role<parameter>})
// CHECK-SAME: "grad.x", te.role = #te.role<gradient>{{.*}}"grad.w"{{.*}}"grad.arg2"
// CHECK-NEXT: %[[DB:.*]] = te.column_sum %[[DY]]
// CHECK-NEXT: %[[DX:.*]] = te.gemm dgrad %[[DY]] rowwise, %[[W]] columnwise {layer = "fc"}
// CHECK-NEXT: %[[DW:.*]] = te.gemm wgrad %[[DY]] columnwise, %[[X]] columnwise {layer = "fc"}
// CHECK-NEXT: return %[[DX]], %[[DW]], %[[DB]]
func.func @forward(%x: !x {te.name = "x"}, %w: !w {te.name = "w", te.role = #te.role<parameter>},
                   %b: tensor<6xbf16>) -> (!y {te.name = "y"}) {
  %y = te.gemm fprop %x rowwise, %w rowwise, %b {layer = "fc"} : (!x, !w, tensor<6xbf16>) -> !y
  return %y : !y
}

// -----

!t = tensor<8x8xf32>

// A frozen weight gets no wgrad, so its layer's input is not saved. An unused input gets zeros.
// CHECK-LABEL: func @forward
// CHECK-NOT: saved
// CHECK: func @backward
// CHECK-NEXT: te.gemm dgrad %arg0 rowwise, %arg2 rowwise
// CHECK-NEXT: %[[DX:.*]] = te.activation_grad relu
// CHECK-NEXT: %[[ZEROS:.*]] = te.zeros
// CHECK-NEXT: return %[[DX]], %[[ZEROS]] :
func.func @forward(%x: !t, %w: !t {te.frozen}, %unused: !t) -> !t {
  %a = te.activation relu %x : (!t) -> !t
  %y = te.gemm fprop %a rowwise, %w columnwise {layer = "fc"} : (!t, !t) -> !t
  return %y : !t
}

// -----

!t = tensor<8x8xf32>
!both = tensor<16x8xf32>

// Joined weights are joined again, and their gradients are slices of one wgrad.
// CHECK-LABEL: func @forward
// CHECK-NOT: saved
// CHECK: func @backward
// CHECK-NEXT: te.concat %arg2, %arg3 axis 0
// CHECK-NEXT: te.gemm dgrad
// CHECK-NEXT: %[[DW:.*]] = te.gemm wgrad
// CHECK-NEXT: te.slice %[[DW]] axis 0 from 0
// CHECK-NEXT: te.slice %[[DW]] axis 0 from 8
func.func @forward(%x: !t, %gate: !t, %up: !t) -> tensor<8x16xf32> {
  %w = te.concat %gate, %up axis 0 : (!t, !t) -> !both
  %y = te.gemm fprop %x rowwise, %w rowwise {layer = "fc"} : (!t, !both) -> tensor<8x16xf32>
  return %y : tensor<8x16xf32>
}

// -----

!whole = tensor<4x8xf32>
!part = tensor<4x4xf32>

// Saved slices that cover their source give way to it, and their gradients are one concat.
// CHECK-LABEL: func @forward
// CHECK: %[[SUM:.*]] = te.add
// CHECK: return %{{[0-9]+}}, %{{[0-9]+}}, %[[SUM]] :
// CHECK: func @backward
// CHECK: %[[RIGHT:.*]] = te.activation_grad gelu
// CHECK: %[[LEFT:.*]] = te.activation_grad relu
// CHECK-NEXT: %[[BOTH:.*]] = te.concat %[[LEFT]], %[[RIGHT]] axis 1
// CHECK-NEXT: te.add %[[BOTH]], %[[BOTH]]
func.func @forward(%x: !whole) -> (!part, !part) {
  %sum = te.add %x, %x : (!whole, !whole) -> !whole
  %left = te.slice %sum axis 1 from 0 : (!whole) -> !part
  %right = te.slice %sum axis 1 from 4 : (!whole) -> !part
  %a = te.activation relu %left : (!part) -> !part
  %b = te.activation gelu %right : (!part) -> !part
  return %a, %b : !part, !part
}

// -----

!whole = tensor<4x8xf32>
!part = tensor<4x4xf32>

// A lone slice is saved by itself. Gaps are zeros, and slices that overlap are summed.
// CHECK-LABEL: func @forward
// CHECK: %[[INNER:.*]] = te.slice %{{.*}} axis 1 from 1
// CHECK: return %{{[0-9]+}}, %{{[0-9]+}}, %[[INNER]] :
// CHECK: func @backward
// CHECK-NEXT: %[[A:.*]] = te.activation_grad
// CHECK-NEXT: %[[ONE:.*]] = te.zeros : tensor<4x1xf32>
// CHECK-NEXT: %[[THREE:.*]] = te.zeros : tensor<4x3xf32>
// CHECK-NEXT: %[[FIRST:.*]] = te.concat %[[ONE]], %[[A]], %[[THREE]] axis 1
// CHECK-NEXT: %[[FOUR:.*]] = te.zeros : tensor<4x4xf32>
// CHECK-NEXT: %[[SECOND:.*]] = te.concat %[[FOUR]], %arg1 axis 1
// CHECK-NEXT: te.add %[[FIRST]], %[[SECOND]]
func.func @forward(%x: !whole) -> (!part, !part) {
  %sum = te.add %x, %x : (!whole, !whole) -> !whole
  %inner = te.slice %sum axis 1 from 1 : (!whole) -> !part
  %right = te.slice %sum axis 1 from 4 : (!whole) -> !part
  %a = te.activation relu %inner : (!part) -> !part
  return %a, %right : !part, !part
}

// -----

!t = tensor<1x4x8xf32>
!lse = tensor<1x2x4xf32>

// Attention's output is saved although the caller gets it too. Dropout saves no mask.
// CHECK-LABEL: func @forward
// CHECK: %[[DROPPED:.*]] = te.dropout
// CHECK: %[[TURNED:.*]] = te.rope
// CHECK: %[[OUT:.*]], %[[LSE:.*]] = te.attention
// CHECK: return %[[OUT]], %[[DROPPED]], %[[TURNED]], %[[OUT]], %[[LSE]] :
// CHECK: func @backward
// CHECK-NEXT: te.attention_grad
// CHECK-NEXT: te.add %query_grad, %key_grad
// CHECK-NEXT: te.rope {{.*}} {head_dim = 4 : i64, inverse}
// CHECK: te.dropout {{.*}} stream = 3
func.func @forward(%x: !t, %positions: tensor<1x4xi32>, %seed: tensor<2xi64>) -> !t {
  %d = te.dropout %x, %seed {rate = 0.5 : f32, stream = 3} : (!t, tensor<2xi64>) -> !t
  %q = te.rope %d, %positions {head_dim = 4} : (!t, tensor<1x4xi32>) -> !t
  %y, %lse = te.attention %q, %q, %d <heads = 2, kv_heads = 2> : (!t, !t, !t) -> (!t, !lse)
  return %y : !t
}
