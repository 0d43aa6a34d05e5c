// RUN: te-opt %s --split-input-file --te-legalize | FileCheck %s
// A second run finds nothing left to do.
// RUN: te-opt %s --split-input-file --te-legalize --te-legalize | FileCheck %s

!t = tensor<2x4x64xbf16>
!lse = tensor<2x1x4xf32>
!lengths = tensor<2xi32>

// Each tensor is cleared once, by the lengths of its own side.
// CHECK-LABEL: func @forward
// CHECK-NEXT:    %[[Q:.*]] = te.clear_padding %arg0, %arg4
// CHECK-NEXT:    %[[K:.*]] = te.clear_padding %arg1, %arg5
// CHECK-NEXT:    %[[V:.*]] = te.clear_padding %arg2, %arg5
// CHECK-NEXT:    te.attention %[[Q]], %[[K]], %[[V]] lengths
// CHECK-NEXT:    %[[GRAD:.*]] = te.clear_padding %arg3, %arg4
// CHECK-NEXT:    te.attention_grad %[[GRAD]], %{{.*}}, %{{.*}}, %[[Q]], %[[K]], %[[V]] lengths
func.func @forward(%q: !t, %k: !t, %v: !t, %grad: !t, %queries: !lengths, %keys: !lengths) -> !t {
  %y, %lse = te.attention %q, %k, %v lengths %queries, %keys <heads = 1, kv_heads = 1>
      : (!t, !t, !t, !lengths, !lengths) -> (!t, !lse)
  %dq, %dk, %dv = te.attention_grad %grad, %y, %lse, %q, %k, %v lengths %queries, %keys
      <heads = 1, kv_heads = 1> : (!t, !t, !lse, !t, !t, !t, !lengths, !lengths) -> (!t, !t, !t)
  return %dq : !t
}

// -----

!half = tensor<2x4x64xbf16>
!full = tensor<2x4x64xf32>
!lse = tensor<2x1x4xf32>
!lengths = tensor<2xi32>

// One has no padding. The other runs in the generic kernels, which never read it.
// CHECK-LABEL: func @forward
// CHECK-NOT:     te.clear_padding
func.func @forward(%a: !half, %b: !full, %lengths: !lengths) -> (!half, !full) {
  %x:2 = te.attention %a, %a, %a <heads = 1, kv_heads = 1> : (!half, !half, !half) -> (!half, !lse)
  %y:2 = te.attention %b, %b, %b lengths %lengths, %lengths <heads = 1, kv_heads = 1>
      : (!full, !full, !full, !lengths, !lengths) -> (!full, !lse)
  return %x#0, %y#0 : !half, !full
}
