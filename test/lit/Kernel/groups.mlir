// RUN: te-opt %s --split-input-file --te-decompose --te-form-kernels --te-schedule-kernels --verify-diagnostics | FileCheck %s

!x = tensor<300x64xbf16>
!table = !te.groups<4 of 300>
!row = !te.quantized<tensor<300x64xf8E4M3FN>, rowwise, groups 4>
!column = !te.quantized<tensor<300x64xf8E4M3FN>, columnwise, groups 4>

// The activation is stored in all its rows, by the tile program that casts those of the groups.
// CHECK-LABEL: func @delayed
// CHECK-NEXT: te_kernel.call @delayed_group_table
// CHECK-NEXT: te_kernel.call @delayed_gelu_amax_quantize
// CHECK-NEXT: return
// CHECK: te_kernel.tile_program {{.*}} by 64 groups 4 table %{{.*}} gaps
// CHECK: te_kernel.store {{.*}} pitch 64 :
// CHECK: te_kernel.atomic_amax {{.*}} at 16 if {{.*}} {group_stride = 16 : i64}
// CHECK: te_kernel.load {{.*}} at 1 strides 0, 0 {group_stride = 1 : i64}
// CHECK: te_kernel.store {{.*}} pitch 64 padded {grouped}
// CHECK: te_kernel.store {{.*}} pitch 896 transposed padded {grouped}
// CHECK: te_kernel.tile_program {{.*}} by 1 groups 4 schedule
// CHECK: te_kernel.store_scalar {{.*}} {group_stride = 1 : i64}
func.func @delayed(%x: !x, %sizes: tensor<4xi32>, %scales: tensor<5xf32>, %history: tensor<5x16xf32>,
                   %record: i1) -> (!x, !row, !column, tensor<5x16xf32>) {
  %table = te.group_table %sizes : (tensor<4xi32>) -> !table
  %y = te.activation gelu %x : (!x) -> !x
  %amax = te.amax %y groups %table : (!x, !table) -> tensor<4xf32>
  %raised = te.record_amax %history[1], %amax if %record
      : (tensor<5x16xf32>, tensor<4xf32>, i1) -> tensor<5x16xf32>
  %scale = te.read_scale %scales[1] : (tensor<5xf32>) -> tensor<4xf32>
  %q:2 = te.quantize %y, %scale groups %table : (!x, tensor<4xf32>, !table) -> (!row, !column)
  return %y, %q#0, %q#1, %raised : !x, !row, !column, tensor<5x16xf32>
}

// -----

!x = tensor<300x64xbf16>
!table = !te.groups<4 of 300>
!row = !te.quantized<tensor<300x64xf8E4M3FN>, rowwise, 1x128xf32, groups 4>

// Counts must not see the rows of no group, so their tile program stays apart from the store.
// CHECK-LABEL: te_kernel.kernel @counted_gelu_block_quantize
// CHECK: te_kernel.tile_program {{.*}} by 64 schedule
// CHECK: te_kernel.tile_program {{.*}} by 64 groups 4 table %{{[a-z0-9]*}} schedule
// CHECK: te_kernel.count
func.func @counted(%x: !x, %sizes: tensor<4xi32>) -> (!x, !row, tensor<3xi64>) {
  %table = te.group_table %sizes : (tensor<4xi32>) -> !table
  %y = te.activation gelu %x : (!x) -> !x
  %q, %counts = te.block_quantize %y groups %table : (!x, !table) -> (!row, tensor<3xi64>)
  return %y, %q, %counts : !x, !row, tensor<3xi64>
}

// -----

!x = tensor<300x64xbf16>
!table = !te.groups<4 of 300>
!tokens = !te.quantized<tensor<300x64xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>

// CHECK-LABEL: func @other_groups
// CHECK-DAG: te_kernel.call @other_groups_dequantize
// CHECK-DAG: te_kernel.call @other_groups_grouped_column_sum
// CHECK: te_kernel.call @fold_sums
// CHECK: te_kernel.column_reduce sum {{.*}} partial
// CHECK: te_kernel.device_call "fold_groups"
func.func @other_groups(%q: !tokens, %a: tensor<4xi32>, %b: tensor<4xi32>) -> tensor<4x64xf32> {
  %first = te.group_table %a : (tensor<4xi32>) -> !table
  %second = te.group_table %b : (tensor<4xi32>) -> !table
  %x = te.dequantize %q groups %first : (!tokens, !table) -> !x
  // expected-remark @+1 {{declined to fuse grouped_column_sum with what computes its input: they divide the matrix in different ways}}
  %sums = te.grouped_column_sum %x groups %second : (!x, !table) -> tensor<4x64xf32>
  return %sums : tensor<4x64xf32>
}

// -----

!x = tensor<100x64xbf16>
!rows = tensor<100x3xi32>
!y = tensor<100x3x64xbf16>

// Both gathers share one inversion.
// CHECK-LABEL: func @gathers
// CHECK-NEXT: te_kernel.call @invert_rows
// CHECK-NOT: te_kernel.call @invert_rows
// CHECK: te_kernel.load {{.*}} strides 64, 1 gather %{{.*}} <rows = {{.*}}, copies = 3>
// CHECK: te_kernel.load {{.*}} strides 1, 0 gather %{{.*}} <rows = {{.*}}, copies = 1>
func.func @gathers(%a: !x, %b: !x, %rows: !rows, %weights: tensor<100x3xf32>) -> (!y, !y) {
  %plain = te.permute %a, %rows : (!x, !rows) -> !y
  %weighted = te.permute %b, %rows, %weights : (!x, !rows, tensor<100x3xf32>) -> !y
  return %plain, %weighted : !y, !y
}
