// RUN: te-opt %s --te-plan-memory | FileCheck %s

!f32 = !te_kernel.buffer<f32>

te_kernel.kernel @k {
^bb0(%in: !f32, %out: !f32):
  te_kernel.device_call "f" [](%in, %out) {header = "core/f.cuh", sizes = affine_map<() -> ()>,
      ctas = affine_map<() -> (1)>, threads = 32, bytes = 8} : !f32, !f32
}

func.func private @chain()
func.func private @cleared()
func.func private @forward()
func.func private @backward()

// Neighbours in a chain are apart, and the others share.
// CHECK-LABEL: te_plan.entry @chain
// CHECK-NEXT:    tensor "x" bytes 4 :
// CHECK-NEXT:    bytes 1000 at 0 :
// CHECK-NEXT:    bytes 600 at 1024 :
// CHECK-NEXT:    bytes 300 at 0 :
// CHECK-NEXT:    bytes 200 at 512 :
te_plan.entry @chain {
  %x = te_plan.buffer tensor "x" bytes 4 : <f32>
  %a = te_plan.buffer workspace bytes 1000 : <f32>
  %b = te_plan.buffer workspace bytes 600 : <f32>
  %c = te_plan.buffer workspace bytes 300 : <f32>
  %d = te_plan.buffer workspace bytes 200 : <f32>
  te_plan.launch "a" @k ins(%x) outs(%a) : !f32, !f32
  te_plan.launch "b" @k ins(%a) outs(%b) : !f32, !f32
  te_plan.launch "c" @k ins(%b) outs(%c) : !f32, !f32
  te_plan.launch "d" @k ins(%c) outs(%d) : !f32, !f32
}

// What is cleared lies together, and lives from the start: %late cannot share with %early.
// CHECK-LABEL: te_plan.entry @cleared
// CHECK-NEXT:    bytes 4 at 1024 :
// CHECK-NEXT:    bytes 1024 at 0 :
// CHECK-NEXT:    bytes 8 at 1280 :
// CHECK-NEXT:    bytes 512 at 0 :
te_plan.entry @cleared {
  %first = te_plan.buffer workspace bytes 4 : <f32>
  %early = te_plan.buffer workspace bytes 1024 : <f32>
  %late = te_plan.buffer workspace bytes 8 : <f32>
  %last = te_plan.buffer workspace bytes 512 : <f32>
  te_plan.zero "zero" %first, %late : !f32, !f32
  te_plan.launch "early" @k ins(%first) outs(%early) : !f32, !f32
  te_plan.launch "last" @k ins(%late) outs(%last) : !f32, !f32
}

// Saved values never share, and have one place in all entries.
// CHECK-LABEL: te_plan.entry @forward
// CHECK:         saved "a" bytes 300 at 0 :
// CHECK-NEXT:    saved "b" bytes 4 at 512 :
// CHECK-LABEL: te_plan.entry @backward
// CHECK-NEXT:    saved "b" bytes 4 at 512 :
// CHECK-NEXT:    workspace bytes 4 at 0 :
te_plan.entry @forward {
  %x = te_plan.buffer tensor "x" bytes 4 : <f32>
  %a = te_plan.buffer saved "a" bytes 300 : <f32>
  %b = te_plan.buffer saved "b" bytes 4 : <f32>
  te_plan.launch "a" @k ins(%x) outs(%a) : !f32, !f32
  te_plan.launch "b" @k ins(%x) outs(%b) : !f32, !f32
}

te_plan.entry @backward {
  %b = te_plan.buffer saved "b" bytes 4 : <f32>
  %c = te_plan.buffer workspace bytes 4 : <f32>
  te_plan.launch "c" @k ins(%b) outs(%c) : !f32, !f32
}
