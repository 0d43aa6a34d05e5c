// RUN: te-opt %s -te-fuse-casts -te-split-step -split-input-file | FileCheck %s

!t = tensor<8x8xf32>
!s = tensor<f32>
!rows = !te.quantized<tensor<8x8xf8E4M3FN>, rowwise>
!columns = !te.quantized<tensor<8x8xf8E4M3FN>, columnwise>
!wide = !te.quantized<tensor<8x8xf8E5M2>, rowwise>

// Casts with another scale or format stay apart.
// CHECK-LABEL: func @forward
// CHECK-NEXT: %[[PAIR:.*]]:2 = te.quantize %arg0, %arg1 {{.*}}rowwise>, {{.*}}columnwise>)
// CHECK-NEXT: %[[SCALE:.*]] = te.quantize %arg0, %arg2
// CHECK-NEXT: %[[FORMAT:.*]] = te.quantize %arg0, %arg1 {{.*}}f8E5M2
// CHECK-NEXT: return %[[PAIR]]#1, %[[PAIR]]#0, %[[PAIR]]#0, %[[SCALE]], %[[FORMAT]]
func.func @forward(%x: !t, %s: !s, %other: !s) -> (!columns, !rows, !rows, !rows, !wide) {
  %0 = te.quantize %x, %s : (!t, !s) -> !columns
  %1 = te.quantize %x, %s : (!t, !s) -> !rows
  %2 = te.quantize %x, %s : (!t, !s) -> !rows
  %3 = te.quantize %x, %other : (!t, !s) -> !rows
  %4 = te.quantize %x, %s : (!t, !s) -> !wide
  return %0, %1, %2, %3, %4 : !columns, !rows, !rows, !rows, !wide
}

// -----

!t = tensor<8x8xf32>
!s = tensor<f32>
!rows = !te.quantized<tensor<8x8xf8E4M3FN>, rowwise>
!columns = !te.quantized<tensor<8x8xf8E4M3FN>, columnwise>
#saved = #te.role<saved>

// CHECK-LABEL: func @forward
// CHECK: %[[PAIR:.*]]:2 = te.quantize
// CHECK-NEXT: return %[[PAIR]]#0, %[[PAIR]]#1 :
func.func @forward(%x: !t, %s: !s {te.name = "s"})
    -> (!rows, !t {te.name = "a", te.role = #saved}) {
  %a = te.activation relu %x : (!t) -> !t
  %q = te.quantize %a, %s : (!t, !s) -> !rows
  return %q, %a : !rows, !t
}

// CHECK: func @backward(%arg0: !te.quantized<tensor<8x8xf8E4M3FN>, columnwise> {{[^%]*$}}
// CHECK-NEXT: te.dequantize %arg0
func.func @backward(%s: !s {te.name = "s"}, %a: !t {te.name = "a", te.role = #saved})
    -> (!t {te.name = "decoded"}) {
  %q = te.quantize %a, %s : (!t, !s) -> !columns
  %y = te.dequantize %q : (!columns) -> !t
  return %y : !t
}
