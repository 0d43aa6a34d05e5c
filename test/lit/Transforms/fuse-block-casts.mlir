// DEFINE: %{train} = te-opt %{programs}/linear.mlir -te-lower-dense -te-autodiff \
// DEFINE:   -te-apply-recipe=recipe=nvfp4 -te-fuse-casts

// RUN: %{train} -te-split-step | FileCheck %s --check-prefix=SAVED --implicit-check-not=te.block_quantize
// RUN: %{train} -te-split-step=save-minimal | FileCheck %s --check-prefix=MINIMAL
// RUN: te-opt %s -te-fuse-casts -te-split-step | FileCheck %s
// RUN: te-opt %s -te-fuse-casts=requantize=false -te-split-step | FileCheck %s --check-prefix=CHAIN \
// RUN:   --implicit-check-not=te.requantize

// Forward makes both copies of the input and of the weight, and backward takes neither tensor.
// SAVED-LABEL: @forward
// SAVED:       te.amax %arg0 {hadamard}
// SAVED-NEXT:  te.block_quantize %arg0 {{.*}} rowwise
// SAVED-NEXT:  te.block_quantize %arg0 {{.*}} columnwise
// SAVED:       te.block_quantize %arg1 {{.*}} rowwise
// SAVED-NEXT:  te.block_quantize %arg1 {{.*}} columnwise
// SAVED:       @backward
// SAVED-NOT:   {{te.name = "(x|weight)"}}
// SAVED:       te.block_quantize %arg0 {{.*}} rowwise
// SAVED-NEXT:  te.block_quantize %arg0 {{.*}} columnwise

// MINIMAL:         return %{{.*}} : tensor<{{[^!]*}}>, tensor<f32>, tensor<f32>{{$}}
// MINIMAL-COUNT-4: te.block_quantize

!x = tensor<64x64xbf16>
!rows = !te.quantized<tensor<64x64xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>
!columns = !te.quantized<tensor<64x64xf8E4M3FN>, columnwise, 32x1xf8E8M0FNU>
!swizzled = !te.quantized<tensor<64x64xf8E4M3FN>, columnwise, 32x1xf8E8M0FNU, swizzled>
!fp4 = !te.quantized<tensor<64x64xf4E2M1FN>, rowwise, 1x16xf8E4M3FN>

// CHAIN: te.dequantize
// CHAIN-NEXT: te.block_quantize
// CHAIN-NEXT: te.swizzle
func.func @forward(%a: !rows, %b: !rows, %c: !rows, %amax: tensor<f32>)
    -> (!swizzled, !columns, !columns, !swizzled, !x, !fp4) {
  // CHECK: %[[A:.*]] = te.requantize %arg0 via bf16 {{.*}} -> !te.quantized<{{.*}}, swizzled>{{$}}
  %0 = te.dequantize %a : (!rows) -> !x
  %1 = te.block_quantize %0 : (!x) -> !columns
  %2 = te.swizzle %1 : (!columns) -> !swizzled

  // Equal casts are merged. The swizzle stays, since the copy has other users.
  // CHECK-NEXT: %[[B:.*]], %[[DECODED:.*]] = te.requantize %arg1
  // CHECK-NEXT: %[[Z:.*]] = te.swizzle %[[B]]
  %3 = te.dequantize %b : (!rows) -> !x
  %4 = te.block_quantize %3 : (!x) -> !columns
  %5 = te.block_quantize %3 : (!x) -> !columns
  %6 = te.swizzle %4 : (!columns) -> !swizzled

  // CHECK-NEXT: te.dequantize %arg2
  // CHECK-NEXT: te.block_quantize
  %7 = te.dequantize %c : (!rows) -> !x
  %8 = te.block_quantize %7 amax %amax : (!x, tensor<f32>) -> !fp4

  // CHECK-NEXT: return %[[A]], %[[B]], %[[B]], %[[Z]], %[[DECODED]],
  return %2, %4, %5, %6, %3, %8 : !swizzled, !columns, !columns, !swizzled, !x, !fp4
}
