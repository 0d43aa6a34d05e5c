// RUN: te-opt %s --te-lower-dense --te-autodiff --te-split-step | te-opt | FileCheck %s
// RUN: not te-opt %s --te-autodiff 2>&1 | FileCheck %s --check-prefix=UNLOWERED
// RUN: te-opt %s --te-lower-dense --te-autodiff --te-split-step --te-add-error-flags | FileCheck %s --check-prefix=ROUTED

// UNLOWERED: 'te.grouped_dense' op must be lowered before it is differentiated
// What a router chooses cannot be out of range.
// ROUTED-NOT: error_flags

// CHECK-LABEL: @forward
// CHECK: %[[TABLE:.+]] = te.group_table {{.+}} -> !te.groups<3 of 9x2>
// CHECK: te.grouped_gemm fprop %{{.+}} rowwise, %arg2 rowwise, %arg3 groups %[[TABLE]] {layer = "fc"}
// CHECK-LABEL: @backward
// CHECK: %[[DY:.+]] = te.permute
// CHECK: %[[DW:.+]] = te.permuted_dot
// CHECK: te.grouped_column_sum %[[DY]] groups %[[SAVED:[a-z0-9]+]]
// CHECK: %[[DX:.+]] = te.grouped_gemm dgrad %[[DY]] rowwise, %{{.+}} columnwise groups %[[SAVED]]
// CHECK: te.grouped_gemm wgrad %[[DY]] columnwise, %{{.+}} columnwise groups %[[SAVED]]
// CHECK: te.unpermute %[[DX]]
// CHECK: te.route_grad sigmoid %[[DW]], {{.+}} {renormalize}
func.func @forward(%x: tensor<9x8xf32>, %logits: tensor<9x3xf32>,
                   %w: tensor<3x6x8xf32> {te.name = "fc.weight"},
                   %b: tensor<3x6xf32>) -> tensor<9x6xf32> {
  %weights, %experts = te.route sigmoid %logits {renormalize}
      : (tensor<9x3xf32>) -> (tensor<9x2xf32>, tensor<9x2xi32>)
  %rows, %sizes = te.sort_by_expert %experts : (tensor<9x2xi32>) -> (tensor<9x2xi32>, tensor<3xi32>)
  %p = te.permute %x, %rows : (tensor<9x8xf32>, tensor<9x2xi32>) -> tensor<9x2x8xf32>
  %h = te.grouped_dense %p, %w, %b groups %sizes {transposed}
      : (tensor<9x2x8xf32>, tensor<3x6x8xf32>, tensor<3x6xf32>, tensor<3xi32>) -> tensor<9x2x6xf32>
  %y = te.unpermute %h, %rows, %weights
      : (tensor<9x2x6xf32>, tensor<9x2xi32>, tensor<9x2xf32>) -> tensor<9x6xf32>
  return %y : tensor<9x6xf32>
}
