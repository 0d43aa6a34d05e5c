// RUN: te-opt %s --te-fuse-casts | te-opt | FileCheck %s
// RUN: te-opt %s --te-fuse-casts=requantize=false | FileCheck %s --check-prefix=CHAIN

!rows = !te.quantized<tensor<256x128xf8E5M2>, rowwise, 1x32xf8E8M0FNU>
!columns = !te.quantized<tensor<256x128xf8E4M3FN>, columnwise, 32x1xf8E8M0FNU, groups 2>
!swizzled = !te.quantized<tensor<256x128xf8E4M3FN>, columnwise, 32x1xf8E8M0FNU, swizzled, groups 2>
!table = !te.groups<2 of 256>

// CHECK: te.group_table
// CHECK-NEXT: te.requantize %arg0 via f32 groups
// CHECK-SAME: swizzled, groups 2>, tensor<256x128xbf16>, tensor<512x4xf8E8M0FNU>)
// CHECK-NEXT: return

// CHAIN: te.dequantize
// CHAIN-NEXT: te.block_quantize
// CHAIN-NEXT: te.swizzle %
// CHAIN-NEXT: te.convert
// CHAIN-NEXT: te.swizzled_scales
func.func @forward(%q: !rows, %sizes: tensor<2xi32>)
    -> (!swizzled, tensor<256x128xbf16>, tensor<512x4xf8E8M0FNU>) {
  %t = te.group_table %sizes : (tensor<2xi32>) -> !table
  %v = te.dequantize %q groups %t : (!rows, !table) -> tensor<256x128xf32>
  %c = te.block_quantize %v groups %t : (tensor<256x128xf32>, !table) -> !columns
  %s = te.swizzle %c groups %t : (!columns, !table) -> !swizzled
  %d = te.convert %v : (tensor<256x128xf32>) -> tensor<256x128xbf16>
  %e = te.swizzled_scales %q groups %t : (!rows, !table) -> tensor<512x4xf8E8M0FNU>
  return %s, %d, %e : !swizzled, tensor<256x128xbf16>, tensor<512x4xf8E8M0FNU>
}
