// DEFINE: %{apply} = te-opt %s -te-lower-dense -te-autodiff -te-apply-recipe

// RUN: %{apply} -te-split-step | FileCheck %s --check-prefix=PLAIN --implicit-check-not=te.quantize
// RUN: %{apply}="recipe=delayed margin=1 history=4 algorithm=most_recent" -te-split-step \
// RUN:   | FileCheck %s --check-prefix=DELAYED --implicit-check-not=te.record_amax
// RUN: %{apply}="recipe=current epsilon=0.5 power-of-two" -te-split-step \
// RUN:   | FileCheck %s --check-prefix=CURRENT --implicit-check-not=te.amax
// RUN: %{apply}="recipe=delayed format=e4m3" -te-split-step | FileCheck %s --check-prefix=E4M3 \
// RUN:   --implicit-check-not=f8E5M2
// RUN: %{apply}="recipe=delayed keep-bf16=conv" -te-split-step | FileCheck %s --check-prefix=PLAIN \
// RUN:   --implicit-check-not=te.quantize --implicit-check-not=update_scales

// RUN: not %{apply}="keep-bf16=conv,fc" 2>&1 | FileCheck %s --check-prefix=UNKNOWN
// RUN: not %{apply}="recipe=current margin=1" 2>&1 | FileCheck %s --check-prefix=IGNORED

!x = tensor<4x8xbf16>
!w = tensor<8x6xbf16>
!y = tensor<4x6xbf16>
!v = tensor<6x6xbf16>

// The first weight is [K, N], so its wgrad has the input on the left.
func.func @forward(%x: !x, %w: !w, %v: !v) -> !y {
  %h = te.dense %x, %w contract [1] x [0] {layer = "conv"} : (!x, !w) -> !y
  %y = te.dense %h, %v contract [1] x [1] {layer = "head", recipe = #te.recipe<bf16>}
      : (!y, !v) -> !y
  return %y : !y
}

// PLAIN-COUNT-6: te.gemm

// DELAYED-LABEL: func @forward
// DELAYED-SAME: %[[SCALES:arg[0-9]]]: tensor<3xf32> {te.initial = 1.0{{.*}}, te.name = "scale"
// DELAYED-SAME: te.slots = ["conv.input", "conv.weight", "conv.grad_output"]
// DELAYED-SAME: %[[HISTORY:.*]]: tensor<3x4xf32> {te.name = "amax_history"
// DELAYED-SAME: %[[RECORD:.*]]: i1 {te.name = "record"
// DELAYED: %[[AMAX:.*]] = te.amax %arg0
// DELAYED: %[[RAISED:.*]] = te.record_amax %[[HISTORY]][0], %[[AMAX]] if %[[RECORD]]
// DELAYED: %[[SX:.*]] = te.read_scale %[[SCALES]][0]
// DELAYED: te.quantize %arg0, %[[SX]] {{.*}}f8E4M3FN>, rowwise>
// DELAYED: te.record_amax %[[RAISED]][1]
// DELAYED: %[[SW:.*]] = te.read_scale %[[SCALES]][1]
// DELAYED: te.quantize %arg1, %[[SW]] {{.*}}f8E4M3FN>, columnwise>
// DELAYED: te.scaled_gemm fprop {{.*}} {fast_accumulation, layer = "conv"}
// DELAYED: te.gemm fprop {{.*}}"head"
// DELAYED: return {{.*}}, %[[SX]], %[[SW]],

// Backward records only the gradient, and casts the others with the scales that forward saved.
// DELAYED-LABEL: func @backward
// DELAYED-SAME: %[[SX:arg[0-9]+]]: tensor<f32> {te.name = "saved.0"
// DELAYED-SAME: %[[SW:arg[0-9]+]]: tensor<f32> {te.name = "saved.1"
// DELAYED: te.record_amax %{{.*}}[2]
// DELAYED: %[[SG:.*]] = te.read_scale %{{.*}}[2]
// DELAYED: te.quantize %{{.*}}, %[[SG]] {{.*}}f8E5M2>, rowwise>
// DELAYED: te.quantize %{{.*}}, %[[SW]] {{.*}}f8E4M3FN>, rowwise>
// DELAYED: te.scaled_gemm dgrad {{.*}} {layer = "conv"}
// DELAYED: te.quantize %{{.*}}, %[[SX]] {{.*}}f8E4M3FN>, columnwise>
// DELAYED: te.quantize %{{.*}}, %[[SG]] {{.*}}f8E5M2>, columnwise>
// DELAYED: te.scaled_gemm wgrad {{.*}} {layer = "conv"}

// DELAYED-LABEL: func @update_scales
// DELAYED-NEXT: te.update_scale most_recent
// DELAYED-SAME: limits = array<f32: 2.240000e+02, 2.240000e+02, 2.867200e+04>
// DELAYED-NEXT: return

// CURRENT-LABEL: func @forward
// CURRENT-NOT: state
// CURRENT: %[[AMAX:.*]] = te.amax %arg0
// CURRENT: te.compute_scale %[[AMAX]] for f8E4M3FN {epsilon = 5.000000e-01 : f32, power_of_two}
// CURRENT: te.amax %arg1
// CURRENT-LABEL: func @backward
// CURRENT: te.amax
// CURRENT-NEXT: te.compute_scale %{{.*}} for f8E5M2
// CURRENT-NOT: update_scales

// E4M3: limits = array<f32: 4.480000e+02, 4.480000e+02, 4.480000e+02>

// UNKNOWN: error: cannot keep "fc" in BF16: the program has no such layer, only "conv", "head"
// IGNORED: error: the current recipe has no margin
