// RUN: te-opt %s -te-add-statistics | FileCheck %s
// RUN: te-opt %s -te-add-statistics -te-add-statistics | FileCheck %s
// RUN: not te-opt %{programs}/linear.mlir -te-add-statistics 2>&1 | FileCheck %s --check-prefix=NONE

// NONE: the program quantizes nothing

!x = tensor<8x8xbf16>
!q = !te.quantized<tensor<8x8xf8E4M3FN>, rowwise>
!mx = !te.quantized<tensor<8x8xf8E4M3FN>, columnwise, 32x1xf8E8M0FNU>

// A cast is named after its GEMM, else its result, else its argument.
// CHECK:      tensor<f32> {te.name = "stats.fc.input.amax", te.role = #te.role<statistic>}
// CHECK-SAME: tensor<3xi64> {te.name = "stats.fc.input.counts", te.role = #te.role<statistic>}
// CHECK-SAME: "stats.fc.weight.counts"
// CHECK-SAME: "stats.fc.input_1.counts"
// CHECK-SAME: "stats.x.counts"
// CHECK-SAME: "stats.again.columnwise.counts", te.role = #te.role<statistic>}) {
func.func @forward(%x: !x {te.name = "x"}, %w: !x, %s: tensor<f32>) -> (!x, !mx {te.name = "again"}) {
  // CHECK-NEXT: te.amax %arg0
  // CHECK-NEXT: te.quantize %arg0, %arg2 {{.*}}, tensor<3xi64>)
  %qx = te.quantize %x, %s : (!x, tensor<f32>) -> !q
  %qw = te.quantize %w, %s : (!x, tensor<f32>) -> !q
  %h = te.scaled_gemm fprop %qx, %qw {layer = "fc"} : (!q, !q) -> !x
  %qh = te.quantize %h, %s : (!x, tensor<f32>) -> !q
  %y = te.scaled_gemm fprop %qh, %qw {layer = "fc"} : (!q, !q) -> !x
  %q = te.quantize %x, %s : (!x, tensor<f32>) -> !q
  // CHECK:      te.dequantize
  // CHECK-NEXT: te.amax
  // CHECK-NEXT: te.block_quantize {{.*}}, tensor<3xi64>)
  %again = te.requantize %q via bf16 : (!q) -> !mx
  return %y, %again : !x, !mx
}
