// RUN: te-opt %s --split-input-file --te-legalize=target=sm_90a 2>/dev/null \
// RUN:   | FileCheck %s --check-prefixes=CHECK,HOPPER
// RUN: te-opt %s --split-input-file --te-legalize=target=sm_100a 2>/dev/null \
// RUN:   | FileCheck %s --check-prefixes=CHECK,BLACKWELL
// RUN: te-opt %s --split-input-file --te-legalize=target=sm_120a 2>/dev/null \
// RUN:   | te-opt --split-input-file --te-legalize=target=sm_120a \
// RUN:   | FileCheck %s --check-prefixes=CHECK,BLACKWELL
// RUN: te-opt %s --split-input-file --te-legalize=target=sm_90a 2>&1 >/dev/null \
// RUN:   | FileCheck %s --check-prefix=REMARKS --implicit-check-not=remark:

!dy = tensor<200x384xbf16>
!x = tensor<200x64xbf16>
!dy8 = !te.quantized<tensor<200x384xf8E4M3FN>, columnwise, 128x1xf32>
!x8 = !te.quantized<tensor<200x64xf8E4M3FN>, columnwise, 128x1xf32>

// FP32 scales have no pitch, so each part is cast alone. Powers of two are also exact in MXFP8.
// CHECK-LABEL:    te.name = "parts"
// HOPPER:           %[[FIRST:.*]] = te.slice %arg0 axis 1 from 0
// HOPPER-NEXT:      %[[FIRST8:.*]] = te.block_quantize %[[FIRST]] {power_of_two}
// HOPPER-NEXT:      %[[SECOND:.*]] = te.slice %arg0 axis 1 from 256
// HOPPER-NEXT:      %[[SECOND8:.*]] = te.block_quantize %[[SECOND]] {power_of_two}
// HOPPER-NEXT:      %[[X8:.*]] = te.block_quantize %arg1
// HOPPER-NEXT:      %[[A:.*]] = te.scaled_gemm wgrad %[[FIRST8]], %[[X8]]
// HOPPER-NEXT:      %[[B:.*]] = te.scaled_gemm wgrad %[[SECOND8]], %[[X8]]
// BLACKWELL:        %[[DY8:.*]] = te.requantize {{.*}} 32x1xf8E8M0FNU, swizzled>
// BLACKWELL-NEXT:   %[[X8:.*]] = te.requantize {{.*}} 32x1xf8E8M0FNU, swizzled>
// BLACKWELL-NEXT:   %[[FIRST8:.*]] = te.slice %[[DY8]] axis 1 from 0
// BLACKWELL-NEXT:   %[[A:.*]] = te.scaled_gemm wgrad %[[FIRST8]], %[[X8]]
// BLACKWELL-NEXT:   %[[SECOND8:.*]] = te.slice %[[DY8]] axis 1 from 256
// BLACKWELL-NEXT:   %[[B:.*]] = te.scaled_gemm wgrad %[[SECOND8]], %[[X8]]
// CHECK-NEXT:       return %[[A]], %[[B]]
func.func @forward(%dy: !dy {te.name = "parts"}, %x: !x) -> (tensor<256x64xbf16>, tensor<128x64xbf16>) {
  %dy8 = te.block_quantize %dy {power_of_two} : (!dy) -> !dy8
  %x8 = te.block_quantize %x {power_of_two} : (!x) -> !x8
  %dw = te.scaled_gemm wgrad %dy8, %x8 {layer = "fc"} : (!dy8, !x8) -> tensor<384x64xbf16>
  %a = te.slice %dw axis 0 from 0 : (tensor<384x64xbf16>) -> tensor<256x64xbf16>
  %b = te.slice %dw axis 0 from 256 : (tensor<384x64xbf16>) -> tensor<128x64xbf16>
  return %a, %b : tensor<256x64xbf16>, tensor<128x64xbf16>
}

// -----

!w = !te.quantized<tensor<128x128xf8E4M3FN>, rowwise, 128x128xf32>

// Nothing is known of the caller's scales, so Blackwell cannot take them for powers of two.
// REMARKS:     remark: the fprop GEMM of 'squares' is emulated in BF16: sm_90a has no GEMM for 128x128 blocks on both sides
// CHECK-LABEL: te.name = "squares"
// CHECK-NEXT:    %[[W:.*]] = te.dequantize %arg0
// CHECK-NEXT:    te.gemm fprop %[[W]] rowwise, %[[W]] rowwise
func.func @forward(%w: !w {te.name = "squares"}) -> tensor<128x128xbf16> {
  %y = te.scaled_gemm fprop %w, %w {layer = "squares"} : (!w, !w) -> tensor<128x128xbf16>
  return %y : tensor<128x128xbf16>
}

// -----

#saved = #te.role<saved>
!x = tensor<64x32xbf16>
!x8 = !te.quantized<tensor<64x32xf8E4M3FN>, columnwise, 32x1xf8E8M0FNU>
!dy8 = !te.quantized<tensor<64x48xf8E4M3FN>, columnwise, 32x1xf8E8M0FNU>

// What is saved stays quantized, and is swizzled as it is cast. The caller's values keep their type.
// REMARKS:        remark: the wgrad GEMM of 'saved' is emulated in BF16: sm_90a has no MXFP8 GEMM
// CHECK-LABEL:    te.name = "saving"
// HOPPER-NEXT:      te.block_quantize {{.*}} 32x1xf8E8M0FNU>
// BLACKWELL-NEXT:   te.block_quantize {{.*}} 32x1xf8E8M0FNU, swizzled>
// CHECK-NEXT:       return
// CHECK:          func @backward
// HOPPER-NEXT:      %[[DY:.*]] = te.dequantize %arg0
// HOPPER-NEXT:      %[[X:.*]] = te.dequantize %arg1
// HOPPER-NEXT:      te.gemm wgrad %[[DY]] columnwise, %[[X]] columnwise
// BLACKWELL-SAME:     32x1xf8E8M0FNU> {te.name = "dy"}, %arg1: {{.*}} swizzled> {te.name = "x8"
// BLACKWELL-NEXT:   %[[DY:.*]] = te.swizzle %arg0
// BLACKWELL-NEXT:   te.scaled_gemm wgrad %[[DY]], %arg1
func.func @forward(%x: !x {te.name = "saving"}) -> (!x8 {te.name = "x8", te.role = #saved}) {
  %x8 = te.block_quantize %x : (!x) -> !x8
  return %x8 : !x8
}
func.func @backward(%dy8: !dy8 {te.name = "dy"}, %x8: !x8 {te.name = "x8", te.role = #saved})
    -> tensor<48x32xbf16> {
  %dw = te.scaled_gemm wgrad %dy8, %x8 {layer = "saved"} : (!dy8, !x8) -> tensor<48x32xbf16>
  return %dw : tensor<48x32xbf16>
}

// -----

!x4 = !te.quantized<tensor<8x64xf4E2M1FN>, rowwise, 1x16xf8E4M3FN, swizzled>
!w4 = !te.quantized<tensor<256x64xf4E2M1FN>, rowwise, 16x16xf8E4M3FN, swizzled>
!part = !te.quantized<tensor<32x64xf4E2M1FN>, rowwise, 16x16xf8E4M3FN, swizzled>

// The amaxes enter as alpha, and no GEMM gives FP16 of these operands. Kernels read no slice.
// REMARKS:        remark: the fprop GEMM of 'fp4' is emulated in BF16: sm_90a has no NVFP4 GEMM
// CHECK-LABEL:    te.name = "fp4"
// CHECK:            %[[ALPHA:.*]] = te.global_scale %arg0, %arg1
// HOPPER-NEXT:      %[[X:.*]] = te.dequantize %arg0 {blocks_only}
// HOPPER-NEXT:      %[[W:.*]] = te.dequantize %arg1 {blocks_only}
// HOPPER-NEXT:      %[[PART:.*]] = te.slice %[[W]] axis 0 from 128
// HOPPER-NEXT:      %[[Y:.*]] = te.gemm fprop %[[X]] rowwise, %[[PART]] rowwise alpha %[[ALPHA]] {{.*}} -> tensor<8x32xf32>
// BLACKWELL-NEXT:   %[[Y:.*]] = te.scaled_gemm fprop %arg0, %{{.*}} alpha %[[ALPHA]] {{.*}} -> tensor<8x32xf32>
// CHECK-NEXT:       te.convert %[[Y]]
func.func @forward(%x: !x4 {te.name = "fp4"}, %w: !w4) -> tensor<8x32xf16> {
  %part = te.slice %w axis 0 from 128 : (!w4) -> !part
  %y = te.scaled_gemm fprop %x, %part {layer = "fp4"} : (!x4, !part) -> tensor<8x32xf16>
  return %y : tensor<8x32xf16>
}

// -----

!w8 = !te.quantized<tensor<256x64xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>
!part = !te.quantized<tensor<32x64xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>
!tiled = !te.quantized<tensor<32x64xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU, swizzled>
!turned = !te.quantized<tensor<32x64xf8E4M3FN>, columnwise, 32x1xf8E8M0FNU>

// A slice sinks behind every op that a kernel runs. One that starts inside a tile suits no GEMM.
// REMARKS:     remark: the fprop GEMM of 'inside' is emulated
// CHECK-LABEL: te.name = "inside"
// CHECK-NEXT:    %[[TILED:.*]] = te.swizzle %arg0
// CHECK-NEXT:    %[[W:.*]] = te.dequantize %[[TILED]]
// CHECK-NEXT:    %[[PART:.*]] = te.slice %[[W]] axis 0 from 64
// CHECK-NEXT:    te.block_quantize %[[PART]]
// CHECK-NEXT:    te.gemm fprop %[[PART]] rowwise, %[[PART]] rowwise
func.func @forward(%w: !w8 {te.name = "inside"}) -> (!turned, tensor<32x32xbf16>) {
  %part = te.slice %w axis 0 from 64 : (!w8) -> !part
  %tiled = te.swizzle %part : (!part) -> !tiled
  %turned = te.requantize %tiled via bf16 : (!tiled) -> !turned
  %y = te.scaled_gemm fprop %tiled, %tiled {layer = "inside"} : (!tiled, !tiled) -> tensor<32x32xbf16>
  return %turned, %y : !turned, tensor<32x32xbf16>
}
