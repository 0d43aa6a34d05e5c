// RUN: te-opt %s -te-autodiff -split-input-file -verify-diagnostics

!t = tensor<8x8xf32>
!q = !te.quantized<tensor<8x8xf8E4M3FN>, rowwise>

func.func @forward(%x: !t, %scale: tensor<f32> {te.frozen}) -> !q {
  // expected-error @+1 {{'te.quantize' op has no gradient; compile with --inference}}
  %q = te.quantize %x, %scale : (!t, tensor<f32>) -> !q
  return %q : !q
}

// -----

!t = tensor<8x8xf32>

func.func @forward(%x: !t) -> !t {
  // expected-error @+1 {{run te-lower-dense}}
  %y = te.dense %x, %x contract [1] x [1] : (!t, !t) -> !t
  return %y : !t
}

// -----

!t = tensor<8x8xf32>

func.func @forward(%x: !t) -> !t {
  // expected-error @+1 {{only with the role fprop and a rowwise lhs}}
  %y = te.gemm wgrad %x columnwise, %x columnwise {layer = "fc"} : (!t, !t) -> !t
  return %y : !t
}

// -----

// expected-error @+1 {{no input or parameter of @forward wants a gradient}}
func.func @forward(%x: tensor<8xf32> {te.frozen}) -> tensor<8xf32> {
  return %x : tensor<8xf32>
}

// -----

// expected-error @+1 {{"grad.y" of @backward is output_gradient}}
func.func @forward(%x: tensor<8xf32> {te.name = "grad.y"}) -> (tensor<8xf32> {te.name = "y"}) {
  return %x : tensor<8xf32>
}
