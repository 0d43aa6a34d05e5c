// RUN: split-file %s %t
// RUN: te-opt %t/hopper.mlir --te-lower-to-plan | te-opt --mlir-print-local-scope \
// RUN:   | FileCheck %s --check-prefix=HOPPER
// RUN: te-opt %t/blackwell.mlir --te-lower-to-plan=target=sm_100a | te-opt --mlir-print-local-scope \
// RUN:   | FileCheck %s --check-prefix=BLACKWELL
// RUN: not te-opt %t/blackwell.mlir --te-lower-to-plan 2>&1 | FileCheck %s --check-prefix=ILLEGAL
// RUN: sed 's/, swizzled//' %t/blackwell.mlir | not te-opt --te-lower-to-plan=target=sm_100a 2>&1 \
// RUN:   | FileCheck %s --check-prefix=ILLEGAL

// ILLEGAL: error: 'te.scaled_gemm' op cannot run on {{.*}} as it is; run te-legalize

// The weight's five scales in a row are padded to eight, and the slice skips two such rows.
// HOPPER:      %[[X:.*]] = te_plan.buffer tensor "x.scale_inv" bytes 240 : <f32>
// HOPPER:      %[[W:.*]] = te_plan.buffer tensor "w.scale_inv" bytes 96 : <f32>
// HOPPER:      %[[A:.*]] = te_plan.scales vector128 %[[X]] at affine_map<()[s0] -> (0, (s0 ceildiv 4) * 4)>
// HOPPER-NEXT: %[[B:.*]] = te_plan.scales square128 %[[W]] at affine_map<()[s0] -> (16)>
// HOPPER-NEXT: %[[STAGING:.*]] = te_plan.buffer workspace
// HOPPER-NEXT: te_plan.gemm {{.*}} scales %[[A]], %[[B]] into {{.*}} staging %[[STAGING]]

// The slice skips one row of tiles, whose number follows the tokens.
// BLACKWELL:      %[[ALPHA:.*]] = te_plan.buffer tensor "alpha"
// BLACKWELL:      te_plan.matrix %{{.*}} at 12288 pitch 96 : <f4E2M1FN>
// BLACKWELL:      %[[A:.*]] = te_plan.scales vector16 %{{.*}} at affine_map<()[s0] -> ((s0 ceildiv 64) * 512)>
// BLACKWELL-NEXT: %[[B:.*]] = te_plan.scales vector16 %{{.*}} at affine_map<()[s0] -> (0)>
// BLACKWELL-NEXT: te_plan.gemm {{.*}} scales %[[A]], %[[B]] alpha %[[ALPHA]] into %{{[0-9]+}} scratch %{{[0-9]+}} {

//--- hopper.mlir
!x = !te.quantized<tensor<?x640xf8E4M3FN, #te.dims<tokens: 9>>, rowwise, 1x128xf32>
!w = !te.quantized<tensor<384x640xf8E4M3FN>, rowwise, 128x128xf32>
!part = !te.quantized<tensor<64x640xf8E4M3FN>, rowwise, 128x128xf32>
!y = tensor<?x64xbf16, #te.dims<tokens: 9>>

func.func @forward(%x: !x {te.name = "x"}, %w: !w {te.name = "w"}) -> !y {
  %part = te.slice %w axis 0 from 256 : (!w) -> !part
  %y = te.scaled_gemm fprop %x, %part {layer = "fc"} : (!x, !part) -> !y
  return %y : !y
}

//--- blackwell.mlir
!dy = !te.quantized<tensor<?x256xf4E2M1FN, #te.dims<tokens: 70>>, columnwise, 16x1xf8E4M3FN, swizzled>
!part = !te.quantized<tensor<?x32xf4E2M1FN, #te.dims<tokens: 70>>, columnwise, 16x1xf8E4M3FN, swizzled>

func.func @forward(%dy: !dy, %alpha: tensor<f32> {te.name = "alpha"}) -> tensor<32x256xbf16> {
  %part = te.slice %dy axis 1 from 128 : (!dy) -> !part
  %dw = te.scaled_gemm wgrad %part, %dy alpha %alpha {layer = "fc"}
      : (!part, !dy, tensor<f32>) -> tensor<32x256xbf16>
  return %dw : tensor<32x256xbf16>
}
