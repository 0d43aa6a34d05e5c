// RUN: te-opt %s -split-input-file -te-form-attention-kernels -mlir-print-local-scope | FileCheck %s
// A second run finds nothing left to do.
// RUN: te-opt %s -split-input-file -te-form-attention-kernels -te-form-attention-kernels \
// RUN:   -mlir-print-local-scope | FileCheck %s

#tokens = #te.dims<batch: 2, seq: 9>
!packed = tensor<?x?x48xf32, #tokens>
!query = tensor<?x?x24xf32, #tokens>
!kv = tensor<?x?x12xf32, #tokens>

// Views keep the pitch of the tensor that they are cut from. The scratch buffer stands in for the
// offsets, the lengths and the seed.
// CHECK-LABEL: func.func @views
// CHECK: te.attention {{.*}} {te_kernel.generic = [@generic_attention]}
// CHECK: te_kernel.kernel @generic_attention
// CHECK-NEXT: ^bb0(%[[Q:.*]]: {{.*}}, %[[K:.*]]: {{.*}}, %[[V:.*]]: {{.*}}, %[[OUT:.*]]: {{.*}}, %[[LSE:.*]]: {{.*}}, %[[SCRATCH:.*]]: !te_kernel.buffer<f32>)
// CHECK-NEXT: te_kernel.device_call "generic_attention"
// CHECK-SAME: heads = 4 {{.*}} key_pitch = 48 : i64, key_size = 6 : i64, kv_heads = 2
// CHECK-SAME: output_pitch = 24 {{.*}} query_pitch = 48 : i64, right = 0 : i64, scale = 0.408248
// CHECK-SAME: (%[[Q]], %[[K]], %[[V]], %[[SCRATCH]], %[[SCRATCH]], %[[SCRATCH]], %[[SCRATCH]], %[[SCRATCH]], %[[OUT]], %[[LSE]])
// CHECK-SAME: ctas = affine_map<()[s0, s1] -> (((s0 * s1) ceildiv 64 + s0) * 4)>
// CHECK-SAME: sizes = affine_map<()[s0, s1] -> (s0, s1, s1, 0)>
// CHECK-NOT: te_kernel.kernel
func.func @views(%qkv: !packed) -> !query {
  %q = te.slice %qkv axis 2 from 0 : (!packed) -> !query
  %k = te.slice %qkv axis 2 from 24 : (!packed) -> !kv
  %v = te.slice %qkv axis 2 from 36 : (!packed) -> !kv
  %out, %lse = te.attention %q, %k, %v <heads = 4, kv_heads = 2, causal = true>
      : (!query, !kv, !kv) -> (!query, tensor<?x4x?xf32, #tokens>)
  return %out : !query
}

// -----

!query = tensor<3x5x16xf16>
!key = tensor<3x7x8xf16>
!value = tensor<3x7x10xf16>
!output = tensor<3x5x20xf16>
!lse = tensor<3x2x5xf32>
!lengths = tensor<3xi32>

// The first kernel has a CTA for each tile of queries of each head, and the second for each of keys.
// CHECK-LABEL: func.func @gradient
// CHECK: te.attention_grad {{.*}} {te_kernel.generic = [@generic_query_grad, @generic_key_grads]}
// CHECK: te_kernel.device_call "generic_query_grad"
// CHECK-SAME: bottom_right = true, element = f16, grad_pitch = 20 : i64, has_lengths = true
// CHECK-SAME: kept_factor = 2.0{{.*}} left = 3 {{.*}} right = 1 {{.*}} threshold = 32768
// CHECK-SAME: (%arg3, %arg4, %arg5, %arg12, %arg12, %arg6, %arg7, %arg8, %arg0, %arg1, %arg2, %arg12, %arg12, %arg9)
// CHECK-SAME: ctas = affine_map<() -> (8)>
// CHECK-SAME: sizes = affine_map<() -> (3, 5, 7, 0)>
// CHECK: te_kernel.device_call "generic_key_grads"
// CHECK-SAME: (%arg3, %arg4, %arg5, %arg12, %arg12, %arg6, %arg7, %arg8, %arg0, %arg2, %arg12, %arg10, %arg11)
// CHECK-SAME: ctas = affine_map<() -> (4)>
func.func @gradient(%grad: !output, %out: !output, %lse: !lse, %q: !query, %k: !key, %v: !value,
                    %queries: !lengths, %keys: !lengths, %seed: tensor<2xi64>)
    -> (!query, !key, !value) {
  %dq, %dk, %dv = te.attention_grad %grad, %out, %lse, %q, %k, %v lengths %queries, %keys seed %seed
      <heads = 2, kv_heads = 1, bottom_right = true, window_left = 3, window_right = 1,
       scale = 0.25 : f32, dropout = 0.5 : f32>
      : (!output, !output, !lse, !query, !key, !value, !lengths, !lengths, tensor<2xi64>)
      -> (!query, !key, !value)
  return %dq, %dk, %dv : !query, !key, !value
}

// -----

!tokens = tensor<1x4x8xbf16>

// CHECK-LABEL: func.func @two_ops
// CHECK: te_kernel.generic = [@generic_attention]
// CHECK: te_kernel.generic = [@[[SECOND:generic_attention_[0-9]+]]]
// CHECK: te_kernel.kernel @[[SECOND]]
func.func @two_ops(%x: !tokens) -> !tokens {
  %y, %lse_y = te.attention %x, %x, %x <heads = 1, kv_heads = 1>
      : (!tokens, !tokens, !tokens) -> (!tokens, tensor<1x1x4xf32>)
  %z, %lse_z = te.attention %y, %x, %x <heads = 2, kv_heads = 2>
      : (!tokens, !tokens, !tokens) -> (!tokens, tensor<1x2x4xf32>)
  return %z : !tokens
}
