// RUN: te-opt %s -te-lower-dense -te-autodiff -te-apply-recipe=recipe=delayed -te-fuse-casts \
// RUN:   -te-split-step=save-minimal -canonicalize -split-input-file | FileCheck %s

!t = tensor<8x8xbf16>
!v = tensor<8xbf16>

// Only the activation's input and the four scales are saved.
// CHECK-LABEL: func @forward
// CHECK-NOT: columnwise
// CHECK: return {{.*}} : tensor<8x8xbf16>, tensor<6x1024xf32>,
// CHECK-SAME: {{^}} tensor<f32>, tensor<f32>, tensor<8x8xbf16>, tensor<f32>, tensor<f32>{{$}}

// CHECK-LABEL: func @backward
// CHECK: te.record_amax %{{.*}}[5]
// CHECK-NOT: te.record_amax
// CHECK: %[[ACTIVE:.*]] = te.activation gelu %arg{{.*}} -> tensor<8x8xf32>
// CHECK-NEXT: te.quantize %[[ACTIVE]], %arg{{.*}} -> !te.quantized<{{.*}}, columnwise>
// CHECK-NEXT: te.scaled_gemm wgrad
// CHECK: te.record_amax %{{.*}}[2]
// CHECK-NOT: te.record_amax
// CHECK: %[[NORMED:.*]] = te.norm rms %arg
// CHECK-NEXT: te.quantize %[[NORMED]], %arg
func.func @forward(%x: !t, %gamma: !v, %up: !t, %down: !t) -> !t {
  %n = te.norm rms %x, %gamma : (!t, !v) -> !t
  %h = te.dense %n, %up contract [1] x [1] : (!t, !t) -> !t
  %a = te.activation gelu %h : (!t) -> !t
  %y = te.dense %a, %down contract [1] x [1] : (!t, !t) -> !t
  return %y : !t
}

// -----

!t = tensor<8x8xbf16>

// Backward does not have the sum, which is larger than its cast: the cast stays saved.
// CHECK-LABEL: func @forward
// CHECK: %[[SUM:.*]] = te.add
// CHECK: %[[PAIR:.*]]:2 = te.quantize %[[SUM]]
// CHECK: return {{.*}}%[[PAIR]]#1
func.func @forward(%x: !t, %w: !t) -> !t {
  %sum = te.add %x, %x : (!t, !t) -> !t
  %y = te.dense %sum, %w contract [1] x [1] : (!t, !t) -> !t
  return %y : !t
}
