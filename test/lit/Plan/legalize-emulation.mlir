// RUN: te-opt %s --split-input-file --te-legalize=target=sm_80 --verify-diagnostics | FileCheck %s
// RUN: sed /expected-/d %s | te-opt --split-input-file --te-legalize=target=sm_89 2>&1 \
// RUN:   | FileCheck %s --check-prefix=FP8
// RUN: not te-opt %s --split-input-file --te-legalize=target=sm_75 2>&1 \
// RUN:   | FileCheck %s --check-prefix=UNKNOWN

// UNKNOWN: error: unknown target 'sm_75'; the targets are sm_80, sm_89, sm_90a, sm_100a, sm_100f, sm_103a, sm_120a, sm_120f, sm_121a

// FP8-NOT: remark:
// FP8:     remark: the fprop GEMM of 'part' is emulated in BF16: its right operand is a slice that cannot be padded
// FP8-NOT: remark:

!dy = !te.quantized<tensor<8x32xf8E5M2>, rowwise>
!w = !te.quantized<tensor<32x64xf8E4M3FN>, columnwise>

// CHECK-LABEL: func @forward
// CHECK-NEXT:    %[[DY:.*]] = te.dequantize %arg0 {{.*}} -> tensor<8x32xbf16>
// CHECK-NEXT:    %[[W:.*]] = te.dequantize %arg1 {{.*}} -> tensor<32x64xbf16>
// CHECK-NEXT:    %[[DX:.*]] = te.gemm dgrad %[[DY]] rowwise, %[[W]] columnwise {{.*}} -> tensor<8x64xf32>
// CHECK-NEXT:    te.convert %[[DX]] {{.*}} -> tensor<8x64xf16>
func.func @forward(%dy: !dy, %w: !w) -> tensor<8x64xf16> {
  // expected-remark @+1 {{the dgrad GEMM of 'fc' is emulated in BF16: sm_80 has no FP8 GEMM}}
  %dx = te.scaled_gemm dgrad %dy, %w {layer = "fc"} : (!dy, !w) -> tensor<8x64xf16>
  return %dx : tensor<8x64xf16>
}

// -----

!x = !te.quantized<tensor<8x64xf8E4M3FN>, rowwise>
!w = !te.quantized<tensor<32x64xf8E4M3FN>, rowwise>
!part = !te.quantized<tensor<8x64xf8E4M3FN>, rowwise>

// Sixteen rows from row 24 would end past the buffer. The source asked for a padded result.
// CHECK-LABEL: func @forward
// CHECK:         %[[BIAS:.*]] = te.slice %arg2 {{.*}} -> tensor<8xbf16>
// CHECK:         %[[Y:.*]] = te.gemm fprop {{.*}}, %[[BIAS]] {{.*}} -> tensor<8x8xbf16>
// CHECK:         te.concat %[[Y]], {{.*}} -> tensor<8x16xbf16>
func.func @forward(%x: !x, %w: !w, %b: tensor<16xbf16>) -> tensor<8x16xbf16> {
  %part = te.slice %w axis 0 from 24 : (!w) -> !part
  // expected-remark @+1 {{emulated}}
  %y = te.scaled_gemm fprop %x, %part, %b {layer = "part"}
      : (!x, !part, tensor<16xbf16>) -> tensor<8x16xbf16>
  return %y : tensor<8x16xbf16>
}
