// RUN: te-opt %s -split-input-file -verify-diagnostics

func.func @quantize_c1_none(%a: tensor<4x8xf32>, %b: tensor<f32>) {
  // expected-error @+1 {{gives 0 rowwise and 0 columnwise copies}}
  te.quantize %a, %b : (tensor<4x8xf32>, tensor<f32>) -> ()
  return
}

// -----

func.func @quantize_c1_twice(%a: tensor<4x8xf32>, %b: tensor<f32>) {
  // expected-error @+1 {{gives 2 rowwise and 0 columnwise}}
  %r:2 = te.quantize %a, %b
      : (tensor<4x8xf32>, tensor<f32>)
      -> (!te.quantized<tensor<4x8xf8E4M3FN>, rowwise>, !te.quantized<tensor<4x8xf8E4M3FN>, rowwise>)
  return
}

// -----

func.func @quantize_c2(%a: tensor<4x8xf32>, %b: tensor<f32>) {
  // expected-error @+1 {{a copy has shape [8, 4]}}
  %r = te.quantize %a, %b
      : (tensor<4x8xf32>, tensor<f32>) -> !te.quantized<tensor<8x4xf8E4M3FN>, columnwise>
  return
}

// -----

func.func @quantize_c3(%a: tensor<4x8xf32>, %b: tensor<f32>) {
  // expected-error @+1 {{copies must have one format}}
  %r:2 = te.quantize %a, %b
      : (tensor<4x8xf32>, tensor<f32>)
      -> (!te.quantized<tensor<4x8xf8E4M3FN>, rowwise>, !te.quantized<tensor<4x8xf8E5M2>, columnwise>)
  return
}

// -----

func.func @dequantize_c1(%a: !te.quantized<tensor<4x8xf8E4M3FN>, columnwise>) {
  // expected-error @+1 {{result has shape [8, 4]}}
  %r = te.dequantize %a : (!te.quantized<tensor<4x8xf8E4M3FN>, columnwise>) -> tensor<8x4xf32>
  return
}

// -----

func.func @compute_scale_c1(%a: tensor<f32>) {
  // expected-error @+1 {{format is 'bf16'}}
  %r = te.compute_scale %a for bf16 : (tensor<f32>) -> tensor<f32>
  return
}

// -----

func.func @compute_scale_c2(%a: tensor<f32>) {
  // expected-error @+1 {{must be finite and not negative}}
  %r = te.compute_scale %a for f8E5M2 {epsilon = -1.0 : f32} : (tensor<f32>) -> tensor<f32>
  return
}

// -----

func.func @read_scale_c1(%a: tensor<3xf32>) {
  // expected-error @+1 {{slot is 3, but must index the fixed first dimension of [3]}}
  %r = te.read_scale %a[3] : (tensor<3xf32>) -> tensor<f32>
  return
}

// -----

func.func @read_scale_c1_history(%a: tensor<3xf32>, %h: tensor<2x4xf32>, %m: tensor<f32>) {
  // expected-error @+1 {{slot is 2, but must index the fixed first dimension of [2, 4]}}
  %r = te.read_scale %a[2] history %h amax %m {limit = 448.0 : f32}
      : (tensor<3xf32>, tensor<2x4xf32>, tensor<f32>) -> tensor<f32>
  return
}

// -----

func.func @read_scale_c2(%a: tensor<3xf32>, %h: tensor<3x4xf32>, %m: tensor<f32>) {
  // expected-error @+1 {{needs a history, an amax and a limit together}}
  %r = te.read_scale %a[0] history %h amax %m
      : (tensor<3xf32>, tensor<3x4xf32>, tensor<f32>) -> tensor<f32>
  return
}

// -----

func.func @read_scale_c3(%a: tensor<3xf32>, %h: tensor<3x4xf32>, %m: tensor<f32>) {
  // expected-error @+1 {{amax has shape}}
  %r = te.read_scale %a[0] history %h amax %m {limit = 448.0 : f32}
      : (tensor<3xf32>, tensor<3x4xf32>, tensor<f32>) -> tensor<2xf32>
  return
}

// -----

func.func @read_scale_c4(%a: tensor<3xf32>, %h: tensor<3x4xf32>, %m: tensor<f32>) {
  // expected-error @+1 {{must be finite and positive}}
  %r = te.read_scale %a[0] history %h amax %m {limit = 0.0 : f32}
      : (tensor<3xf32>, tensor<3x4xf32>, tensor<f32>) -> tensor<f32>
  return
}

// -----

func.func @block_quantize_c7(%x: tensor<4x16xbf16>, %m: tensor<f32>) {
  // expected-error @+1 {{has nan_on_infinity, which only 8-bit codes use}}
  %r = te.block_quantize %x amax %m {nan_on_infinity} : (tensor<4x16xbf16>, tensor<f32>)
      -> !te.quantized<tensor<4x16xf4E2M1FN>, rowwise, 1x16xf8E4M3FN>
  return
}

// -----

func.func @record_amax_c1(%a: tensor<3x4xf32>, %b: tensor<f32>, %c: i1) {
  // expected-error @+1 {{slot is -1}}
  %r = te.record_amax %a[-1], %b if %c : (tensor<3x4xf32>, tensor<f32>, i1) -> tensor<3x4xf32>
  return
}

// -----

func.func @record_amax_c2(%a: tensor<3x4xf32>, %b: tensor<f32>, %c: i1) {
  // expected-error @+1 {{must have that of history}}
  %r = te.record_amax %a[0], %b if %c : (tensor<3x4xf32>, tensor<f32>, i1) -> tensor<4x8xf32>
  return
}

// -----

func.func @update_scale_c1(%a: tensor<3xf32>, %b: tensor<3x4xf32>) {
  // expected-error @+1 {{one entry for each slot}}
  %r:2 = te.update_scale max %a, %b {limits = array<f32: 448.0>}
      : (tensor<3xf32>, tensor<3x4xf32>) -> (tensor<3xf32>, tensor<3x4xf32>)
  return
}

// -----

func.func @update_scale_c2(%a: tensor<1xf32>, %b: tensor<1x4xf32>) {
  // expected-error @+1 {{new_history has type}}
  %r:2 = te.update_scale max %a, %b {limits = array<f32: 448.0>}
      : (tensor<1xf32>, tensor<1x4xf32>) -> (tensor<1xf32>, tensor<3x4xf32>)
  return
}

// -----

func.func @update_scale_c3(%a: tensor<1xf32>, %b: tensor<1x4xf32>) {
  // expected-error @+1 {{must be finite and positive}}
  %r:2 = te.update_scale max %a, %b {limits = array<f32: 0.0>}
      : (tensor<1xf32>, tensor<1x4xf32>) -> (tensor<1xf32>, tensor<1x4xf32>)
  return
}
