// RUN: te-opt %s --split-input-file --te-decompose --te-form-kernels --verify-diagnostics | FileCheck %s

!x = tensor<64x768xbf16>
!codes = tensor<64x768xf8E4M3FN>
!row = !te.quantized<!codes, rowwise>
!column = !te.quantized<!codes, columnwise>

// One load serves the sum, the norm and both copies. Only the stated rounding is made.
// CHECK-LABEL: func @delayed
// CHECK: te_kernel.call @delayed_add_norm_amax_quantize({{.*}}tied = array<i64: -1, 2, -1, -1>
// CHECK-NEXT: return
// CHECK: te_kernel.tile_program {{.*}} by 768 segment 768
// CHECK: %[[SUM:.*]] = te_kernel.compute add
// CHECK: te_kernel.store %[[SUM]]
// CHECK: te_kernel.round %[[SUM]] to bf16
// CHECK-NOT: te_kernel.round
// CHECK: te_kernel.atomic_amax {{.*}} at 16 if
// CHECK: te_kernel.store %[[SCALED:.*]], {{.*}} pitch 768 padded
// CHECK-NEXT: te_kernel.store %[[SCALED]], {{.*}} pitch 64 transposed padded
func.func @delayed(%a: !x, %b: !x, %gamma: tensor<768xbf16>, %scales: tensor<2xf32>,
                   %history: tensor<2x16xf32>, %record: i1) -> (!x, !row, !column, tensor<2x16xf32>) {
  %sum = te.add %a, %b : (!x, !x) -> !x
  %n = te.norm rms %sum, %gamma : (!x, tensor<768xbf16>) -> tensor<64x768xf32>
  %amax = te.amax %n : (tensor<64x768xf32>) -> tensor<f32>
  %raised = te.record_amax %history[1], %amax if %record
      : (tensor<2x16xf32>, tensor<f32>, i1) -> tensor<2x16xf32>
  %scale = te.read_scale %scales[1] : (tensor<2xf32>) -> tensor<f32>
  %q:2 = te.quantize %n, %scale : (tensor<64x768xf32>, tensor<f32>) -> (!row, !column)
  return %sum, %q#0, %q#1, %raised : !x, !row, !column, tensor<2x16xf32>
}

// -----

!x = tensor<64x768xbf16>
!row = !te.quantized<tensor<64x768xf8E4M3FN>, rowwise>

// The second pass computes the norm again, from the statistics of the first.
// CHECK-LABEL: func @current
// CHECK: %[[FIRST:.*]]:2 = te_kernel.call @current_norm_amax{{.*}}zeroed = array<i64: 1>{{.*}} -> (tensor<64x1xf32>, tensor<f32>)
// CHECK: te_kernel.call @current_norm_quantize({{.*}}%[[FIRST]]#0
// CHECK: te_kernel.kernel @current_norm_quantize
// CHECK-NOT: te_kernel.row_sum
func.func @current(%x: !x, %gamma: tensor<768xbf16>) -> !row {
  %n = te.norm rms %x, %gamma : (!x, tensor<768xbf16>) -> !x
  %amax = te.amax %n : (!x) -> tensor<f32>
  %scale = te.compute_scale %amax for f8E4M3FN : (tensor<f32>) -> tensor<f32>
  %q = te.quantize %n, %scale : (!x, tensor<f32>) -> !row
  return %q : !row
}

// -----

!x = tensor<64x768xbf16>
!row = !te.quantized<tensor<64x768xf8E4M3FN>, rowwise>

// Reading three tensors again would cost more than writing and reading their sum.
// CHECK-LABEL: func @stored
// CHECK: te_kernel.call @stored_add_amax({{.*}} -> (tensor<64x768xbf16>, tensor<f32>)
// CHECK: te_kernel.call @stored_quantize(
func.func @stored(%a: !x, %b: !x, %c: !x) -> !row {
  %two = te.add %a, %b : (!x, !x) -> !x
  %three = te.add %two, %c : (!x, !x) -> !x
  %amax = te.amax %three : (!x) -> tensor<f32>
  %scale = te.compute_scale %amax for f8E4M3FN : (tensor<f32>) -> tensor<f32>
  %q = te.quantize %three, %scale : (!x, tensor<f32>) -> !row
  return %q : !row
}

// -----

!wide = tensor<256x512xbf16>
!codes = tensor<256x512xf8E4M3FN>
!row = !te.quantized<!codes, rowwise, 1x32xf8E8M0FNU>
!column = !te.quantized<!codes, columnwise, 32x1xf8E8M0FNU>

// Both halves of a gated gradient share one tile program, and each has a transposed body.
// CHECK-LABEL: te_kernel.kernel @gated_swiglu_grad_block_quantize
// CHECK: te_kernel.tile_program {{.*}} by 256
// CHECK-NOT: te_kernel.tile_program
// CHECK-COUNT-2: te_kernel.transposed
// CHECK-NOT: te_kernel.tile_program
func.func @gated(%grad: tensor<256x256xbf16>, %x: !wide) -> (!row, !column) {
  %dx = te.activation_grad swiglu %grad, %x : (tensor<256x256xbf16>, !wide) -> !wide
  %row = te.block_quantize %dx : (!wide) -> !row
  %column = te.block_quantize %dx : (!wide) -> !column
  return %row, %column : !row, !column
}

// -----

!x = tensor<64x768xbf16>

// CHECK-LABEL: func @unrelated
// CHECK: te_kernel.call @unrelated_gelu
// CHECK: te_kernel.call @unrelated_relu
func.func @unrelated(%a: !x, %b: !x) -> (!x, !x) {
  %first = te.activation gelu %a : (!x) -> !x
  %second = te.activation relu %b : (!x) -> !x
  return %first, %second : !x, !x
}

// -----

!x = tensor<64x768xbf16>

// The first kernel stores a number for each row, from which the second computes the norm again.
// CHECK-LABEL: func @long_segments
// CHECK: te_kernel.call {{.*}} -> tensor<64x1xf32>
// CHECK: te_kernel.call {{.*}}fused = ["norm", "rope"]
func.func @long_segments(%x: !x, %gamma: tensor<768xbf16>, %positions: tensor<64xi32>) -> !x {
  %n = te.norm rms %x, %gamma : (!x, tensor<768xbf16>) -> !x
  %turned = te.rope %n, %positions {head_dim = 64} : (!x, tensor<64xi32>) -> !x
  return %turned : !x
}

// -----

!x = tensor<64x768xbf16>

// CHECK-LABEL: func @segments
// CHECK-COUNT-2: te_kernel.call
func.func @segments(%x: !x, %gamma: tensor<256xbf16>, %positions: tensor<64xi32>) -> !x {
  %n = te.norm rms %x, %gamma : (!x, tensor<256xbf16>) -> !x
  // expected-remark @+1 {{declined to fuse rope with what computes its input: they divide the matrix in different ways}}
  %turned = te.rope %n, %positions {head_dim = 64} : (!x, tensor<64xi32>) -> !x
  return %turned : !x
}

// -----

!x = tensor<64x16384xbf16>
!column = !te.quantized<tensor<64x16384xf8E4M3FN>, columnwise>

// CHECK-LABEL: func @wide
// CHECK-COUNT-2: te_kernel.call
func.func @wide(%x: !x, %gamma: tensor<16384xbf16>, %scale: tensor<f32>) -> (!x, !column) {
  %n = te.norm rms %x, %gamma : (!x, tensor<16384xbf16>) -> !x
  // expected-remark @+1 {{the rows to be transposed do not fit in shared memory}}
  %q = te.quantize %n, %scale : (!x, tensor<f32>) -> !column
  return %n, %q : !x, !column
}

// Here the cast computes the norm again after a pass for its statistics, which is no remark.
// CHECK-LABEL: func @wide_again
// CHECK: te_kernel.call @wide_again_norm(
// CHECK: te_kernel.call @wide_again_norm_quantize(
func.func @wide_again(%x: !x, %gamma: tensor<16384xbf16>, %scale: tensor<f32>) -> !column {
  %n = te.norm rms %x, %gamma : (!x, tensor<16384xbf16>) -> !x
  %q = te.quantize %n, %scale : (!x, tensor<f32>) -> !column
  return %q : !column
}

// -----

!x = tensor<32x64xbf16>
!codes = tensor<32x64xf4E2M1FN>
!row = !te.quantized<!codes, rowwise, 1x16xf8E4M3FN>
!column = !te.quantized<!codes, columnwise, 16x1xf8E4M3FN>

// The two directions draw different bits, even from one stream.
// CHECK-LABEL: te_kernel.kernel @one_stream_block_quantize
// CHECK-COUNT-2: te_kernel.random
func.func @one_stream(%x: !x, %amax: tensor<f32>, %seed: tensor<2xi64>) -> (!row, !column) {
  %row = te.block_quantize %x amax %amax seed %seed : (!x, tensor<f32>, tensor<2xi64>) -> !row
  %column = te.block_quantize %x amax %amax seed %seed : (!x, tensor<f32>, tensor<2xi64>) -> !column
  return %row, %column : !row, !column
}

// -----

!scales = tensor<1xf32>
!history = tensor<1x4xf32>

// CHECK-LABEL: func @read_before_update
// CHECK: te_kernel.call @read_before_update_read_scale
// CHECK: te_kernel.call @read_before_update_update_scale
func.func @read_before_update(%scales: !scales, %history: !history) -> (!scales, !history, tensor<f32>) {
  %new:2 = te.update_scale max %scales, %history {limits = array<f32: 448.0>}
      : (!scales, !history) -> (!scales, !history)
  %old = te.read_scale %scales[0] : (!scales) -> tensor<f32>
  return %new#0, %new#1, %old : !scales, !history, tensor<f32>
}

// CHECK-LABEL: func @view_before_update
// CHECK: te.gemm
// CHECK: te_kernel.call @view_before_update_update_scale
func.func @view_before_update(%scales: tensor<2xf32>, %history: tensor<2x4xf32>, %x: tensor<1x4xf32>)
    -> (tensor<2xf32>, tensor<2x4xf32>, tensor<1x1xf32>) {
  %new:2 = te.update_scale max %scales, %history {limits = array<f32: 448.0, 448.0>}
      : (tensor<2xf32>, tensor<2x4xf32>) -> (tensor<2xf32>, tensor<2x4xf32>)
  %old = te.slice %scales axis 0 from 0 : (tensor<2xf32>) -> tensor<1xf32>
  %y = te.gemm fprop %x rowwise, %x rowwise, %old {layer = "fc"}
      : (tensor<1x4xf32>, tensor<1x4xf32>, tensor<1xf32>) -> tensor<1x1xf32>
  return %new#0, %new#1, %y : tensor<2xf32>, tensor<2x4xf32>, tensor<1x1xf32>
}

// -----

!history = tensor<2x4xf32>

// No kernel raises a history that it reads.
// CHECK-LABEL: func @read_before_record
// CHECK-NEXT: te_kernel.call {{.*}}fused = ["add", "amax"]
// CHECK-NEXT: te_kernel.call {{.*}}fused = ["record_amax"]
func.func @read_before_record(%history: !history, %record: i1) -> (!history, !history) {
  %twice = te.add %history, %history : (!history, !history) -> !history
  %amax = te.amax %twice : (!history) -> tensor<f32>
  %new = te.record_amax %history[1], %amax if %record : (!history, tensor<f32>, i1) -> !history
  return %new, %twice : !history, !history
}
