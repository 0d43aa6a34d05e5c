// RUN: te-opt %s --te-hoist-weights --te-legalize | FileCheck %s

!x = !te.quantized<tensor<8x16xf8E4M3FN>, rowwise>
!whole = !te.quantized<tensor<32x16xf8E4M3FN>, rowwise>
!half = !te.quantized<tensor<16x16xf8E4M3FN>, rowwise>

// The whole is prepared, since a slice of codes cannot be a result.
// CHECK-LABEL: func @forward
// CHECK-NEXT: te.slice %arg1
// CHECK-LABEL: func @quantize_weights
// CHECK-NOT: te.slice
func.func @forward(%x: !x, %w: tensor<32x16xbf16> {te.role = #te.role<parameter>},
                   %scale: tensor<f32> {te.role = #te.role<parameter>}) -> tensor<8x16xbf16> {
  %whole = te.quantize %w, %scale : (tensor<32x16xbf16>, tensor<f32>) -> !whole
  %half = te.slice %whole axis 0 from 16 : (!whole) -> !half
  %y = te.scaled_gemm fprop %x, %half {layer = "fc"} : (!x, !half) -> tensor<8x16xbf16>
  return %y : tensor<8x16xbf16>
}
