// RUN: te-opt %s --te-legalize --te-lower-to-plan --te-assign-streams | FileCheck %s
// RUN: te-translate --import-hf-config %S/../../models/llama-3.2-1b.json \
// RUN:   | te-opt --te-pipeline='recipe=block attention=library' \
// RUN:   | FileCheck %s --check-prefix=CASTS
// RUN: te-translate --import-hf-config %S/../../models/llama-3.2-1b.json \
// RUN:   | te-opt --te-pipeline='recipe=delayed attention=library' \
// RUN:   | FileCheck %s --check-prefix=CASTS
// RUN: te-translate --import-hf-config %S/../../models/llama-3.2-1b.json \
// RUN:   | te-opt --te-pipeline='recipe=current attention=library' \
// RUN:   | FileCheck %s --check-prefixes=CASTS,AMAXES

// The weights after the attention are cast in one launch beside it.
// AMAXES:     te_plan.launch "forward_amax_{{.*}}te_plan.stream = 2
// CASTS:      te_plan.launch "forward_{{.*}}quantize_{{.*}}te_plan.stream = 2
// CASTS-NOT:  {{te_plan.(launch|wait)}}
// CASTS:      te_plan.attention "attention"

!deep = tensor<768x8192xbf16>
!narrow = tensor<768x768xbf16>
!wide = tensor<4096x8192xbf16>
!full = tensor<4096x4096xbf16>

// Only the first has few tiles, much work, no reader, and something to run beside.
// CHECK-LABEL: te_plan.entry @forward
// CHECK:       te_plan.wait %{{.*}} on 2
// CHECK:       te_plan.gemm "aside.wgrad" {{.*}}te_plan.stream = 2
// CHECK-NOT:   te_plan.stream
// CHECK:       te_plan.gemm "last.wgrad"
// CHECK-NOT:   te_plan.stream
// CHECK:       te_plan.wait %{{.*}} on 0
func.func @forward(%a: !deep, %b: !wide) -> (!narrow, !full, !narrow, !narrow) {
  %0 = te.gemm wgrad %a rowwise, %a rowwise {layer = "aside"} : (!deep, !deep) -> !narrow
  %1 = te.gemm wgrad %b rowwise, %b rowwise {layer = "full"} : (!wide, !wide) -> !full
  %2 = te.gemm wgrad %a rowwise, %a rowwise {layer = "read"} : (!deep, !deep) -> !narrow
  %3 = te.gemm wgrad %2 rowwise, %2 rowwise {layer = "small"} : (!narrow, !narrow) -> !narrow
  %4 = te.gemm wgrad %a rowwise, %a rowwise {layer = "last"} : (!deep, !deep) -> !narrow
  return %0, %1, %3, %4 : !narrow, !full, !narrow, !narrow
}
