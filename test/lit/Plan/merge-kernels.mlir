// RUN: te-opt %s --te-merge-kernels | FileCheck %s --implicit-check-not=te_kernel.kernel

!f32 = !te_kernel.buffer<f32>

// CHECK: te_kernel.kernel @first
te_kernel.kernel @first {
^bb0(%in: !f32, %out: !f32):
  te_kernel.device_call "f" [](%in, %out) {header = "core/f.cuh", sizes = affine_map<() -> ()>,
      ctas = affine_map<() -> (1)>, threads = 32, bytes = 8} : !f32, !f32
}

te_kernel.kernel @equal {
^bb0(%in: !f32, %out: !f32):
  te_kernel.device_call "f" [](%in, %out) {header = "core/f.cuh", sizes = affine_map<() -> ()>,
      ctas = affine_map<() -> (1)>, threads = 32, bytes = 8} : !f32, !f32
}

// CHECK: te_kernel.kernel @different
te_kernel.kernel @different {
^bb0(%in: !f32, %out: !f32):
  te_kernel.device_call "f" [](%in, %out) {header = "core/f.cuh", sizes = affine_map<() -> ()>,
      ctas = affine_map<() -> (1)>, threads = 64, bytes = 8} : !f32, !f32
}

te_kernel.kernel @unused {
^bb0(%in: !f32, %out: !f32):
  te_kernel.device_call "f" [](%in, %out) {header = "core/f.cuh", sizes = affine_map<() -> ()>,
      ctas = affine_map<() -> (1)>, threads = 128, bytes = 8} : !f32, !f32
}

func.func private @forward()

// CHECK:      te_plan.launch "a" @first
// CHECK-NEXT: te_plan.launch "b" @first
// CHECK-NEXT: te_plan.launch "c" @different
te_plan.entry @forward {
  %x = te_plan.buffer tensor "x" bytes 4 : <f32>
  %y = te_plan.buffer tensor "y" bytes 4 : <f32>
  te_plan.launch "a" @first ins(%x) outs(%y) : !f32, !f32
  te_plan.launch "b" @equal ins(%x) outs(%y) : !f32, !f32
  te_plan.launch "c" @different ins(%x) outs(%y) : !f32, !f32
}
