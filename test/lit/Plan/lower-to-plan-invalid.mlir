// RUN: te-opt %s --split-input-file --te-lower-to-plan --verify-diagnostics

func.func @forward(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @+1 {{'te.add' op is left after kernel generation}}
  %y = te.add %x, %x : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

func.func @forward(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @+1 {{result "result0" lies in the memory of "arg0"; run te-legalize}}
  return %x : tensor<4xf32>
}

// -----

func.func @forward(%x: tensor<4xf32>) -> tensor<2xf32> {
  %y = te.slice %x axis 0 from 2 : (tensor<4xf32>) -> tensor<2xf32>
  // expected-error @+1 {{result "result0" is a slice; run te-legalize}}
  return %y : tensor<2xf32>
}

// -----

!x = !te.quantized<tensor<20x16xf8E4M3FN>, rowwise>

func.func @forward(%x: !x) -> tensor<20x20xf32> {
  // expected-error @+1 {{cannot run on sm_90a as it is; run te-legalize}}
  %y = te.scaled_gemm fprop %x, %x {layer = "fc"} : (!x, !x) -> tensor<20x20xf32>
  return %y : tensor<20x20xf32>
}

// -----

!head = tensor<2x4x8xbf16>

func.func @forward(%x: !head) -> !head {
  // expected-error @+1 {{has no generic kernels; run te-form-attention-kernels}}
  %out, %lse = te.attention %x, %x, %x <heads = 1, kv_heads = 1>
      : (!head, !head, !head) -> (!head, tensor<2x1x4xf32>)
  return %out : !head
}

// -----

!m = tensor<8x8xf32>

func.func @forward(%state: !m {te.name = "state", te.role = #te.role<state>})
    -> (!m {te.name = "state", te.role = #te.role<state>}) {
  // expected-error @+1 {{needs a value of "state" that is overwritten in place by then}}
  %new = te.gemm fprop %state rowwise, %state rowwise {layer = "fc"} : (!m, !m) -> !m
  return %new : !m
}

// -----

!m = tensor<8x8xf32>

func.func @forward(%state: !m {te.name = "state", te.role = #te.role<state>}, %x: !m)
    -> (!m {te.name = "state", te.role = #te.role<state>}, !m) {
  %new = te.gemm fprop %x rowwise, %x rowwise {layer = "fc"} : (!m, !m) -> !m
  // expected-error @+1 {{needs a value of "state" that is overwritten in place by then}}
  %y = te.gemm fprop %state rowwise, %x rowwise {layer = "fc"} : (!m, !m) -> !m
  return %new, %y : !m, !m
}
