// RUN: te-opt %s --te-decompose --te-form-kernels --te-schedule-kernels | FileCheck %s
// RUN: te-opt %s --te-decompose --te-form-kernels --te-schedule-kernels=target=sm_89 | FileCheck %s --check-prefix=ADA
// RUN: sed s/4000/1000/ %s | te-opt --te-decompose --te-form-kernels --te-schedule-kernels \
// RUN:   | FileCheck %s --check-prefix=ADA
// RUN: te-opt %s --te-decompose --te-form-kernels --te-schedule-kernels=schedule=column_sum:tile_rows=24,rows_per_thread=1 \
// RUN:   | FileCheck %s --check-prefix=OVERRIDE
// RUN: not te-opt %s --te-decompose --te-form-kernels --te-schedule-kernels=schedule=norm:depth=2 2>&1 \
// RUN:   | FileCheck %s --check-prefix=BAD

!x = tensor<?x4096xbf16, #te.dims<tokens: 4000>>
!column = !te.quantized<tensor<?x4096xf8E4M3FN, #te.dims<tokens: 4000>>, columnwise>

// CHECK-LABEL: func @forward
// CHECK: %[[PARTIAL:.*]] = te_kernel.call @forward_column_sum{{.*}} -> tensor<32x4096xf32>
// CHECK: %[[SUMS:.*]] = te_kernel.call @fold_sums(%[[PARTIAL]])
// CHECK: return {{.*}}, %[[SUMS]]
func.func @forward(%x: !x, %dy: !x, %gamma: tensor<4096xbf16>, %scale: tensor<f32>)
    -> (!column, tensor<4096xbf16>) {
  %n = te.norm rms %x, %gamma : (!x, tensor<4096xbf16>) -> !x
  %q = te.quantize %n, %scale : (!x, tensor<f32>) -> !column
  %sums = te.column_sum %dy : (!x) -> tensor<4096xbf16>
  return %q, %sums : !column, tensor<4096xbf16>
}

// A tile of whole rows is as tall as shared memory allows, unless there are few rows.
// CHECK: segment 4096 schedule <tile_rows = 32, segment_columns = 4096,
// ADA: segment 4096 schedule <tile_rows = 16, segment_columns = 4096,

// CHECK: te_kernel.column_reduce sum {{.*}} partial
// CHECK: te_kernel.kernel @fold_sums
// CHECK: schedule <tile_rows = 0,

// An override is rounded up to whole steps.
// OVERRIDE: te_kernel.kernel @forward_column_sum
// OVERRIDE: schedule <tile_rows = 32, {{.*}} row_teams = 16, rows_per_thread = 1,

// BAD: bad setting 'depth=2' in the schedule 'norm:depth=2'
