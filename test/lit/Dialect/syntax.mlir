// Every op survives a round trip through its own syntax, the generic one and bytecode.

// RUN: te-opt %s | te-opt | FileCheck %s
// RUN: te-opt %s -mlir-print-op-generic | te-opt | FileCheck %s
// RUN: te-opt %s -emit-bytecode | te-opt | FileCheck %s

#tokens = #te.dims<batch: 2, seq: 16>
!x = tensor<?x?x8xbf16, #tokens>
!half = tensor<?x?x4xbf16, #tokens>
!lse = tensor<?x2x?xf32, #tokens>
!lengths = tensor<?xi32, #te.dims<batch: 2>>
!vector = tensor<8xbf16>
!w = tensor<8x8xbf16>
!rows = !te.quantized<tensor<8x8xf8E4M3FN>, rowwise>
!columns = !te.quantized<tensor<8x8xf8E4M3FN>, columnwise>

// CHECK-LABEL: @types
// CHECK-SAME: tensor<?x?x8xbf16, #te.dims<batch: 2, seq: 16>>
// CHECK-SAME: !te.quantized<tensor<8x8xf8E4M3FN>, rowwise>
// CHECK-SAME: !te.quantized<tensor<64x64xf8E5M2>, columnwise, 32x1xf8E8M0FNU>
// CHECK-SAME: !te.quantized<tensor<64x64xf4E2M1FN>, rowwise, 16x16xf8E4M3FN>
func.func private @types(!x, !rows,
                         !te.quantized<tensor<64x64xf8E5M2>, columnwise, 32x1xf8E8M0FNU>,
                         !te.quantized<tensor<64x64xf4E2M1FN>, rowwise, 16x16xf8E4M3FN>)

// CHECK-LABEL: @recipes
// CHECK-SAME: #te.recipe<bf16>
// CHECK-SAME: #te.recipe<delayed, format = e4m3, margin = 2, history = 16, algorithm = most_recent>
// CHECK-SAME: #te.recipe<current, epsilon = 5.000000e-01 : f64, power_of_two = true>
func.func private @recipes() attributes {all = [
  #te.recipe<bf16>,
  #te.recipe<delayed, format = e4m3, margin = 2, history = 16, algorithm = most_recent>,
  #te.recipe<current, epsilon = 0.5, power_of_two = true>]}

// CHECK-LABEL: @layers
func.func @layers(%x: !x, %v: !vector, %positions: tensor<?x?xi32, #tokens>, %n: !lengths,
                  %seed: tensor<2xi64>) {
  // CHECK: te.norm layer %arg0, %arg1, %arg1 {zero_centered}
  %0 = te.norm layer %x, %v, %v {zero_centered} : (!x, !vector, !vector) -> !x
  // CHECK: te.norm_grad rms %arg0, %arg0, %arg1
  %1:2 = te.norm_grad rms %x, %x, %v : (!x, !x, !vector) -> (!x, !vector)
  // CHECK: %[[HALF:.*]] = te.activation swiglu %arg0
  %2 = te.activation swiglu %x : (!x) -> !half
  // CHECK: te.activation_grad swiglu %[[HALF]], %arg0
  %3 = te.activation_grad swiglu %2, %x : (!half, !x) -> !x
  // CHECK: te.rope %arg0, %arg2 {head_dim = 4 : i64, interleaved}
  %4 = te.rope %x, %positions {head_dim = 4, interleaved} : (!x, tensor<?x?xi32, #tokens>) -> !x
  // CHECK: te.add %arg0, %arg1
  %5 = te.add %x, %v : (!x, !vector) -> !x
  // CHECK: te.dropout %arg0, %arg4 {rate = 5.000000e-01 : f32, stream = 1 : i64}
  %6 = te.dropout %x, %seed {rate = 0.5 : f32, stream = 1} : (!x, tensor<2xi64>) -> !x
  // CHECK: te.column_sum %arg0
  %7 = te.column_sum %x : (!x) -> !vector
  // CHECK: te.attention %arg0, %[[HALF]], %[[HALF]] lengths %arg3, %arg3 seed %arg4
  // CHECK-SAME: <heads = 2, kv_heads = 1, window_left = 3, dropout = 5.000000e-01 : f64>
  %8:2 = te.attention %x, %2, %2 lengths %n, %n seed %seed
      <heads = 2, kv_heads = 1, window_left = 3, dropout = 0.5>
      : (!x, !half, !half, !lengths, !lengths, tensor<2xi64>) -> (!x, !lse)
  // CHECK: te.attention_grad %arg0, {{.*}} <heads = 2, kv_heads = 1, causal = true>
  %9:3 = te.attention_grad %x, %8#0, %8#1, %x, %2, %2 <heads = 2, kv_heads = 1, causal = true>
      : (!x, !x, !lse, !x, !half, !half) -> (!x, !half, !half)
  return
}

// CHECK-LABEL: @products
func.func @products(%x: !x, %w: !w, %bias: !vector, %rows: !rows, %columns: !columns) {
  // CHECK: te.dense %arg0, %arg1, %arg2 contract [2] x [0] {recipe = #te.recipe<bf16>}
  %0 = te.dense %x, %w, %bias contract [2] x [0] {recipe = #te.recipe<bf16>}
      : (!x, !w, !vector) -> !x
  // CHECK: te.gemm wgrad %arg0 columnwise, %arg0 columnwise {layer = "fc"}
  %1 = te.gemm wgrad %x columnwise, %x columnwise {layer = "fc"} : (!x, !x) -> !w
  // CHECK: te.scaled_gemm dgrad %arg3, %arg4 {layer = "fc"} {{.*}} -> tensor<8x16xbf16>
  %2 = te.scaled_gemm dgrad %rows, %columns {layer = "fc"} : (!rows, !columns) -> tensor<8x16xbf16>
  return
}

// CHECK-LABEL: @scaling
func.func @scaling(%w: !w, %scales: tensor<1xf32>, %history: tensor<1x4xf32>, %record: i1) {
  // CHECK: te.amax %arg0
  %0 = te.amax %w : (!w) -> tensor<f32>
  // CHECK: te.compute_scale %0 for f8E4M3FN {power_of_two}
  %1 = te.compute_scale %0 for f8E4M3FN {power_of_two} : (tensor<f32>) -> tensor<f32>
  // CHECK: te.quantize %arg0, %1
  %2:2 = te.quantize %w, %1 : (!w, tensor<f32>) -> (!rows, !columns)
  // CHECK: te.dequantize %2#1
  %3 = te.dequantize %2#1 : (!columns) -> !w
  // CHECK: te.read_scale %arg1[0]
  %4 = te.read_scale %scales[0] : (tensor<1xf32>) -> tensor<f32>
  // CHECK: te.record_amax %arg2[0], %0 if %arg3
  %5 = te.record_amax %history[0], %0 if %record
      : (tensor<1x4xf32>, tensor<f32>, i1) -> tensor<1x4xf32>
  // CHECK: te.update_scale most_recent %arg1, %5
  %6:2 = te.update_scale most_recent %scales, %5 {limits = array<f32: 448.0>}
      : (tensor<1xf32>, tensor<1x4xf32>) -> (tensor<1xf32>, tensor<1x4xf32>)
  return
}

// CHECK-LABEL: @data
func.func @data(%x: !x, %w: !w) {
  // CHECK: te.convert %arg1
  %0 = te.convert %w : (!w) -> tensor<8x8xf16>
  // CHECK: te.copy %arg0
  %1 = te.copy %x : (!x) -> !x
  // CHECK: te.zeros : tensor<?x?x4xbf16
  %2 = te.zeros : !half
  // CHECK: te.slice %arg0 axis 2 from 4
  %3 = te.slice %x axis 2 from 4 : (!x) -> !half
  // CHECK: te.concat %2, %3 axis 2
  %4 = te.concat %2, %3 axis 2 : (!half, !half) -> !x
  // CHECK: te.reshape %arg1
  %5 = te.reshape %w : (!w) -> tensor<64xbf16>
  // CHECK: te.transpose %arg1 [1, 0]
  %6 = te.transpose %w [1, 0] : (!w) -> !w
  return
}
