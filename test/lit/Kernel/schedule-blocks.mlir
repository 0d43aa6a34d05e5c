// RUN: te-opt %s --te-decompose --te-form-kernels --te-schedule-kernels=schedule=:threads=64 | FileCheck %s

!codes = !te.quantized<tensor<64x64xf8E4M3FN>, columnwise, 32x32xf8E8M0FNU>

// With fewer threads, a step of the transposed body would hold only half a block.
// CHECK: te_kernel.tile_program {{.*}} threads_per_row = 8, row_teams = 16
func.func @forward(%w: tensor<64x64xbf16>) -> !codes {
  %q = te.block_quantize %w : (tensor<64x64xbf16>) -> !codes
  return %q : !codes
}
