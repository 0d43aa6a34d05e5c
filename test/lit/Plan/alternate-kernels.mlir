// RUN: sed 's/"num_hidden_layers": 16/"num_hidden_layers": 2/' %S/../../models/llama-3.2-1b.json \
// RUN:   > %t.json
// RUN: te-translate --import-hf-config %t.json --whole-model --optimizer=adamw --seq=128 > %t
// RUN: te-opt %t --te-pipeline='recipe=delayed reuse-weights=true' > %t.plan
// RUN: FileCheck %s < %t.plan
// RUN: sed 's/te_plan.raises/unknown/' %t.plan | not te-opt 2>&1 | FileCheck %s --check-prefix=PLAIN

// All updates raise maxima in the one amax history, and still take turns.
// CHECK-LABEL: te_plan.entry @optimizer_step
// CHECK-DAG:   te_plan.launch "{{.*}}adamw_quantize{{.*}}te_plan.raises{{.*}}te_plan.stream = 2
// CHECK-DAG:   te_plan.launch "{{.*}}adamw_quantize{{.*}}te_plan.raises{{.*}}te_plan.stream = 3

// PLAIN: may run beside "{{.*}}", and one writes bytes that the other touches
