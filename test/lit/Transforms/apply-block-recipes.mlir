// DEFINE: %{apply} = te-opt %{programs}/linear.mlir -te-lower-dense -te-autodiff -te-apply-recipe

// RUN: %{apply}=recipe=block -te-split-step | FileCheck %s --check-prefix=BLOCK \
// RUN:   --implicit-check-not=fast_accumulation --implicit-check-not=f8E5M2
// RUN: %{apply}="recipe=block format=hybrid power-of-two=false square-weights=false" -te-split-step \
// RUN:   | FileCheck %s --check-prefix=LINES --implicit-check-not=power_of_two \
// RUN:   --implicit-check-not=128x128
// RUN: %{apply}=recipe=mxfp8 -te-split-step | FileCheck %s --check-prefix=MXFP8 --implicit-check-not=f8E5M2
// RUN: %{apply}=recipe=nvfp4 -te-split-step | FileCheck %s --check-prefix=NVFP4 \
// RUN:   --implicit-check-not=fast_accumulation --implicit-check-not=te.amax
// RUN: %{apply}="recipe=nvfp4 hadamard=false stochastic-rounding=false" -te-split-step \
// RUN:   | FileCheck %s --check-prefix=PLAIN --implicit-check-not=hadamard --implicit-check-not=seed
// RUN: not te-opt %s -te-apply-recipe=recipe=nvfp4 2>&1 | FileCheck %s --check-prefix=TAKEN
// RUN: not te-opt %s -te-apply-recipe=recipe=block 2>&1 | FileCheck %s --check-prefix=ALPHA

// BLOCK: te.block_quantize %arg0 {nan_on_infinity, power_of_two}
// BLOCK: te.scaled_gemm fprop {{.*}} rowwise, 1x128xf32>, {{.*}} rowwise, 128x128xf32>
// BLOCK: te.scaled_gemm dgrad {{.*}} rowwise, 1x128xf32>, {{.*}} columnwise, 128x128xf32>
// BLOCK: te.scaled_gemm wgrad {{.*}} columnwise, 128x1xf32>, {{.*}} columnwise, 128x1xf32>

// LINES: te.scaled_gemm dgrad {{.*}}f8E5M2{{.*}} 1x128xf32>, {{.*}}f8E4M3FN>, columnwise, 128x1xf32>

// MXFP8: te.scaled_gemm fprop {{.*}}fast_accumulation{{.*}} 1x32xf8E8M0FNU>, {{.*}} 1x32xf8E8M0FNU>
// MXFP8: te.scaled_gemm dgrad {{.*}} {layer = "linear"} {{.*}} 1x32xf8E8M0FNU>, {{.*}} 32x1xf8E8M0FNU>
// MXFP8: te.scaled_gemm wgrad {{.*}} {layer = "linear"} {{.*}} 32x1xf8E8M0FNU>, {{.*}} 32x1xf8E8M0FNU>

// Both copies of the weight use forward's amax. Only gradients are rounded at random.
// NVFP4:       %[[X:.*]] = te.amax %arg0 :
// NVFP4-NEXT:  te.block_quantize %arg0 amax %[[X]] : {{.*}} rowwise, 1x16xf8E4M3FN>
// NVFP4-NEXT:  %[[W:.*]] = te.amax %arg1 :
// NVFP4-NEXT:  te.block_quantize %arg1 amax %[[W]] : {{.*}} rowwise, 16x16xf8E4M3FN>
// NVFP4-LABEL: @backward
// NVFP4-SAME:  te.name = "rounding_seed"
// NVFP4:       te.amax %arg0 :
// NVFP4-NEXT:  te.block_quantize %arg0 amax %{{.*}} seed %{{.*}} {stream = 65536 : i64} {{.*}} 1x16x
// NVFP4-NEXT:  te.block_quantize %arg{{.}} amax %arg{{.}} : {{.*}} columnwise, 16x16x
// NVFP4-NEXT:  te.scaled_gemm dgrad
// NVFP4-NEXT:  te.amax %arg0 {hadamard}
// NVFP4-NEXT:  te.block_quantize %arg0 {{.*}} {hadamard, stream = 65537 : i64} {{.*}} 16x1x
// NVFP4-NEXT:  te.amax %arg{{.}} {hadamard}
// NVFP4-NEXT:  te.block_quantize %arg{{.}} amax %{{[0-9]+}} {hadamard} {{.*}} 16x1x
// NVFP4-NEXT:  te.scaled_gemm wgrad

// PLAIN-COUNT-3: te.amax
// PLAIN-NOT:     te.amax

// TAKEN: stochastic rounding adds a tensor named "rounding_seed", but the program has one
// ALPHA: has an alpha, so it cannot be quantized; keep "a" in BF16
!x = tensor<8x8xbf16>
func.func @forward(%x: !x {te.name = "rounding_seed"}, %alpha: tensor<f32>) -> !x {
  %y = te.gemm fprop %x rowwise, %x rowwise alpha %alpha {layer = "a"} : (!x, !x, tensor<f32>) -> !x
  return %y : !x
}
