// RUN: te-opt %s -split-input-file -verify-diagnostics

!x = tensor<4x32xf32>
!s = tensor<f32>
!mx = !te.quantized<tensor<4x32xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>
func.func @quantize_c4(%x: !x, %s: !s) {
  // expected-error @+1 {{but has one scale; use te.block_quantize}}
  %r = te.quantize %x, %s : (!x, !s) -> !mx
  return
}

// -----

!x = tensor<4x32xf32>
!s = tensor<f32>
!counts = tensor<3xi64>
!whole = !te.quantized<tensor<4x32xf8E4M3FN>, rowwise>
func.func @quantize_c5(%x: !x, %s: !s) {
  // expected-error @+1 {{put them after the copies}}
  %r:2 = te.quantize %x, %s : (!x, !s) -> (!counts, !whole)
  return
}

// -----

!x = tensor<4x32xf32>
!other = !te.quantized<tensor<8x32xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>
func.func @block_quantize_c1(%x: !x) {
  // expected-error @+1 {{copy has shape [8, 32]}}
  %r = te.block_quantize %x : (!x) -> !other
  return
}

// -----

!x = tensor<4x32xf32>
!whole = !te.quantized<tensor<4x32xf8E4M3FN>, rowwise>
func.func @block_quantize_c1_whole(%x: !x) {
  // expected-error @+1 {{which has no blocks; use te.quantize}}
  %r = te.block_quantize %x : (!x) -> !whole
  return
}

// -----

!x = tensor<4x32xf32>
!fp4 = !te.quantized<tensor<4x32xf4E2M1FN>, rowwise, 1x16xf8E4M3FN>
func.func @block_quantize_c2(%x: !x) {
  // expected-error @+1 {{which need an amax; add a te.amax}}
  %r = te.block_quantize %x : (!x) -> !fp4
  return
}

// -----

!x = tensor<4x32xf32>
!s = tensor<f32>
!mx = !te.quantized<tensor<4x32xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>
func.func @block_quantize_c2_idle(%x: !x, %s: !s) {
  // expected-error @+1 {{has an amax, which only 4-bit codes use}}
  %r = te.block_quantize %x amax %s : (!x, !s) -> !mx
  return
}

// -----

!x = tensor<4x32xf32>
!seed = tensor<2xi64>
!mx = !te.quantized<tensor<4x32xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>
func.func @block_quantize_c3(%x: !x, %seed: !seed) {
  // expected-error @+1 {{only 4-bit codes are rounded stochastically}}
  %r = te.block_quantize %x seed %seed : (!x, !seed) -> !mx
  return
}

// -----

!x = tensor<4x32xf32>
!s = tensor<f32>
!short = tensor<1xi64>
!fp4 = !te.quantized<tensor<4x32xf4E2M1FN>, rowwise, 1x16xf8E4M3FN>
func.func @block_quantize_c3_short(%x: !x, %s: !s, %short: !short) {
  // expected-error @+1 {{seed has shape [1]}}
  %r = te.block_quantize %x amax %s seed %short : (!x, !s, !short) -> !fp4
  return
}

// -----

!x = tensor<4x32xf32>
!s = tensor<f32>
!fp4 = !te.quantized<tensor<4x32xf4E2M1FN>, rowwise, 1x16xf8E4M3FN>
func.func @block_quantize_c3_stream(%x: !x, %s: !s) {
  // expected-error @+1 {{has a stream but no seed}}
  %r = te.block_quantize %x amax %s {stream = 1} : (!x, !s) -> !fp4
  return
}

// -----

!x = tensor<4x32xf32>
!mx = !te.quantized<tensor<4x32xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>
func.func @block_quantize_c4(%x: !x) {
  // expected-error @+1 {{epsilon and power_of_two need f32}}
  %r = te.block_quantize %x {power_of_two} : (!x) -> !mx
  return
}

// -----

!x = tensor<4x32xf32>
!fp8 = !te.quantized<tensor<4x32xf8E4M3FN>, rowwise, 1x128xf32>
func.func @block_quantize_c4_negative(%x: !x) {
  // expected-error @+1 {{must be finite and not negative}}
  %r = te.block_quantize %x {epsilon = -1.0 : f32} : (!x) -> !fp8
  return
}

// -----

!x = tensor<4x32xf32>
!s = tensor<f32>
!fp4 = !te.quantized<tensor<4x32xf4E2M1FN>, rowwise, 1x16xf8E4M3FN>
func.func @block_quantize_c5(%x: !x, %s: !s) {
  // expected-error @+1 {{has 1x16 blocks, but the Hadamard transform needs 16x1}}
  %r = te.block_quantize %x amax %s {hadamard} : (!x, !s) -> !fp4
  return
}

// -----

!x = tensor<4x32xf32>
!mx = !te.quantized<tensor<4x32xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>
!seed = tensor<2xi64>
func.func @block_quantize_c6(%x: !x) {
  // expected-error @+1 {{counts has shape [2]}}
  %r:2 = te.block_quantize %x : (!x) -> (!mx, !seed)
  return
}

// -----

!mx = !te.quantized<tensor<4x32xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>
!x = tensor<4x32xf32>
func.func @dequantize_c2(%mx: !mx) {
  // expected-error @+1 {{only 4-bit codes have another factor}}
  %r = te.dequantize %mx {blocks_only} : (!mx) -> !x
  return
}

// -----

!mx = !te.quantized<tensor<4x32xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>
!fp4 = !te.quantized<tensor<4x32xf4E2M1FN>, rowwise, 1x16xf8E4M3FN>
func.func @requantize_c1(%mx: !mx) {
  // expected-error @+1 {{gives 4-bit codes, which need an amax}}
  %r = te.requantize %mx via f32 : (!mx) -> !fp4
  return
}

// -----

!mx = !te.quantized<tensor<4x32xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>
!fp8 = !te.quantized<tensor<4x32xf8E4M3FN>, rowwise, 1x128xf32>
func.func @requantize_c2(%mx: !mx) {
  // expected-error @+1 {{must go via bf16, f16 or f32}}
  %r = te.requantize %mx via f64 : (!mx) -> !fp8
  return
}

// -----

!mx = !te.quantized<tensor<4x32xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>
!fp8 = !te.quantized<tensor<4x32xf8E4M3FN>, rowwise, 1x128xf32>
!x = tensor<4x32xf32>
func.func @requantize_c3(%mx: !mx) {
  // expected-error @+1 {{dequantized has shape}}
  %r:2 = te.requantize %mx via bf16 : (!mx) -> (!fp8, tensor<8x32xf32>)
  return
}

// -----

!fp8 = !te.quantized<tensor<4x32xf8E4M3FN>, rowwise, 1x128xf32>
!mx = !te.quantized<tensor<4x32xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>
func.func @requantize_c4(%fp8: !fp8) {
  // expected-error @+1 {{epsilon and power_of_two need f32}}
  %r = te.requantize %fp8 via f32 {power_of_two} : (!fp8) -> !mx
  return
}

// -----

!fp8 = !te.quantized<tensor<4x32xf8E4M3FN>, rowwise, 1x128xf32>
func.func @swizzle_c1(%fp8: !fp8) {
  // expected-error @+1 {{needs 8-bit scales that are not swizzled}}
  %r = te.swizzle %fp8 : (!fp8) -> !fp8
  return
}

// -----

!mx = !te.quantized<tensor<4x32xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>
func.func @swizzle_c2(%mx: !mx) {
  // expected-error @+1 {{must have that of input, swizzled}}
  %r = te.swizzle %mx : (!mx) -> !mx
  return
}

// -----

!fp4 = !te.quantized<tensor<4x32xf4E2M1FN>, rowwise, 1x16xf8E4M3FN>
!mx = !te.quantized<tensor<4x32xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>
!s = tensor<f32>
func.func @global_scale_c1(%fp4: !fp4, %mx: !mx) {
  // expected-error @+1 {{only 4-bit codes carry an amax}}
  %r = te.global_scale %fp4, %mx : (!fp4, !mx) -> !s
  return
}

// -----

!whole = !te.quantized<tensor<4x32xf8E4M3FN>, rowwise>
!fp8 = !te.quantized<tensor<4x32xf8E4M3FN>, rowwise, 1x128xf32>
!y = tensor<4x4xf32>
func.func @scaled_gemm_c5(%whole: !whole, %fp8: !fp8) {
  // expected-error @+1 {{both must be scaled in one way}}
  %r = te.scaled_gemm fprop %whole, %fp8 {layer = "a"} : (!whole, !fp8) -> !y
  return
}

// -----

!mx = !te.quantized<tensor<4x32xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>
!s = tensor<f32>
!y = tensor<4x4xf32>
func.func @scaled_gemm_c6(%mx: !mx, %s: !s) {
  // expected-error @+1 {{has an alpha, which only 4-bit operands take}}
  %r = te.scaled_gemm fprop %mx, %mx alpha %s {layer = "a"} : (!mx, !mx, !s) -> !y
  return
}

// -----

!square = !te.quantized<tensor<4x32xf4E2M1FN>, rowwise, 16x16xf8E4M3FN>
!part = !te.quantized<tensor<2x32xf4E2M1FN>, rowwise, 16x16xf8E4M3FN>
func.func @slice_c5(%square: !square) {
  // expected-error @+1 {{starts 2 lines into a block of 16}}
  %r = te.slice %square axis 0 from 2 : (!square) -> !part
  return
}
