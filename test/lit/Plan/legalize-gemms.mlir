// RUN: te-opt %s --split-input-file --te-legalize | FileCheck %s
// Legal IR stays as it is.
// RUN: te-opt %s --split-input-file --te-legalize -o %t
// RUN: te-opt %t --split-input-file --te-legalize | diff %t -

!dy = !te.quantized<tensor<?x48xf8E5M2, #te.dims<tokens: 9>>, columnwise>
!x = !te.quantized<tensor<?x64xf8E4M3FN, #te.dims<tokens: 9>>, columnwise>

// A joint weight's gradient is one GEMM for each part.
// CHECK-LABEL: func @forward
// CHECK-SAME:    (%[[DY:[^:]*]]: {{.*}}, %[[X:arg1]]:
// CHECK-NEXT:    %[[DQ:.*]] = te.slice %[[DY]] axis 1 from 0
// CHECK-NEXT:    %[[Q:.*]] = te.scaled_gemm wgrad %[[DQ]], %[[X]] {{.*}} -> tensor<32x64xbf16>
// CHECK-NEXT:    %[[DK:.*]] = te.slice %[[DY]] axis 1 from 32
// CHECK-NEXT:    %[[K:.*]] = te.scaled_gemm wgrad %[[DK]], %[[X]] {{.*}} -> tensor<16x64xbf16>
// CHECK-NEXT:    return %[[Q]], %[[K]]
func.func @forward(%dy: !dy, %x: !x) -> (tensor<32x64xbf16>, tensor<16x64xbf16>) {
  %w = te.scaled_gemm wgrad %dy, %x {layer = "qk"} : (!dy, !x) -> tensor<48x64xbf16>
  %q = te.slice %w axis 0 from 0 : (tensor<48x64xbf16>) -> tensor<32x64xbf16>
  %k = te.slice %w axis 0 from 32 : (tensor<48x64xbf16>) -> tensor<16x64xbf16>
  return %q, %k : tensor<32x64xbf16>, tensor<16x64xbf16>
}

// -----

// Weights that are joined along their columns slice the right operand.
// CHECK-LABEL: func @forward
// CHECK-NEXT:    %[[PART:.*]] = te.slice %arg1 axis 1 from 32
// CHECK-NEXT:    %[[K:.*]] = te.gemm wgrad %arg0 columnwise, %[[PART]] columnwise
// CHECK-NEXT:    return %[[K]]
func.func @forward(%x: tensor<9x64xbf16>, %dy: tensor<9x48xbf16>) -> tensor<64x16xbf16> {
  %w = te.gemm wgrad %x columnwise, %dy columnwise {layer = "qk"}
      : (tensor<9x64xbf16>, tensor<9x48xbf16>) -> tensor<64x48xbf16>
  %k = te.slice %w axis 1 from 32 : (tensor<64x48xbf16>) -> tensor<64x16xbf16>
  return %k : tensor<64x16xbf16>
}

// -----

// A gradient that is also wanted whole is computed once.
// CHECK-LABEL: func @forward
// CHECK-NEXT:    te.gemm wgrad %arg0 columnwise, %arg1 columnwise
// CHECK-NOT:     te.gemm
// CHECK:         return
func.func @forward(%x: tensor<9x64xbf16>, %dy: tensor<9x48xbf16>)
    -> (tensor<64x48xbf16>, tensor<64x16xbf16>) {
  %w = te.gemm wgrad %x columnwise, %dy columnwise {layer = "qk"}
      : (tensor<9x64xbf16>, tensor<9x48xbf16>) -> tensor<64x48xbf16>
  %k = te.slice %w axis 1 from 32 : (tensor<64x48xbf16>) -> tensor<64x16xbf16>
  return %w, %k : tensor<64x48xbf16>, tensor<64x16xbf16>
}

// -----

!x = !te.quantized<tensor<7x50xf8E4M3FN>, rowwise>
!w = !te.quantized<tensor<32x50xf8E4M3FN>, rowwise>

// FP8 storage is padded already, so only ragged columns of a result matter.
// CHECK-LABEL: func @forward
// CHECK-NEXT:    te.scaled_gemm fprop %arg0, %arg1, %arg2
// CHECK-NEXT:    return
func.func @forward(%x: !x, %w: !w, %b: tensor<32xbf16>) -> tensor<7x32xf32> {
  %y = te.scaled_gemm fprop %x, %w, %b {layer = "fc"} : (!x, !w, tensor<32xbf16>) -> tensor<7x32xf32>
  return %y : tensor<7x32xf32>
}

// -----

!x = !te.quantized<tensor<7x50xf8E4M3FN>, rowwise>
!w = !te.quantized<tensor<20x50xf8E4M3FN>, rowwise>

// The product stays in FP32, so that the sum with the bias is still rounded once.
// CHECK-LABEL: func @forward
// CHECK-NEXT:    %[[PADDED:.*]] = te.scaled_gemm fprop %arg0, %arg1 {{.*}} -> tensor<7x32xf32>
// CHECK-NEXT:    %[[PRODUCT:.*]] = te.slice %[[PADDED]] axis 1 from 0 {{.*}} -> tensor<7x20xf32>
// CHECK-NEXT:    %[[Y:.*]] = te.add %[[PRODUCT]], %arg2 {{.*}} -> tensor<7x20xbf16>
// CHECK-NEXT:    return %[[Y]]
func.func @forward(%x: !x, %w: !w, %b: tensor<20xbf16>) -> tensor<7x20xbf16> {
  %y = te.scaled_gemm fprop %x, %w, %b {layer = "fc"} : (!x, !w, tensor<20xbf16>) -> tensor<7x20xbf16>
  return %y : tensor<7x20xbf16>
}

// -----

// cuBLASLt adds only a bias of the result's type.
// CHECK-LABEL: func @forward
// CHECK-NEXT:    %[[PRODUCT:.*]] = te.gemm fprop %arg0 rowwise, %arg1 rowwise {layer
// CHECK-NEXT:    te.add %[[PRODUCT]], %arg2
func.func @forward(%x: tensor<7x8xbf16>, %w: tensor<16x8xbf16>, %b: tensor<16xbf16>)
    -> tensor<7x16xf32> {
  %y = te.gemm fprop %x rowwise, %w rowwise, %b {layer = "fc"}
      : (tensor<7x8xbf16>, tensor<16x8xbf16>, tensor<16xbf16>) -> tensor<7x16xf32>
  return %y : tensor<7x16xf32>
}

// -----

// Rows of 16-bit matrices are padded to 16 bytes. The number of tokens is free.
// CHECK-LABEL: func @forward
// CHECK:         %[[X:.*]] = te.concat %arg0, {{.*}} -> tensor<7x16xf16>
// CHECK:         %[[WIDE:.*]] = te.concat %arg1, {{.*}} -> tensor<5x16xf16>
// CHECK:         %[[W:.*]] = te.concat %[[WIDE]], {{.*}} -> tensor<8x16xf16>
// CHECK:         %[[B:.*]] = te.concat %arg2, {{.*}} -> tensor<8xf16>
// CHECK-NEXT:    te.gemm fprop %[[X]] rowwise, %[[W]] rowwise, %[[B]] {{.*}} -> tensor<7x8xf16>
// CHECK-NEXT:    te.slice {{.*}} -> tensor<7x5xf16>
// CHECK-NEXT:    te.copy
func.func @forward(%x: tensor<7x10xf16>, %w: tensor<5x10xf16>, %b: tensor<5xf16>) -> tensor<7x5xf16> {
  %y = te.gemm fprop %x rowwise, %w rowwise, %b {layer = "fc"}
      : (tensor<7x10xf16>, tensor<5x10xf16>, tensor<5xf16>) -> tensor<7x5xf16>
  return %y : tensor<7x5xf16>
}

// -----

// In a weight gradient the rows of the result are the columns of an operand.
// CHECK-LABEL: func @forward
// CHECK:         %[[DY:.*]] = te.concat %arg0, {{.*}} -> tensor<7x8xf32>
// CHECK-NEXT:    te.gemm wgrad %[[DY]] columnwise, %arg1 columnwise {{.*}} -> tensor<8x12xf32>
// CHECK-NEXT:    te.slice {{.*}} axis 0 from 0 {{.*}} -> tensor<5x12xf32>
func.func @forward(%dy: tensor<7x5xf32>, %x: tensor<7x12xf32>) -> tensor<5x12xf32> {
  %w = te.gemm wgrad %dy columnwise, %x columnwise {layer = "fc"}
      : (tensor<7x5xf32>, tensor<7x12xf32>) -> tensor<5x12xf32>
  return %w : tensor<5x12xf32>
}

// -----

// Where the rows of a result have several axes, they are neither split nor padded.
// CHECK-LABEL: func @forward
// CHECK-NEXT:    te.gemm wgrad %arg0 columnwise, %arg1 columnwise {{.*}} -> tensor<2x3x8xf32>
// CHECK-NEXT:    te.slice
func.func @forward(%dy: tensor<7x6xf32>, %x: tensor<7x8xf32>) -> tensor<1x3x8xf32> {
  %w = te.gemm wgrad %dy columnwise, %x columnwise {layer = "fc"}
      : (tensor<7x6xf32>, tensor<7x8xf32>) -> tensor<2x3x8xf32>
  %head = te.slice %w axis 0 from 1 : (tensor<2x3x8xf32>) -> tensor<1x3x8xf32>
  return %head : tensor<1x3x8xf32>
}
