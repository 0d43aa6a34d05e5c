// RUN: te-opt %s -split-input-file -verify-diagnostics

func.func @norm_c1(%a: tensor<4x8xf32>, %b: tensor<8xf32>) {
  // expected-error @+1 {{result has shape [4, 4]}}
  %r = te.norm rms %a, %b : (tensor<4x8xf32>, tensor<8xf32>) -> tensor<4x4xf32>
  return
}

// -----

func.func @norm_c2(%a: tensor<4x8xf32>, %b: tensor<3xf32>) {
  // expected-error @+1 {{whose length divides the 8 columns}}
  %r = te.norm rms %a, %b : (tensor<4x8xf32>, tensor<3xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @norm_c3(%a: tensor<4x8xf32>, %b: tensor<8xf32>) {
  // expected-error @+1 {{must be finite and not negative}}
  %r = te.norm rms %a, %b {epsilon = -1.0 : f32}
      : (tensor<4x8xf32>, tensor<8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @norm_c4_shape(%a: tensor<4x8xf32>, %b: tensor<8xf32>, %c: tensor<4xf32>) {
  // expected-error @+1 {{beta has shape [4]}}
  %r = te.norm layer %a, %b, %c : (tensor<4x8xf32>, tensor<8xf32>, tensor<4xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @norm_c4_rms(%a: tensor<4x8xf32>, %b: tensor<8xf32>, %c: tensor<8xf32>) {
  // expected-error @+1 {{RMSNorm takes none}}
  %r = te.norm rms %a, %b, %c : (tensor<4x8xf32>, tensor<8xf32>, tensor<8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @norm_grad_c1(%a: tensor<4x4xf32>, %b: tensor<4x8xf32>, %c: tensor<8xf32>) {
  // expected-error @+1 {{grad has shape [4, 4]}}
  %r:2 = te.norm_grad rms %a, %b, %c
      : (tensor<4x4xf32>, tensor<4x8xf32>, tensor<8xf32>) -> (tensor<4x8xf32>, tensor<8xf32>)
  return
}

// -----

func.func @norm_grad_c2(%a: tensor<4x8xf32>, %b: tensor<4x8xf32>, %c: tensor<4x8xf32>) {
  // expected-error @+1 {{gamma has shape [4, 8]}}
  %r:2 = te.norm_grad rms %a, %b, %c
      : (tensor<4x8xf32>, tensor<4x8xf32>, tensor<4x8xf32>) -> (tensor<4x8xf32>, tensor<4x8xf32>)
  return
}

// -----

func.func @norm_grad_c3(%a: tensor<4x8xf32>, %b: tensor<4x8xf32>, %c: tensor<8xf32>) {
  // expected-error @+1 {{must be finite and not negative}}
  %r:2 = te.norm_grad rms %a, %b, %c {epsilon = 0x7FC00000 : f32}
      : (tensor<4x8xf32>, tensor<4x8xf32>, tensor<8xf32>) -> (tensor<4x8xf32>, tensor<8xf32>)
  return
}

// -----

func.func @norm_grad_c4(%a: tensor<4x8xf32>, %b: tensor<4x8xf32>, %c: tensor<8xf32>) {
  // expected-error @+1 {{gamma_grad has shape [4]}}
  %r:2 = te.norm_grad rms %a, %b, %c
      : (tensor<4x8xf32>, tensor<4x8xf32>, tensor<8xf32>) -> (tensor<4x8xf32>, tensor<4xf32>)
  return
}

// -----

func.func @activation_c1(%a: tensor<4x7xf32>) {
  // expected-error @+1 {{7 columns, but swiglu needs an even number}}
  %r = te.activation swiglu %a : (tensor<4x7xf32>) -> tensor<4x3xf32>
  return
}

// -----

func.func @activation_c2(%a: tensor<4x8xf32>) {
  // expected-error @+1 {{half the columns of input: [4, 4]}}
  %r = te.activation geglu %a : (tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @activation_c3_count(%a: tensor<4x8xf32>) {
  // expected-error @+1 {{has 1 parameters, but relu takes 0}}
  %r = te.activation relu %a {parameters = array<f32: 1.0>} : (tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @activation_c3_value(%a: tensor<4x8xf32>) {
  // expected-error @+1 {{must be finite and positive}}
  %r = te.activation situ_glu %a {parameters = array<f32: 1.0, 0.0>}
      : (tensor<4x8xf32>) -> tensor<4x4xf32>
  return
}

// -----

func.func @activation_grad_c1(%a: tensor<4x3xf32>, %b: tensor<4x7xf32>) {
  // expected-error @+1 {{needs an even number}}
  %r = te.activation_grad glu %a, %b : (tensor<4x3xf32>, tensor<4x7xf32>) -> tensor<4x7xf32>
  return
}

// -----

func.func @activation_grad_c2(%a: tensor<4x8xf32>, %b: tensor<4x8xf32>) {
  // expected-error @+1 {{grad has shape [4, 8]}}
  %r = te.activation_grad glu %a, %b : (tensor<4x8xf32>, tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @activation_grad_c3(%a: tensor<4x4xf32>, %b: tensor<4x8xf32>) {
  // expected-error @+1 {{glu takes 0}}
  %r = te.activation_grad glu %a, %b {parameters = array<f32: 1.0>}
      : (tensor<4x4xf32>, tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @activation_grad_c4(%a: tensor<4x4xf32>, %b: tensor<4x8xf32>) {
  // expected-error @+1 {{result has shape [4, 4]}}
  %r = te.activation_grad glu %a, %b : (tensor<4x4xf32>, tensor<4x8xf32>) -> tensor<4x4xf32>
  return
}

// -----

func.func @rope_c1(%a: tensor<4x8xf32>, %b: tensor<4xi32>) {
  // expected-error @+1 {{result has shape [4, 4]}}
  %r = te.rope %a, %b {head_dim = 4} : (tensor<4x8xf32>, tensor<4xi32>) -> tensor<4x4xf32>
  return
}

// -----

func.func @rope_c2(%a: tensor<4x8xf32>, %b: tensor<8xi32>) {
  // expected-error @+1 {{positions has shape [8]}}
  %r = te.rope %a, %b {head_dim = 4} : (tensor<4x8xf32>, tensor<8xi32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @rope_c3(%a: tensor<4x8xf32>, %b: tensor<4xi32>) {
  // expected-error @+1 {{head_dim is 0, but must divide the 8 columns}}
  %r = te.rope %a, %b {head_dim = 0} : (tensor<4x8xf32>, tensor<4xi32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @rope_c4(%a: tensor<4x8xf32>, %b: tensor<4xi32>) {
  // expected-error @+1 {{rotates 3 channels}}
  %r = te.rope %a, %b {head_dim = 4, rotary_dim = 3}
      : (tensor<4x8xf32>, tensor<4xi32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @rope_c5_count(%a: tensor<4x8xf32>, %b: tensor<4xi32>) {
  // expected-error @+1 {{has 1 frequencies, but needs 2}}
  %r = te.rope %a, %b {head_dim = 4, frequencies = array<f32: 1.0>}
      : (tensor<4x8xf32>, tensor<4xi32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @rope_c5_base(%a: tensor<4x8xf32>, %b: tensor<4xi32>) {
  // expected-error @+1 {{both frequencies and a base}}
  %r = te.rope %a, %b {head_dim = 2, frequencies = array<f32: 1.0>, base = 2.0}
      : (tensor<4x8xf32>, tensor<4xi32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @rope_c6(%a: tensor<4x8xf32>, %b: tensor<4xi32>) {
  // expected-error @+1 {{must be finite and positive}}
  %r = te.rope %a, %b {head_dim = 4, base = 0.0}
      : (tensor<4x8xf32>, tensor<4xi32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @add_c1(%a: tensor<4x8xf32>, %b: tensor<4x8xf32>) {
  // expected-error @+1 {{result has shape [4, 4]}}
  %r = te.add %a, %b : (tensor<4x8xf32>, tensor<4x8xf32>) -> tensor<4x4xf32>
  return
}

// -----

func.func @add_c2(%a: tensor<4x8xf32>, %b: tensor<4xf32>) {
  // expected-error @+1 {{rhs has shape [4]}}
  %r = te.add %a, %b : (tensor<4x8xf32>, tensor<4xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @dropout_c1(%a: tensor<4x8xf32>, %b: tensor<2xi64>) {
  // expected-error @+1 {{result has shape [4, 4]}}
  %r = te.dropout %a, %b {rate = 0.5 : f32} : (tensor<4x8xf32>, tensor<2xi64>) -> tensor<4x4xf32>
  return
}

// -----

func.func @dropout_c2(%a: tensor<4x8xf32>, %b: tensor<1xi64>) {
  // expected-error @+1 {{seed has shape [1]}}
  %r = te.dropout %a, %b {rate = 0.5 : f32} : (tensor<4x8xf32>, tensor<1xi64>) -> tensor<4x8xf32>
  return
}

// -----

func.func @dropout_c3(%a: tensor<4x8xf32>, %b: tensor<2xi64>) {
  // expected-error @+1 {{must be at least 0 and below 1}}
  %r = te.dropout %a, %b {rate = 1.0 : f32} : (tensor<4x8xf32>, tensor<2xi64>) -> tensor<4x8xf32>
  return
}

// -----

func.func @column_sum_c1(%a: tensor<4x8xf32>) {
  // expected-error @+1 {{whose length divides the 8 columns}}
  %r = te.column_sum %a : (tensor<4x8xf32>) -> tensor<3xf32>
  return
}

// -----

func.func @attention_c1(%a: tensor<4x8xf32>, %b: tensor<1x4x8xf32>, %c: tensor<1x4x8xf32>) {
  // expected-error @+1 {{must be [batch, length, heads * size]}}
  %r:2 = te.attention %a, %b, %c <heads = 2, kv_heads = 2>
      : (tensor<4x8xf32>, tensor<1x4x8xf32>, tensor<1x4x8xf32>)
      -> (tensor<1x4x8xf32>, tensor<1x2x4xf32>)
  return
}

// -----

func.func @attention_c2(%a: tensor<1x4x8xf32>, %b: tensor<1x4x8xf32>, %c: tensor<1x5x8xf32>) {
  // expected-error @+1 {{they must have one length}}
  %r:2 = te.attention %a, %b, %c <heads = 2, kv_heads = 2>
      : (tensor<1x4x8xf32>, tensor<1x4x8xf32>, tensor<1x5x8xf32>)
      -> (tensor<1x4x8xf32>, tensor<1x2x4xf32>)
  return
}

// -----

func.func @attention_c3(%a: tensor<1x4x8xf32>, %b: tensor<1x4x8xf32>, %c: tensor<1x4x8xf32>) {
  // expected-error @+1 {{must hold 2, 1 and 1 heads}}
  %r:2 = te.attention %a, %b, %c <heads = 2, kv_heads = 1>
      : (tensor<1x4x8xf32>, tensor<1x4x8xf32>, tensor<1x4x8xf32>)
      -> (tensor<1x4x8xf32>, tensor<1x2x4xf32>)
  return
}

// -----

func.func @attention_c4(%a: tensor<1x4x8xf32>, %b: tensor<1x4x8xf32>, %c: tensor<1x4x8xf32>) {
  // expected-error @+1 {{a value head for each query head}}
  %r:2 = te.attention %a, %b, %c <heads = 2, kv_heads = 2>
      : (tensor<1x4x8xf32>, tensor<1x4x8xf32>, tensor<1x4x8xf32>)
      -> (tensor<1x4x8xbf16>, tensor<1x2x4xf32>)
  return
}

// -----

func.func @attention_c5(%a: tensor<1x4x8xf32>, %b: tensor<1x4x8xf32>, %c: tensor<1x4x8xf32>) {
  // expected-error @+1 {{one f32 for each head and query}}
  %r:2 = te.attention %a, %b, %c <heads = 2, kv_heads = 2>
      : (tensor<1x4x8xf32>, tensor<1x4x8xf32>, tensor<1x4x8xf32>)
      -> (tensor<1x4x8xf32>, tensor<1x4x2xf32>)
  return
}

// -----

func.func @attention_c6(
    %a: tensor<1x4x8xf32>, %b: tensor<1x4x8xf32>, %c: tensor<1x4x8xf32>, %d: tensor<1xi32>,
    %e: tensor<4xi32>) {
  // expected-error @+1 {{lengths has shape [4]}}
  %r:2 = te.attention %a, %b, %c lengths %d, %e <heads = 2, kv_heads = 2>
      : (tensor<1x4x8xf32>, tensor<1x4x8xf32>, tensor<1x4x8xf32>, tensor<1xi32>, tensor<4xi32>)
      -> (tensor<1x4x8xf32>, tensor<1x2x4xf32>)
  return
}

// -----

func.func @attention_c7(%a: tensor<1x4x8xf32>, %b: tensor<1x4x8xf32>, %c: tensor<1x4x8xf32>) {
  // expected-error @+1 {{has dropout but no seed}}
  %r:2 = te.attention %a, %b, %c <heads = 2, kv_heads = 2, dropout = 0.1>
      : (tensor<1x4x8xf32>, tensor<1x4x8xf32>, tensor<1x4x8xf32>)
      -> (tensor<1x4x8xf32>, tensor<1x2x4xf32>)
  return
}

// -----

!t = tensor<1x4x8xf32>
func.func @attention_grad_c8(%a: !t, %b: !t, %c: tensor<1x1x4xf32>, %d: !t, %e: !t, %f: !t) {
  // expected-error @+1 {{value_grad has type}}
  %r:3 = te.attention_grad %a, %b, %c, %d, %e, %f <heads = 1, kv_heads = 1>
      : (!t, !t, tensor<1x1x4xf32>, !t, !t, !t) -> (!t, !t, tensor<1x4x8xf16>)
  return
}

// -----

func.func @clear_padding_c1(%a: tensor<4x8xf32>, %b: tensor<4xi32>) {
  // expected-error @+1 {{but must be [batch, length, columns]}}
  %r = te.clear_padding %a, %b : (tensor<4x8xf32>, tensor<4xi32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @clear_padding_c2(%a: tensor<2x4x8xf32>, %b: tensor<4xi32>) {
  // expected-error @+1 {{lengths has shape [4]}}
  %r = te.clear_padding %a, %b : (tensor<2x4x8xf32>, tensor<4xi32>) -> tensor<2x4x8xf32>
  return
}
