// RUN: te-opt %s --te-decompose --te-form-kernels=target=sm_89 --te-schedule-kernels=target=sm_89 -verify-diagnostics | FileCheck %s
// RUN: te-opt %s --te-decompose --te-form-kernels=target=sm_80 --te-schedule-kernels=target=sm_80 -verify-diagnostics | FileCheck %s

!x = tensor<128x136xf32>
!q = !te.quantized<tensor<128x136xf8E4M3FN>, columnwise, 32x1xf8E8M0FNU>

// A tile of 136 columns would fit, but it takes the room of 256.
// CHECK-LABEL: func @forward
// CHECK-COUNT-2: te_kernel.call
func.func @forward(%x: !x, %gamma: tensor<136xf32>) -> !q {
  %n = te.norm rms %x, %gamma : (!x, tensor<136xf32>) -> !x
  // expected-remark @+1 {{the rows to be transposed do not fit in shared memory}}
  %q = te.block_quantize %n : (!x) -> !q
  return %q : !q
}
