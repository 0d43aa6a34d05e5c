// The block-scaled types, ops and recipes survive a round trip.

// RUN: te-opt %s | te-opt | FileCheck %s
// RUN: te-opt %s -mlir-print-op-generic | te-opt | FileCheck %s
// RUN: te-opt %s -emit-bytecode | te-opt | FileCheck %s

!x = tensor<32x32xbf16>
!s = tensor<f32>
!fp4 = !te.quantized<tensor<32x32xf4E2M1FN>, columnwise, 16x1xf8E4M3FN>
!swizzled = !te.quantized<tensor<32x32xf4E2M1FN>, columnwise, 16x1xf8E4M3FN, swizzled>
!fp8 = !te.quantized<tensor<32x32xf8E5M2>, rowwise, 128x128xf32>

// CHECK-LABEL: @ops
func.func @ops(%x: !x, %seed: tensor<2xi64>, %bias: tensor<32xbf16>) {
  // CHECK: %[[AMAX:.*]] = te.amax %arg0 {hadamard}
  %amax = te.amax %x {hadamard} : (!x) -> !s
  // CHECK: te.block_quantize %arg0 amax %[[AMAX]] seed %arg1 {hadamard, stream = 7 : i64} :
  // CHECK-SAME: columnwise, 16x1xf8E4M3FN>, tensor<3xi64>)
  %q, %counts = te.block_quantize %x amax %amax seed %seed {hadamard, stream = 7}
      : (!x, !s, tensor<2xi64>) -> (!fp4, tensor<3xi64>)
  // CHECK: te.swizzle {{.*}} 16x1xf8E4M3FN, swizzled>
  %z = te.swizzle %q : (!fp4) -> !swizzled
  // CHECK: %[[ALPHA:.*]] = te.global_scale
  %alpha = te.global_scale %z, %q : (!swizzled, !fp4) -> !s
  // CHECK: te.scaled_gemm wgrad {{.*}}, %arg2 alpha %[[ALPHA]] {layer = "a"} :
  %y = te.scaled_gemm wgrad %z, %z, %bias alpha %alpha {layer = "a"}
      : (!swizzled, !swizzled, tensor<32xbf16>, !s) -> !x
  // CHECK: te.dequantize {{.*}} {blocks_only}
  %d = te.dequantize %q {blocks_only} : (!fp4) -> !x
  // CHECK: te.gemm wgrad {{.*}} columnwise alpha %[[ALPHA]] {layer = "a"} :
  %e = te.gemm wgrad %d columnwise, %d columnwise alpha %alpha {layer = "a"} : (!x, !x, !s) -> !x
  // CHECK: te.requantize {{.*}} via bf16 {power_of_two} {{.*}} 128x128xf32>, tensor<32x32xbf16>)
  %r:2 = te.requantize %q via bf16 {power_of_two} : (!fp4) -> (!fp8, !x)
  return
}

// CHECK: a = #te.recipe<block, format = hybrid, power_of_two = false, square_weights = false>
// CHECK-SAME: b = #te.recipe<mxfp8>
// CHECK-SAME: c = #te.recipe<nvfp4, hadamard = false, stochastic_rounding = false>
func.func private @recipes() attributes {
  a = #te.recipe<block, square_weights = false, power_of_two = false, format = hybrid>,
  b = #te.recipe<mxfp8>,
  c = #te.recipe<nvfp4, hadamard = false, stochastic_rounding = false>}
