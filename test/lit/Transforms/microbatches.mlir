// DEFINE: %{start} = te-opt %s -te-lower-dense

// RUN: %{start} -te-autodiff -te-apply-recipe=recipe=delayed -te-fuse-casts -te-hoist-weights \
// RUN:   -te-split-step | FileCheck %s --check-prefix=REUSE
// RUN: %{start} -te-autodiff=fp32-gradients=w,b -te-split-step | FileCheck %s --check-prefix=FP32
// RUN: %{start} -te-autodiff='fp32-gradients=w accumulated-gradients=w' -te-split-step \
// RUN:   | FileCheck %s --check-prefix=SUM
// RUN: not %{start} -te-autodiff=fp32-gradients=v 2>&1 | FileCheck %s --check-prefix=UNKNOWN

!x = tensor<4x8xbf16>
!w = tensor<16x8xbf16>
!b = tensor<16xbf16>
!y = tensor<4x16xbf16>
#parameter = #te.role<parameter>

func.func @forward(%x: !x, %w: !w {te.name = "w", te.role = #parameter},
                   %b: !b {te.name = "b", te.role = #parameter}) -> !y {
  %y = te.dense %x, %w, %b contract [1] x [1] {layer = "fc"} : (!x, !w, !b) -> !y
  return %y : !y
}

// Each pass takes the one copy that it reads, and neither takes the weight.
// REUSE-LABEL: func @forward
// REUSE-NOT: "w"
// REUSE-SAME: <tensor<16x8xf8E4M3FN>, rowwise> {te.name = "fc.prepared_weight",
// REUSE-NOT: 16x8xf8E4M3FN>, columnwise
// REUSE-LABEL: func @backward
// REUSE-NOT: "w"
// REUSE-SAME: <tensor<16x8xf8E4M3FN>, columnwise> {te.name = "fc.prepared_weight_1",
// REUSE-LABEL: func @quantize_weights
// REUSE: %[[COPIES:.*]]:2 = te.quantize
// REUSE: te.record_amax %{{.*}}[1]
// REUSE: return %[[COPIES]]#0, %[[COPIES]]#1

// FP32-LABEL: func @backward
// FP32-DAG: %[[B:.*]] = te.column_sum {{.*}} -> tensor<16xf32>
// FP32-DAG: %[[X:.*]] = te.gemm dgrad {{.*}} -> tensor<4x8xbf16>
// FP32-DAG: %[[W:.*]] = te.gemm wgrad {{.*}} -> tensor<16x8xf32>
// FP32: return %[[X]], %[[W]], %[[B]]

// SUM-LABEL: func @backward
// SUM-SAME: %[[INDEX:[^:]*]]: tensor<i32> {te.name = "microbatch"
// SUM-SAME: %[[OLD:[^:]*]]: tensor<16x8xf32> {te.name = "grad.w"
// SUM: %[[NEW:.*]] = te.gemm wgrad {{.*}} -> tensor<16x8xf32>
// SUM-NEXT: te.map (%{{.*}} = %[[OLD]], %{{.*}} = %[[NEW]], %{{.*}} = %[[INDEX]])

// UNKNOWN: fp32-gradients names 'v', which is no argument of @forward that wants a gradient
