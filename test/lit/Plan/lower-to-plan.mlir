// RUN: te-opt %s --split-input-file --te-form-attention-kernels --te-lower-to-plan=deterministic \
// RUN:   --verify-diagnostics | te-opt --split-input-file --mlir-print-local-scope | FileCheck %s

!dy = !te.quantized<tensor<?x48xf8E5M2, #te.dims<tokens: 9>>, columnwise>
!part = !te.quantized<tensor<?x16xf8E5M2, #te.dims<tokens: 9>>, columnwise>
!x = !te.quantized<tensor<?x64xf8E4M3FN, #te.dims<tokens: 9>>, columnwise>

// A slice of transposed codes is whole rows, whose pitch is the padded bound of the tokens.
// CHECK:       func.func private @forward
// CHECK-LABEL: te_plan.entry @forward
// CHECK-NEXT:    %[[DY:.*]] = te_plan.buffer tensor "dy.data" bytes 768 : <f8E5M2>
// CHECK-NEXT:    %[[DY_SCALE:.*]] = te_plan.buffer tensor "dy.scale_inv" bytes 4 : <f32>
// CHECK-NEXT:    %[[X:.*]] = te_plan.buffer tensor "x.data" bytes 1024
// CHECK-NEXT:    %[[X_SCALE:.*]] = te_plan.buffer tensor "x.scale_inv"
// CHECK-NEXT:    %[[DW:.*]] = te_plan.buffer tensor "dw" bytes 2048
// CHECK-NEXT:    %[[A:.*]] = te_plan.matrix %[[DY]] at 512 pitch 16
// CHECK-NEXT:    %[[B:.*]] = te_plan.matrix %[[X]] at 0 pitch 16
// CHECK-NEXT:    %[[C:.*]] = te_plan.matrix %[[DW]] at 0 pitch 64
// CHECK-NEXT:    %[[SCRATCH:.*]] = te_plan.buffer workspace bytes 33554432
// CHECK-NEXT:    te_plan.gemm "k.wgrad" affine_map<()[s0] -> (16, 64, s0)> %[[A]], %[[B]]
// CHECK-SAME:      scales %[[DY_SCALE]], %[[X_SCALE]] into %[[C]] scratch %[[SCRATCH]] {signature
func.func @forward(%dy: !dy {te.name = "dy"}, %x: !x {te.name = "x"})
    -> (tensor<16x64xbf16> {te.name = "dw"}) {
  %part = te.slice %dy axis 1 from 32 : (!dy) -> !part
  %dw = te.scaled_gemm wgrad %part, %x {layer = "k"} : (!part, !x) -> tensor<16x64xbf16>
  return %dw : tensor<16x64xbf16>
}

// -----

!m = tensor<8x8xbf16>

// A result that is only reshaped is written in place, and labels are unique.
// CHECK-LABEL: te_plan.entry @forward
// CHECK:         te_plan.buffer workspace bytes 128
// CHECK:         te_plan.gemm "fc.dgrad" {{.*}} {b_transposed,
// CHECK-NEXT:    te_plan.buffer saved "kept" bytes 128
// CHECK:         te_plan.gemm "fc.dgrad.2" {{.*}} {a_transposed, signature
func.func @forward(%x: !m) -> (tensor<64xbf16> {te.name = "kept", te.role = #te.role<saved>}) {
  %0 = te.gemm dgrad %x rowwise, %x columnwise {layer = "fc"} : (!m, !m) -> !m
  %1 = te.gemm dgrad %0 columnwise, %x rowwise {layer = "fc"} : (!m, !m) -> !m
  %flat = te.reshape %1 : (!m) -> tensor<64xbf16>
  return %flat : tensor<64xbf16>
}

// -----

!f32 = !te_kernel.buffer<f32>
!s = tensor<f32>

// One command clears the workspace for all kernels, and state is updated where it lies.
// CHECK-LABEL: te_plan.entry @forward
// CHECK-NEXT:    %[[A:.*]] = te_plan.buffer workspace
// CHECK-NEXT:    %[[B:.*]] = te_plan.buffer workspace
// CHECK-NEXT:    te_plan.zero "zero" %[[A]], %[[B]] :
// CHECK-NEXT:    %[[STATE:.*]] = te_plan.buffer tensor "state"
// CHECK-NEXT:    %[[RECORD:.*]] = te_plan.record
// CHECK-NEXT:    te_plan.launch "k" @k ins(%[[STATE]], %[[RECORD]]) outs(%[[A]]) {{.*}} updated = array<i64: 0>
// CHECK-NEXT:    te_plan.launch "k.2" @k ins(%[[STATE]], %[[RECORD]]) outs(%[[B]])
func.func @forward(%state: !s {te.name = "state", te.role = #te.role<state>},
                   %record: i1 {te.role = #te.role<record>})
    -> (!s {te.name = "state", te.role = #te.role<state>}) {
  %0:2 = te_kernel.call @k(%state, %record)
      {tied = array<i64: 0, -1>, zeroed = array<i64: 1>, fused = []} : (!s, i1) -> (!s, !s)
  %1:2 = te_kernel.call @k(%0#0, %record)
      {tied = array<i64: 0, -1>, zeroed = array<i64: 1>, fused = []} : (!s, i1) -> (!s, !s)
  return %1#0 : !s
}

te_kernel.kernel @k {
^bb0(%state: !f32, %record: i1, %out: !f32):
  te_kernel.device_call "f" [](%state, %out) {header = "core/f.cuh", sizes = affine_map<() -> ()>,
      ctas = affine_map<() -> (1)>, threads = 32, bytes = 8} : !f32, !f32
}

// -----

!qkv = tensor<?x?x24xbf16, #te.dims<batch: 2, seq: 4>>
!head = tensor<?x?x8xbf16, #te.dims<batch: 2, seq: 4>>
!lse = tensor<?x1x?xf32, #te.dims<batch: 2, seq: 4>>

// CHECK-LABEL: te_plan.entry @forward
// CHECK-NOT:     te_plan.zero
// CHECK:         %[[Q:.*]] = te_plan.matrix %[[QKV:.*]] at 0 pitch 24
// CHECK-NEXT:    %[[KV:.*]] = te_plan.matrix %[[QKV]] at 16 pitch 24
// CHECK:         te_plan.attention "attention" affine_map<()[s0, s1] -> (s0, s1, s1)>
// CHECK-SAME:      %[[Q]], %[[KV]], %[[KV]] into %[[OUT:.*]], %[[LSE:.*]] scratch %[[SCRATCH:.*]] {deterministic,
// CHECK-NEXT:      te_plan.launch {{.*}} ins(%[[Q]], %[[KV]], %[[KV]]) outs(%[[OUT]], %[[LSE]], %[[SCRATCH]])
// CHECK:         te_plan.attention_grad "attention_grad" {{.*}}> %[[QUERY:[0-9]+]], {{.*}} from %[[QUERY]],
// CHECK-COUNT-2:   te_plan.launch
func.func @forward(%qkv: !qkv) -> !head {
  %q = te.slice %qkv axis 2 from 0 : (!qkv) -> !head
  %kv = te.slice %qkv axis 2 from 16 : (!qkv) -> !head
  %out, %lse = te.attention %q, %kv, %kv <heads = 1, kv_heads = 1>
      : (!head, !head, !head) -> (!head, !lse)
  %grads:3 = te.attention_grad %q, %out, %lse, %q, %kv, %kv <heads = 1, kv_heads = 1>
      : (!head, !head, !lse, !head, !head, !head) -> (!head, !head, !head)
  return %grads#0 : !head
}

// -----

!head = tensor<2x4x8xf32>

// CHECK-LABEL: te_plan.entry @forward
// CHECK-NOT:     te_plan.attention
// CHECK:         te_plan.launch "generic_attention"
func.func @forward(%x: !head) -> !head {
  // expected-remark @+1 {{attention runs in the unfused generic kernels: cuDNN attention takes FP16 and BF16 only}}
  %out, %lse = te.attention %x, %x, %x <heads = 1, kv_heads = 1>
      : (!head, !head, !head) -> (!head, tensor<2x1x4xf32>)
  return %out : !head
}
