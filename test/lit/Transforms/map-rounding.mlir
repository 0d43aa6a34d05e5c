// A cast reads a map's result as it reads an activation's.
// RUN: te-opt %s -te-apply-recipe='recipe=delayed te-exact' | FileCheck %s --check-prefix=DELAYED
// RUN: te-opt %s -te-apply-recipe='recipe=current te-exact' | FileCheck %s --check-prefix=CURRENT
// RUN: te-opt %s -te-apply-recipe=recipe=mxfp8 | FileCheck %s --check-prefix=BLOCKS

!t = tensor<32x32xbf16>

// DELAYED: %[[V:.*]] = te.map {{.*}} -> tensor<32x32xf32>
// DELAYED: te.amax %[[V]]
// DELAYED: te.quantize %[[V]]
// DELAYED: func @update_scales

// CURRENT: %[[V:.*]] = te.map {{.*}} -> tensor<32x32xf32>
// CURRENT: %[[R:.*]] = te.convert %[[V]]
// CURRENT: te.amax %[[V]]
// CURRENT: te.quantize %[[R]]

// BLOCKS: %[[R:.*]] = te.map {{.*}} -> tensor<32x32xbf16>
// BLOCKS: te.block_quantize %[[R]]
func.func @project(%x: !t, %w: !t) -> !t attributes {te.entry} {
  %squares = te.map (%a = %x) : (!t) -> !t {
    %square = arith.mulf %a, %a : f32
    te.yield %square : f32
  }
  %y = te.gemm fprop %squares rowwise, %w rowwise {layer = "fc"} : (!t, !t) -> !t
  return %y : !t
}
