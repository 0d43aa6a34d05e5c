// RUN: te-opt %s --te-decompose --te-form-kernels --te-generate-gemms=gemms=fused --verify-diagnostics | FileCheck %s
// RUN: te-opt %s --te-decompose --te-form-kernels --te-generate-gemms | FileCheck %s --check-prefix=AUTO
// RUN: te-opt %s --te-decompose --te-form-kernels --te-generate-gemms=gemms=library/small.:alone,columns=128 \
// RUN:   | FileCheck %s --check-prefix=RULES

!x = !te.quantized<tensor<8192x4096xf8E4M3FN>, rowwise>
!w = !te.quantized<tensor<8192x4096xf8E4M3FN>, rowwise>
!wide = tensor<8192x8192xbf16>
!half = tensor<8192x4096xbf16>
!q = !te.quantized<tensor<64x64xf8E4M3FN>, rowwise>
!y = tensor<64x64xbf16>
!deep = !te.quantized<tensor<768x8192xf8E4M3FN>, rowwise>
!narrow = tensor<768x768xbf16>
!stack = tensor<4x64x64xbf16>
!table = !te.groups<4 of 64>

// CHECK-LABEL: func @gated
// CHECK-NEXT: te_kernel.call @gated_fprop_swiglu({{.*}} -> (tensor<8192x4096xbf16>, tensor<1xi32>, tensor<8192x8192xbf16>)
// CHECK-NEXT: return
// AUTO-LABEL: func @gated
// AUTO-NEXT: te_kernel.call @gated_fprop_swiglu
// RULES-LABEL: func @gated
// RULES-NEXT: te.scaled_gemm
func.func @gated(%x: !x, %w: !w) -> (!half, !wide) {
  %p = te.scaled_gemm fprop %x, %w {layer = "gated", fast_accumulation} : (!x, !w) -> !wide
  %y = te.activation swiglu %p : (!wide) -> !half
  return %y, %p : !half, !wide
}

// CHECK-LABEL: func @small
// CHECK-NEXT: te_kernel.call @small_dgrad_add({{.*}} -> (tensor<64x64xbf16>, tensor<1xi32>)
// AUTO-LABEL: func @small
// AUTO-NEXT: te.scaled_gemm
// RULES-LABEL: func @small
// RULES-NEXT: te_kernel.call @small_dgrad(
// RULES-NEXT: te_kernel.call @small_add(
// RULES: te_kernel.mainloop {{.*}}columns = 128
func.func @small(%x: !q, %w: !q, %residual: !y) -> !y {
  %p = te.scaled_gemm dgrad %x, %w {layer = "small"} : (!q, !q) -> !y
  %y = te.add %p, %residual : (!y, !y) -> !y
  return %y : !y
}

// Only a weight gradient has neighbours that use the multiprocessors which it leaves.
// AUTO-LABEL: func @narrow
// AUTO-NEXT: te_kernel.call @narrow_wgrad(
// AUTO-NEXT: te.scaled_gemm dgrad
func.func @narrow(%x: !deep) -> (!narrow, !narrow) {
  %dw = te.scaled_gemm wgrad %x, %x {layer = "narrow"} : (!deep, !deep) -> !narrow
  %dx = te.scaled_gemm dgrad %x, %x {layer = "narrow"} : (!deep, !deep) -> !narrow
  return %dw, %dx : !narrow, !narrow
}

// CHECK-LABEL: func @normed
// CHECK-NEXT: te_kernel.call @normed_fprop(
// CHECK-NEXT: te_kernel.call @normed_norm(
func.func @normed(%x: !x, %w: !w, %gamma: tensor<8192xbf16>) -> !wide {
  // expected-remark @+1 {{declined to fuse normed_norm with normed.fprop}}
  %p = te.scaled_gemm fprop %x, %w {layer = "normed"} : (!x, !w) -> !wide
  %y = te.norm rms %p, %gamma : (!wide, tensor<8192xbf16>) -> !wide
  return %y : !wide
}

// CHECK-LABEL: func @unaligned
// CHECK-NEXT: te.gemm
func.func @unaligned(%x: tensor<64x36xbf16>) -> !y {
  // expected-remark @+1 {{unaligned.fprop is left to cuBLASLt: the rows of its operands are not aligned}}
  %p = te.gemm fprop %x rowwise, %x rowwise {layer = "unaligned"}
      : (tensor<64x36xbf16>, tensor<64x36xbf16>) -> !y
  return %p : !y
}

// No library has a grouped GEMM, so even a small one is generated.
// AUTO-LABEL: func @experts
// AUTO-NEXT: te_kernel.call @experts_dgrad(
// AUTO-NEXT: te_kernel.call @experts_wgrad(
func.func @experts(%x: !y, %w: !stack, %table: !table) -> (!y, tensor<4x64x64xf32>) {
  %dx = te.grouped_gemm dgrad %x rowwise, %w columnwise groups %table {layer = "experts"}
      : (!y, !stack, !table) -> !y
  %dw = te.grouped_gemm wgrad %x columnwise, %x columnwise groups %table {layer = "experts"}
      : (!y, !y, !table) -> tensor<4x64x64xf32>
  return %dx, %dw : !y, tensor<4x64x64xf32>
}

// Both halves of the product come from one tile, and are stored because the caller wants them.
// CHECK-LABEL: te_kernel.kernel @gated_fprop_swiglu
// CHECK: te_kernel.mainloop {{.*}} tensor({{.*}}) to bf16
// CHECK-NEXT: te_kernel.tile_program {{.*}} by 4096
// CHECK: %[[GATE:.*]] = te_kernel.accumulator from 0
// CHECK-NEXT: te_kernel.store %[[GATE]], {{.*}} at 0 pitch 8192
// CHECK: %[[UP:.*]] = te_kernel.accumulator from 4096
// CHECK-NEXT: te_kernel.store %[[UP]], {{.*}} at 4096 pitch 8192

// CHECK-LABEL: te_kernel.kernel @small_dgrad_add
// CHECK: te_kernel.mainloop {{.*}} split to bf16
// CHECK: te_kernel.compute add
// CHECK-NEXT: te_kernel.store
// CHECK-NEXT: }

// CHECK-LABEL: te_kernel.kernel @experts_dgrad
// CHECK: te_kernel.mainloop {{.*}} table %[[TABLE:[a-z0-9]*]] to bf16 {{.*}}b_transposed, group_strides = array<i64: 4096, 0>
// CHECK-NEXT: te_kernel.tile_program {{.*}} groups 4 table %[[TABLE]] gaps

// Each group's 64 rows fill half a tile, so the tile program has groups too.
// CHECK-LABEL: te_kernel.kernel @experts_wgrad
// CHECK: te_kernel.mainloop {{.*}} to f32 {{.*}}a_transposed, b_transposed
// CHECK-NEXT: te_kernel.tile_program {{.*}} groups 4 schedule
