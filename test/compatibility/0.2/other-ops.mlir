// The ops and attributes that 0.1 did not have.

!tokens = tensor<2x8x32xbf16>
!scales = tensor<3xf32>
!history = tensor<3x4xf32>
!codes = !te.quantized<tensor<2x8x32xf8E4M3FN>, rowwise>
!blocks = !te.quantized<tensor<2x8x32xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>

func.func @forward(%x: !tokens, %lengths: tensor<2xi32>, %scales: !scales, %history: !history)
    -> (!codes, tensor<f32>, !blocks, !scales, !history) {
  %tokens = te.clear_padding %x, %lengths : (!tokens, tensor<2xi32>) -> !tokens
  %amax = te.amax %tokens {finite_only} : (!tokens) -> tensor<f32>
  %delayed = te.read_scale %scales[1] history %history amax %amax {limit = 448.0 : f32}
      : (!scales, !history, tensor<f32>) -> tensor<f32>
  %codes = te.quantize %tokens, %delayed {nan_on_infinity} : (!tokens, tensor<f32>) -> !codes
  %current = te.compute_scale %amax for f8E4M3FN : (tensor<f32>) -> tensor<f32>
  %blocks = te.block_quantize %tokens {nan_on_infinity} : (!tokens) -> !blocks
  %new_scales, %new_history = te.update_scale max %scales, %history
      {finite_only, limits = array<f32: 448.0, 448.0, 57344.0>}
      : (!scales, !history) -> (!scales, !history)
  return %codes, %current, %blocks, %new_scales, %new_history
      : !codes, tensor<f32>, !blocks, !scales, !history
}
