// RUN: te-opt %s -canonicalize | FileCheck %s

!f32 = tensor<4x8xf32>
!bf16 = tensor<4x8xbf16>
!f16 = tensor<4x8xf16>
!half = tensor<4x4xf32>
!rows = !te.quantized<tensor<4x8xf8E4M3FN>, rowwise>
!columns = !te.quantized<tensor<4x8xf8E4M3FN>, columnwise>

// CHECK-LABEL: @widening_is_exact
// CHECK-NEXT: %[[NARROW:.*]] = te.convert %arg0 : (tensor<4x8xbf16>) -> tensor<4x8xf16>
// CHECK-NEXT: return %arg0, %[[NARROW]]
func.func @widening_is_exact(%x: !bf16) -> (!bf16, !f16) {
  %wide = te.convert %x : (!bf16) -> !f32
  %back = te.convert %wide : (!f32) -> !bf16
  %other = te.convert %wide : (!f32) -> !f16
  return %back, %other : !bf16, !f16
}

// CHECK-LABEL: @roundings_stay
// CHECK-NEXT: %[[ROUNDED:.*]] = te.convert %arg0
// CHECK-NEXT: te.convert %[[ROUNDED]] {{.*}} -> tensor<4x8xf32>
// CHECK-NEXT: te.convert %[[ROUNDED]] {{.*}} -> tensor<4x8xf16>
// CHECK-NEXT: te.quantize %[[ROUNDED]]
func.func @roundings_stay(%x: !f32, %scale: tensor<f32>) -> (!f32, !f16, !rows) {
  %rounded = te.convert %x : (!f32) -> !bf16
  %back = te.convert %rounded : (!bf16) -> !f32
  %twice = te.convert %rounded : (!bf16) -> !f16
  %q = te.quantize %rounded, %scale : (!bf16, tensor<f32>) -> !rows
  return %back, %twice, %q : !f32, !f16, !rows
}

// CHECK-LABEL: @reshapes
// CHECK-NEXT: return %arg0
func.func @reshapes(%x: !f32) -> !f32 {
  %flat = te.reshape %x : (!f32) -> tensor<32xf32>
  %back = te.reshape %flat : (tensor<32xf32>) -> !f32
  return %back : !f32
}

// CHECK-LABEL: @transposes
// CHECK-NEXT: %[[BOTH:.*]] = te.transpose %arg0 [1, 2, 0]
// CHECK-NEXT: return %[[BOTH]], %arg0
func.func @transposes(%x: tensor<2x3x4xf32>) -> (tensor<3x4x2xf32>, tensor<2x3x4xf32>) {
  %a = te.transpose %x [1, 0, 2] : (tensor<2x3x4xf32>) -> tensor<3x2x4xf32>
  %b = te.transpose %a [0, 2, 1] : (tensor<3x2x4xf32>) -> tensor<3x4x2xf32>
  %back = te.transpose %b [2, 0, 1] : (tensor<3x4x2xf32>) -> tensor<2x3x4xf32>
  return %b, %back : tensor<3x4x2xf32>, tensor<2x3x4xf32>
}

// CHECK-LABEL: @square_transpose_stays
// CHECK-NEXT: te.transpose
func.func @square_transpose_stays(%x: !half) -> !half {
  %y = te.transpose %x [1, 0] : (!half) -> !half
  return %y : !half
}

// CHECK-LABEL: @slice_of_slice
// CHECK-NEXT: te.slice %arg0 axis 1 from 5
// CHECK-NEXT: return
func.func @slice_of_slice(%x: !f32) -> tensor<4x2xf32> {
  %a = te.slice %x axis 1 from 4 : (!f32) -> !half
  %b = te.slice %a axis 1 from 1 : (!half) -> tensor<4x2xf32>
  return %b : tensor<4x2xf32>
}

// CHECK-LABEL: @slice_of_concat
// CHECK: %[[ACROSS:.*]] = te.slice %{{.*}} axis 1 from 2
// CHECK-NEXT: return %arg1, %[[ACROSS]]
func.func @slice_of_concat(%a: !half, %b: !half) -> (!half, !half) {
  %both = te.concat %a, %b axis 1 : (!half, !half) -> !f32
  %second = te.slice %both axis 1 from 4 : (!f32) -> !half
  %across = te.slice %both axis 1 from 2 : (!f32) -> !half
  return %second, %across : !half, !half
}

// CHECK-LABEL: @concat_of_slices
// CHECK: %[[SWAPPED:.*]] = te.concat
// CHECK-NEXT: return %arg0, %[[SWAPPED]]
func.func @concat_of_slices(%x: !f32) -> (!f32, !f32) {
  %a = te.slice %x axis 1 from 0 : (!f32) -> !half
  %b = te.slice %x axis 1 from 4 : (!f32) -> !half
  %same = te.concat %a, %b axis 1 : (!half, !half) -> !f32
  %swapped = te.concat %b, %a axis 1 : (!half, !half) -> !f32
  return %same, %swapped : !f32, !f32
}

// CHECK-LABEL: @dropout_of_nothing_still_rounds
// CHECK-NEXT: %[[ROUNDED:.*]] = te.convert %arg0
// CHECK-NEXT: return %arg0, %[[ROUNDED]]
func.func @dropout_of_nothing_still_rounds(%x: !f32, %seed: tensor<2xi64>) -> (!f32, !bf16) {
  %same = te.dropout %x, %seed {rate = 0.0 : f32} : (!f32, tensor<2xi64>) -> !f32
  %narrow = te.dropout %x, %seed {rate = 0.0 : f32} : (!f32, tensor<2xi64>) -> !bf16
  return %same, %narrow : !f32, !bf16
}

// CHECK-LABEL: @unused_copy
// CHECK-NEXT: te.quantize {{.*}} -> !te.quantized<tensor<4x8xf8E4M3FN>, columnwise>
func.func @unused_copy(%x: !f32, %scale: tensor<f32>) -> !columns {
  %q:2 = te.quantize %x, %scale : (!f32, tensor<f32>) -> (!rows, !columns)
  return %q#1 : !columns
}
