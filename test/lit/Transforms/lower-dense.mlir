// RUN: te-opt %s -te-lower-dense -split-input-file | FileCheck %s

!x = tensor<?x8xbf16, #te.dims<n: 4>>
!y = tensor<?x6xbf16, #te.dims<n: 4>>

// CHECK-LABEL: @layouts
// CHECK-NEXT: te.gemm fprop %arg0 rowwise, %arg1 rowwise, %arg3 {layer = "linear"}
// CHECK-NEXT: te.gemm fprop %arg0 rowwise, %arg2 columnwise
// CHECK-SAME: {layer = "conv", quantized_output, recipe = #te.recipe<current>}
// CHECK-NEXT: return
func.func @layouts(%x: !x, %nk: tensor<6x8xbf16>, %kn: tensor<8x6xbf16>, %b: tensor<6xbf16>) {
  %0 = te.dense %x, %nk, %b contract [1] x [1] {layer = "linear"}
      : (!x, tensor<6x8xbf16>, tensor<6xbf16>) -> !y
  %1 = te.dense %x, %kn contract [1] x [0]
      {layer = "conv", recipe = #te.recipe<current>, quantized_output} : (!x, tensor<8x6xbf16>) -> !y
  return
}

// -----

// The pairs are listed against the order of both operands, which costs no transpose.
// CHECK-LABEL: @several_dimensions
// CHECK-NEXT: %[[X:.*]] = te.reshape %arg0 {{.*}} -> tensor<4x6xf32>
// CHECK-NEXT: %[[W:.*]] = te.reshape %arg1 {{.*}} -> tensor<6x35xf32>
// CHECK-NEXT: %[[B:.*]] = te.reshape %arg2 {{.*}} -> tensor<35xf32>
// CHECK-NEXT: %[[Y:.*]] = te.gemm fprop %[[X]] rowwise, %[[W]] columnwise, %[[B]]
// CHECK-NEXT: te.reshape %[[Y]] {{.*}} -> tensor<4x5x7xf32>
func.func @several_dimensions(%x: tensor<4x2x3xf32>, %w: tensor<2x3x5x7xf32>, %b: tensor<5x7xf32>) {
  %y = te.dense %x, %w, %b contract [2, 1] x [1, 0]
      : (tensor<4x2x3xf32>, tensor<2x3x5x7xf32>, tensor<5x7xf32>) -> tensor<4x5x7xf32>
  return
}

// CHECK-LABEL: @inner_dimensions
// CHECK-NEXT: %[[X:.*]] = te.transpose %arg0 [0, 2, 1]
// CHECK-NEXT: te.transpose %arg1 [0, 2, 1]
// CHECK-NEXT: %[[W:.*]] = te.reshape {{.*}} -> tensor<35x2xf32>
// CHECK-NEXT: te.gemm fprop %[[X]] rowwise, %[[W]] rowwise
func.func @inner_dimensions(%x: tensor<4x2x3xf32>, %w: tensor<5x2x7xf32>) {
  %y = te.dense %x, %w contract [1] x [1]
      : (tensor<4x2x3xf32>, tensor<5x2x7xf32>) -> tensor<4x3x5x7xf32>
  return
}

// CHECK-LABEL: @vector
// CHECK: te.gemm {{.*}} : (tensor<1x8xf32>, tensor<6x8xf32>) -> tensor<1x6xf32>
func.func @vector(%x: tensor<8xf32>, %w: tensor<6x8xf32>) {
  %y = te.dense %x, %w contract [0] x [1] : (tensor<8xf32>, tensor<6x8xf32>) -> tensor<6xf32>
  return
}

// -----

!t = tensor<8x8xf32>

// CHECK-LABEL: @default_names
// CHECK: layer = "up"
// CHECK: layer = "up_2"
// CHECK: layer = "up_1"
// CHECK: layer = "dense"
// CHECK: layer = "gate+up"
func.func @default_names(%x: !t, %up: !t {te.name = "up.weight"}, %gate: !t {te.name = "gate"}) {
  %0 = te.dense %x, %up contract [1] x [1] : (!t, !t) -> !t
  %1 = te.dense %x, %up contract [1] x [1] : (!t, !t) -> !t
  %2 = te.dense %x, %up contract [1] x [1] {layer = "up_1"} : (!t, !t) -> !t
  %3 = te.dense %x, %x contract [1] x [1] : (!t, !t) -> !t
  %both = te.concat %gate, %up axis 0 : (!t, !t) -> tensor<16x8xf32>
  %4 = te.dense %x, %both contract [1] x [1] : (!t, tensor<16x8xf32>) -> tensor<8x16xf32>
  return
}
