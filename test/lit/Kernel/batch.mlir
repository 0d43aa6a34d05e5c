// RUN: te-opt %s --te-decompose --te-form-kernels --te-schedule-kernels --te-batch-kernels | FileCheck %s

!w = tensor<256x256xbf16>
!q = !te.quantized<tensor<256x256xf8E4M3FN>, rowwise>
!history = tensor<2x4xf32>
#parameter = #te.role<parameter>

// The weights share a launch and its history. The last cast, of an activation, stays where it is.
// CHECK-LABEL: func @forward
// CHECK: %[[BOTH:.*]]:3 = te_kernel.call
// CHECK-SAME: fused = ["amax", "record_amax", "quantize", "amax", "record_amax", "quantize"]
// CHECK: te.scaled_gemm fprop %[[BOTH]]#1, %[[BOTH]]#2
// CHECK: te_kernel.call {{.*}}fused = ["quantize"]
// CHECK-NEXT: return %[[BOTH]]#0
func.func @forward(%a: !w {te.role = #parameter}, %b: !w {te.role = #parameter}, %x: !w,
                   %scale: tensor<f32>, %history: !history {te.role = #te.role<state>},
                   %record: i1 {te.role = #te.role<record>}) -> (!history, !w, !q) {
  %amax_a = te.amax %a : (!w) -> tensor<f32>
  %first = te.record_amax %history[0], %amax_a if %record : (!history, tensor<f32>, i1) -> !history
  %qa = te.quantize %a, %scale : (!w, tensor<f32>) -> !q
  %amax_b = te.amax %b : (!w) -> tensor<f32>
  %second = te.record_amax %first[1], %amax_b if %record : (!history, tensor<f32>, i1) -> !history
  %qb = te.quantize %b, %scale : (!w, tensor<f32>) -> !q
  %product = te.scaled_gemm fprop %qa, %qb {layer = "both"} : (!q, !q) -> !w
  %qx = te.quantize %x, %scale : (!w, tensor<f32>) -> !q
  return %second, %product, %qx : !history, !w, !q
}

// A launch that reads the history is no place to raise it.
// CHECK-LABEL: func @reads_history
// CHECK-NEXT: te_kernel.call {{.*}}fused = ["add"]
// CHECK-NEXT: te_kernel.call {{.*}}fused = ["record_amax", "record_amax"]
func.func @reads_history(%a: tensor<f32>, %b: tensor<f32>,
                         %history: !history {te.role = #te.role<state>},
                         %record: i1 {te.role = #te.role<record>}) -> (!history, !history) {
  %twice = te.add %history, %history : (!history, !history) -> !history
  %first = te.record_amax %history[0], %a if %record : (!history, tensor<f32>, i1) -> !history
  %second = te.record_amax %first[1], %b if %record : (!history, tensor<f32>, i1) -> !history
  return %second, %twice : !history, !history
}

!large = tensor<8192x4096xbf16>
!codes = !te.quantized<tensor<8192x4096xf8E4M3FN>, rowwise>
!heads = tensor<1x256x128xbf16>
!sums = tensor<1x2x256xf32>

// A large weight is cast before the attention, and raises the history ahead of what it has passed.
// CHECK-LABEL: func @beside_attention
// CHECK-SAME: %[[HISTORY:[^ ]*]]: tensor<2x4xf32>
// CHECK-NEXT: %[[WEIGHT:.*]]:2 = te_kernel.call {{.*}}(%[[HISTORY]],
// CHECK-NEXT: te.attention
// CHECK-NEXT: %[[LAST:.*]] = te_kernel.call {{.*}}(%[[WEIGHT]]#0,
// CHECK-NEXT: return %[[LAST]], %[[WEIGHT]]#1
func.func @beside_attention(%history: !history {te.role = #te.role<state>}, %x: !heads,
                            %w: !large {te.role = #parameter}, %scale: tensor<f32>,
                            %record: i1 {te.role = #te.role<record>}) -> (!history, !codes) {
  %y, %sums = te.attention %x, %x, %x <heads = 2, kv_heads = 2, causal = true>
      : (!heads, !heads, !heads) -> (!heads, !sums)
  %amax_y = te.amax %y : (!heads) -> tensor<f32>
  %first = te.record_amax %history[0], %amax_y if %record : (!history, tensor<f32>, i1) -> !history
  %amax_w = te.amax %w : (!large) -> tensor<f32>
  %second = te.record_amax %first[1], %amax_w if %record : (!history, tensor<f32>, i1) -> !history
  %qw = te.quantize %w, %scale : (!large, tensor<f32>) -> !codes
  return %second, %qw : !history, !codes
}

// Updates of separate states share a launch, unless one's old scales are read in between.
// CHECK-LABEL: func @update
// CHECK-NEXT: te_kernel.call {{.*}}fused = ["update_scale", "update_scale"]
// CHECK-NEXT: te_kernel.call {{.*}}fused = ["add"]
// CHECK-NEXT: te_kernel.call {{.*}}fused = ["update_scale"]
!scales = tensor<2xf32>
func.func @update(%a: !scales, %of_a: !history, %b: !scales, %of_b: !history, %c: !scales,
                  %of_c: !history) -> (!scales, !scales, !scales, !scales) {
  %new_a:2 = te.update_scale max %a, %of_a {limits = array<f32: 448.0, 448.0>}
      : (!scales, !history) -> (!scales, !history)
  %new_b:2 = te.update_scale max %b, %of_b {limits = array<f32: 448.0, 448.0>}
      : (!scales, !history) -> (!scales, !history)
  %twice = te.add %c, %c : (!scales, !scales) -> !scales
  %new_c:2 = te.update_scale max %c, %of_c {limits = array<f32: 448.0, 448.0>}
      : (!scales, !history) -> (!scales, !history)
  return %new_a#0, %new_b#0, %new_c#0, %twice : !scales, !scales, !scales, !scales
}

// Neighbours in a declared entry point share a launch, until the first of them comes again.
// CHECK-LABEL: func @double
// CHECK-NEXT: te_kernel.call {{.*}}fused = ["add", "add"], tied = array<i64: 0, 1>
// CHECK-NEXT: te_kernel.call {{.*}}fused = ["add", "add"], tied = array<i64: 0, 1>
// CHECK-NEXT: return
!wide = tensor<64x512xf32>
!tall = tensor<128x256xf32>
func.func @double(%a: !wide {te.name = "a", te.role = #te.role<state>},
                  %b: !tall {te.name = "b", te.role = #te.role<state>},
                  %c: !wide {te.name = "c", te.role = #te.role<state>},
                  %d: !tall {te.name = "d", te.role = #te.role<state>})
    -> (!wide {te.name = "a", te.role = #te.role<state>},
        !tall {te.name = "b", te.role = #te.role<state>},
        !wide {te.name = "c", te.role = #te.role<state>},
        !tall {te.name = "d", te.role = #te.role<state>}) attributes {te.entry} {
  %new_a = te.add %a, %a : (!wide, !wide) -> !wide
  %new_b = te.add %b, %b : (!tall, !tall) -> !tall
  %new_c = te.add %c, %c : (!wide, !wide) -> !wide
  %new_d = te.add %d, %d : (!tall, !tall) -> !tall
  return %new_a, %new_b, %new_c, %new_d : !wide, !tall, !wide, !tall
}
