// The ops and attributes that the programs beside this file do not use. It is read, and not run.

!x = tensor<32x32xbf16>
!s = tensor<f32>
!w = tensor<2x32x32xbf16>
!sizes = tensor<2xi32>
!flags = tensor<1xi32>
!table = !te.groups<2 of 32>
!fp4 = !te.quantized<tensor<32x32xf4E2M1FN>, columnwise, 16x1xf8E4M3FN>
!swizzled = !te.quantized<tensor<32x32xf4E2M1FN>, columnwise, 16x1xf8E4M3FN, swizzled>
!mxfp8 = !te.quantized<tensor<32x32xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>
!fp8 = !te.quantized<tensor<32x32xf8E5M2>, rowwise, 128x128xf32>

func.func @data(%x: !x {te.fp8_result = "fc"}) {
  %0 = te.copy %x : (!x) -> !x
  %1 = te.zeros : !x
  %2 = te.convert %x : (!x) -> tensor<32x32xf16>
  %3 = te.fan_out %x over <"tp", 2> : (!x) -> !x
  %4 = te.dense %x, %x contract [1] x [1] {quantized_output} : (!x, !x) -> !x
  %5 = te.gemm fprop %x rowwise, %x rowwise {layer = "fc", quantized_output, recipe = #te.recipe<current>}
      : (!x, !x) -> !x
  return
}

func.func @blocks(%q: !fp4, %bias: tensor<32xbf16>) {
  %z = te.swizzle %q : (!fp4) -> !swizzled
  %alpha = te.global_scale %z, %q : (!swizzled, !fp4) -> !s
  %0 = te.scaled_gemm wgrad %z, %z, %bias alpha %alpha {layer = "fc"}
      : (!swizzled, !swizzled, tensor<32xbf16>, !s) -> !x
  %d = te.dequantize %q {blocks_only} : (!fp4) -> !x
  %1 = te.gemm wgrad %d columnwise, %d columnwise alpha %alpha {layer = "fc"} : (!x, !x, !s) -> !x
  %2:2 = te.requantize %q via bf16 {power_of_two} : (!fp4) -> (!fp8, !x)
  return
}

func.func @experts(%x: !x, %w: !w, %bias: tensor<2x32xbf16>, %sizes: !sizes, %flags: !flags,
                   %q: !mxfp8) {
  %0 = te.grouped_dense %x, %w, %bias groups %sizes at %sizes {transposed, recipe = #te.recipe<block>}
      : (!x, !w, tensor<2x32xbf16>, !sizes, !sizes) -> !x
  %table = te.group_table %sizes at %sizes : (!sizes, !sizes) -> !table
  %1 = te.check_indices %sizes below 4 errors %flags : (!sizes, !flags) -> !flags
  %2 = te.grouped_gemm fprop %x rowwise, %w rowwise groups %table {layer = "experts"}
      : (!x, !w, !table) -> !x
  %3 = te.grouped_column_sum %x groups %table : (!x, !table) -> tensor<2x32xbf16>
  %4 = te.swizzled_scales %q groups %table : (!mxfp8, !table) -> tensor<384x4xf8E8M0FNU>
  %5:2 = te.route sigmoid %x : (!x) -> (tensor<32x2xbf16>, tensor<32x2xi32>)
  return
}
