// RUN: te-opt %s -split-input-file -verify-diagnostics

func.func @dense_c1_pairs(%a: tensor<4x8xf32>, %b: tensor<6x8xf32>) {
  // expected-error @+1 {{contracts 2 dimensions of input and 1 of kernel}}
  %r = te.dense %a, %b contract [0, 1] x [1] : (tensor<4x8xf32>, tensor<6x8xf32>) -> tensor<4x6xf32>
  return
}

// -----

func.func @dense_c1_range(%a: tensor<4x8xf32>, %b: tensor<6x8xf32>) {
  // expected-error @+1 {{contracts [2] of input}}
  %r = te.dense %a, %b contract [2] x [1] : (tensor<4x8xf32>, tensor<6x8xf32>) -> tensor<4x6xf32>
  return
}

// -----

func.func @dense_c1_repeated(%a: tensor<4x8xf32>, %b: tensor<6x8xf32>) {
  // expected-error @+1 {{contracts [1, 1] of kernel}}
  %r = te.dense %a, %b contract [0, 1] x [1, 1]
      : (tensor<4x8xf32>, tensor<6x8xf32>) -> tensor<4x6xf32>
  return
}

// -----

func.func @dense_c2_fixed(%a: tensor<4x8xf32>, %b: tensor<?x8xf32, #te.dims<n: 4>>) {
  // expected-error @+1 {{all its sizes must be fixed}}
  %r = te.dense %a, %b contract [1] x [1]
      : (tensor<4x8xf32>, tensor<?x8xf32, #te.dims<n: 4>>) -> tensor<4x6xf32>
  return
}

// -----

func.func @dense_c2_equal(%a: tensor<4x8xf32>, %b: tensor<6x8xf32>) {
  // expected-error @+1 {{pairs dimension 1 of [4, 8] with dimension 0 of [6, 8]}}
  %r = te.dense %a, %b contract [1] x [0] : (tensor<4x8xf32>, tensor<6x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @dense_c3(%a: tensor<4x8xf32>, %b: tensor<6x8xf32>) {
  // expected-error @+1 {{then of kernel: [4, 6]}}
  %r = te.dense %a, %b contract [1] x [1] : (tensor<4x8xf32>, tensor<6x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @dense_c4(%a: tensor<4x8xf32>, %b: tensor<6x8xf32>, %c: tensor<8xf32>) {
  // expected-error @+1 {{bias has shape [8]}}
  %r = te.dense %a, %b, %c contract [1] x [1]
      : (tensor<4x8xf32>, tensor<6x8xf32>, tensor<8xf32>) -> tensor<4x6xf32>
  return
}

// -----

func.func @dense_c5(%a: tensor<4x8xf32>, %b: tensor<6x8xbf16>) {
  // expected-error @+1 {{mixes 'bf16' and 'f32'}}
  %r = te.dense %a, %b contract [1] x [1] : (tensor<4x8xf32>, tensor<6x8xbf16>) -> tensor<4x6xf32>
  return
}

// -----

func.func @dense_c6(%a: tensor<4x8xf32>, %b: tensor<6x8xf32>) {
  // expected-error @+1 {{layer is empty}}
  %r = te.dense %a, %b contract [1] x [1] {layer = ""}
      : (tensor<4x8xf32>, tensor<6x8xf32>) -> tensor<4x6xf32>
  return
}

// -----

func.func @gemm_c1(%a: tensor<4x8xf32>, %b: tensor<6x8xf32>) {
  // expected-error @+1 {{sums lhs over [8] and rhs over [6]}}
  %r = te.gemm dgrad %a rowwise, %b columnwise {layer = "fc"}
      : (tensor<4x8xf32>, tensor<6x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @gemm_c2(%a: tensor<4x8xf32>, %b: tensor<6x8xf32>) {
  // expected-error @+1 {{must have [4] rows and [6] columns}}
  %r = te.gemm fprop %a rowwise, %b rowwise {layer = "fc"}
      : (tensor<4x8xf32>, tensor<6x8xf32>) -> tensor<4x16xf32>
  return
}

// -----

func.func @gemm_c2_run_time_columns(%a: tensor<4x8xf32>, %b: tensor<?x8xf32, #te.dims<n: 4>>) {
  // expected-error @+1 {{[n: 4] columns}}
  %r = te.gemm fprop %a rowwise, %b rowwise {layer = "fc"}
      : (tensor<4x8xf32>, tensor<?x8xf32, #te.dims<n: 4>>) -> tensor<4x4xf32>
  return
}

// -----

func.func @gemm_c3(%a: tensor<4x8xf32>, %b: tensor<6x8xf32>, %c: tensor<8xf32>) {
  // expected-error @+1 {{bias has shape [8]}}
  %r = te.gemm fprop %a rowwise, %b rowwise, %c {layer = "fc"}
      : (tensor<4x8xf32>, tensor<6x8xf32>, tensor<8xf32>) -> tensor<4x6xf32>
  return
}

// -----

func.func @gemm_c4(%a: tensor<4x8xf32>, %b: tensor<6x8xf32>) {
  // expected-error @+1 {{multiplies 'f32' by 'f32' into 'bf16'}}
  %r = te.gemm fprop %a rowwise, %b rowwise {layer = "fc"}
      : (tensor<4x8xf32>, tensor<6x8xf32>) -> tensor<4x6xbf16>
  return
}

// -----

func.func @scaled_gemm_c1(
    %a: !te.quantized<tensor<4x8xf8E4M3FN>, rowwise>,
    %b: !te.quantized<tensor<6x8xf8E4M3FN>, columnwise>) {
  // expected-error @+1 {{sums lhs over [8] and rhs over [6]}}
  %r = te.scaled_gemm fprop %a, %b {layer = "fc"}
      : (!te.quantized<tensor<4x8xf8E4M3FN>, rowwise>, !te.quantized<tensor<6x8xf8E4M3FN>, columnwise>)
      -> tensor<4x8xf32>
  return
}

// -----

func.func @scaled_gemm_c2(
    %a: !te.quantized<tensor<4x8xf8E4M3FN>, rowwise>,
    %b: !te.quantized<tensor<6x8xf8E4M3FN>, rowwise>) {
  // expected-error @+1 {{must have [4] rows and [6] columns}}
  %r = te.scaled_gemm fprop %a, %b {layer = "fc"}
      : (!te.quantized<tensor<4x8xf8E4M3FN>, rowwise>, !te.quantized<tensor<6x8xf8E4M3FN>, rowwise>)
      -> tensor<4x8xf32>
  return
}

// -----

func.func @scaled_gemm_c3(
    %a: !te.quantized<tensor<4x8xf8E4M3FN>, rowwise>,
    %b: !te.quantized<tensor<6x8xf8E4M3FN>, rowwise>, %c: tensor<8xbf16>) {
  // expected-error @+1 {{bias has shape [8]}}
  %r = te.scaled_gemm fprop %a, %b, %c {layer = "fc"}
      : (!te.quantized<tensor<4x8xf8E4M3FN>, rowwise>, !te.quantized<tensor<6x8xf8E4M3FN>, rowwise>, tensor<8xbf16>)
      -> tensor<4x6xf32>
  return
}

// -----

func.func @scaled_gemm_c4(
    %a: !te.quantized<tensor<4x8xf8E5M2>, rowwise>,
    %b: !te.quantized<tensor<6x8xf8E5M2>, rowwise>) {
  // expected-error @+1 {{has two f8E5M2 operands}}
  %r = te.scaled_gemm fprop %a, %b {layer = "fc"}
      : (!te.quantized<tensor<4x8xf8E5M2>, rowwise>, !te.quantized<tensor<6x8xf8E5M2>, rowwise>)
      -> tensor<4x6xf32>
  return
}
