// RUN: te-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{needs a func.func @entry_c1 to give its signature}}
te_plan.entry @entry_c1 {
}

// -----

func.func private @entry_c1_body()
te_plan.entry @entry_c1_body {
  // expected-error @+1 {{cannot be in a te_plan.entry}}
  %0 = te.zeros : tensor<4xf32>
}

// -----

!f32 = !te_kernel.buffer<f32>

te_kernel.kernel @k {
^bb0(%in: !f32, %out: !f32):
  te_kernel.device_call "f" [](%in, %out) {header = "core/f.cuh", sizes = affine_map<() -> ()>,
      ctas = affine_map<() -> (1)>, threads = 32, bytes = 8} : !f32, !f32
}

func.func private @entry_c2_in_one_command()
te_plan.entry @entry_c2_in_one_command {
  %x = te_plan.buffer tensor "x" bytes 4 : <f32>
  // expected-note @+1 {{the other buffer}}
  %a = te_plan.buffer workspace bytes 257 at 0 : <f32>
  // expected-error @+1 {{shares bytes with a buffer that is live at command 1}}
  %b = te_plan.buffer workspace bytes 4 at 256 : <f32>
  te_plan.launch "a" @k ins(%x) outs(%a) : !f32, !f32
  te_plan.launch "b" @k ins(%a) outs(%b) : !f32, !f32
}

// -----

!f32 = !te_kernel.buffer<f32>

func.func private @entry_c2_between_uses()
te_plan.entry @entry_c2_between_uses {
  // expected-note @+1 {{the other buffer}}
  %a = te_plan.buffer workspace bytes 4 at 0 : <f32>
  // expected-error @+1 {{shares bytes with a buffer that is live at command 1}}
  %b = te_plan.buffer workspace bytes 4 at 0 : <f32>
  te_plan.zero "a" %a : !f32
  te_plan.zero "b" %b : !f32
  te_plan.zero "again" %a : !f32
}

// -----

!f32 = !te_kernel.buffer<f32>

func.func private @entry_c2_saved()
te_plan.entry @entry_c2_saved {
  // expected-note @+1 {{the other buffer}}
  %a = te_plan.buffer saved "a" bytes 4 at 0 : <f32>
  // expected-error @+1 {{shares bytes with a buffer that is live at command 1}}
  %b = te_plan.buffer saved "b" bytes 4 at 0 : <f32>
  te_plan.zero "a" %a : !f32
  te_plan.zero "b" %b : !f32
}

// -----

!f32 = !te_kernel.buffer<f32>

te_kernel.kernel @k {
^bb0(%in: !f32, %out: !f32):
  te_kernel.device_call "f" [](%in, %out) {header = "core/f.cuh", sizes = affine_map<() -> ()>,
      ctas = affine_map<() -> (1)>, threads = 32, bytes = 8} : !f32, !f32
}

func.func private @entry_c3()
te_plan.entry @entry_c3 {
  %x = te_plan.buffer tensor "x" bytes 4 : <f32>
  // expected-error @+1 {{is read by command 0 before any writes it}}
  %a = te_plan.buffer workspace bytes 4 : <f32>
  te_plan.launch "a" @k ins(%a) outs(%x) : !f32, !f32
}

// -----

func.func private @entry_c4_moved()
te_plan.entry @entry_c4_moved {
  // expected-error @+1 {{differs in size or offset from another saved "a"}}
  %a = te_plan.buffer saved "a" bytes 4 at 0 : <f32>
}

func.func private @backward()
te_plan.entry @backward {
  %a = te_plan.buffer saved "a" bytes 4 at 256 : <f32>
}

// -----

func.func private @entry_c4_shared()
te_plan.entry @entry_c4_shared {
  // expected-error @+1 {{shares bytes with a saved value of another name}}
  %a = te_plan.buffer saved "a" bytes 4 at 0 : <f32>
}

func.func private @backward()
te_plan.entry @backward {
  // expected-note @+1 {{the other buffer}}
  %b = te_plan.buffer saved "b" bytes 4 at 0 : <f32>
}

// -----

func.func private @buffer_c1()
te_plan.entry @buffer_c1 {
  // expected-error @+1 {{must have a name unless it is in the workspace}}
  %a = te_plan.buffer saved bytes 4 : <f32>
}

// -----

func.func private @buffer_c2_tensor()
te_plan.entry @buffer_c2_tensor {
  // expected-error @+1 {{is the caller's tensor, which has no offset}}
  %a = te_plan.buffer tensor "x" bytes 4 at 0 : <f32>
}

// -----

func.func private @buffer_c2_alignment()
te_plan.entry @buffer_c2_alignment {
  // expected-error @+1 {{has offset 128, which is no multiple of 256}}
  %a = te_plan.buffer workspace bytes 4 at 128 : <f32>
}

// -----

func.func private @matrix_c1_nested()
te_plan.entry @matrix_c1_nested {
  %x = te_plan.buffer tensor "x" bytes 4 : <f32>
  %m = te_plan.matrix %x at 0 pitch 1 : <f32>
  // expected-error @+1 {{must be taken from a te_plan.buffer}}
  %n = te_plan.matrix %m at 0 pitch 1 : <f32>
}

// -----

func.func private @matrix_c1_offset()
te_plan.entry @matrix_c1_offset {
  %x = te_plan.buffer tensor "x" bytes 4 : <f32>
  // expected-error @+1 {{starts at element 2 of a buffer of 4 bytes}}
  %m = te_plan.matrix %x at 2 pitch 1 : <f32>
}

// -----

func.func private @scales_c1()
te_plan.entry @scales_c1 {
  %x = te_plan.buffer tensor "x" bytes 4 : <f32>
  %m = te_plan.matrix %x at 0 pitch 1 : <f32>
  // expected-error @+1 {{must be taken from a te_plan.buffer}}
  %s = te_plan.scales square128 %m at affine_map<() -> (0)> : <f32>
}

// -----

func.func private @scales_c2()
te_plan.entry @scales_c2 {
  %x = te_plan.buffer tensor "x" bytes 4 : <f32>
  // expected-error @+1 {{needs an offset and a pitch}}
  %s = te_plan.scales vector128 %x at affine_map<() -> (0)> : <f32>
}

// -----

!f32 = !te_kernel.buffer<f32>

func.func private @zero_c1()
te_plan.entry @zero_c1 {
  %x = te_plan.buffer tensor "x" bytes 4 : <f32>
  %a = te_plan.buffer workspace bytes 4 : <f32>
  // expected-error @+1 {{must clear one tensor, or whole buffers of one arena}}
  te_plan.zero "zero" %x, %a : !f32, !f32
}

// -----

!f32 = !te_kernel.buffer<f32>

func.func private @zero_c2()
te_plan.entry @zero_c2 {
  %a = te_plan.buffer workspace bytes 4 at 0 : <f32>
  %b = te_plan.buffer workspace bytes 4 at 512 : <f32>
  // expected-error @+1 {{must clear buffers that lie one after another}}
  te_plan.zero "zero" %a, %b : !f32, !f32
}

// -----

!f32 = !te_kernel.buffer<f32>

func.func private @launch_c1_missing()
te_plan.entry @launch_c1_missing {
  %x = te_plan.buffer tensor "x" bytes 4 : <f32>
  // expected-error @+1 {{runs @k, which is no scheduled kernel}}
  te_plan.launch "a" @k ins() outs(%x) : !f32
}

// -----

!f32 = !te_kernel.buffer<f32>

te_kernel.kernel @k {
^bb0(%in: !f32, %out: !f32):
  te_kernel.device_call "f" [](%in, %out) {header = "core/f.cuh", sizes = affine_map<() -> ()>,
      ctas = affine_map<() -> (1)>, threads = 32, bytes = 8} : !f32, !f32
}

func.func private @launch_c1_arguments()
te_plan.entry @launch_c1_arguments {
  %x = te_plan.buffer tensor "x" bytes 4 : <f32>
  // expected-error @+1 {{to a kernel that takes}}
  te_plan.launch "a" @k ins() outs(%x) : !f32
}

// -----

!f32 = !te_kernel.buffer<f32>

func.func private @launch_c2()
te_plan.entry @launch_c2 {
  %x = te_plan.buffer tensor "x" bytes 4 : <f32>
  // expected-error @+1 {{updates input 0, which is no buffer among its inputs}}
  te_plan.launch "a" @k ins() outs(%x) {updated = array<i64: 0>} : !f32
}

// -----

!f32 = !te_kernel.buffer<f32>

func.func private @gemm_c1()
te_plan.entry @gemm_c1 {
  %x = te_plan.buffer tensor "x" bytes 4 : <f32>
  %m = te_plan.matrix %x at 0 pitch 1 : <f32>
  // expected-error @+1 {{needs three sizes}}
  te_plan.gemm "g" affine_map<() -> (1, 1)> %m, %m into %m scratch %x : !f32, !f32, !f32, !f32
}

// -----

!f32 = !te_kernel.buffer<f32>

func.func private @gemm_c2()
te_plan.entry @gemm_c2 {
  %x = te_plan.buffer tensor "x" bytes 4 : <f32>
  %m = te_plan.matrix %x at 0 pitch 1 : <f32>
  // expected-error @+1 {{needs each matrix operand to come from a te_plan.matrix}}
  te_plan.gemm "g" affine_map<() -> (1, 1, 1)> %m, %x into %m scratch %x : !f32, !f32, !f32, !f32
}

// -----

!f32 = !te_kernel.buffer<f32>

func.func private @attention_c2()
te_plan.entry @attention_c2 {
  %x = te_plan.buffer tensor "x" bytes 4 : <f32>
  %m = te_plan.matrix %x at 0 pitch 1 : <f32>
  // expected-error @+1 {{needs each matrix operand to come from a te_plan.matrix}}
  te_plan.attention "a" affine_map<() -> (1, 1, 1)> <heads = 1, kv_heads = 1> %m, %m, %m into %x, %x
      scratch %x {head_dim = 1, value_dim = 1} : !f32, !f32, !f32, !f32, !f32, !f32 generic {
  }
}

// -----

!f32 = !te_kernel.buffer<f32>

func.func private @attention_c3()
te_plan.entry @attention_c3 {
  %x = te_plan.buffer tensor "x" bytes 4 : <f32>
  %m = te_plan.matrix %x at 0 pitch 1 : <f32>
  %other = te_plan.buffer workspace bytes 4 : <f32>
  te_plan.attention "a" affine_map<() -> (1, 1, 1)> <heads = 1, kv_heads = 1> %m, %m, %m into %m, %x
      scratch %x {head_dim = 1, value_dim = 1} : !f32, !f32, !f32, !f32, !f32, !f32 generic {
    // expected-error @+1 {{must be a launch on the operands of its attention op}}
    te_plan.launch "a" @k ins(%m) outs(%other) : !f32, !f32
  }
}

// -----

func.func private @forward()
te_plan.entry @forward {
  %0 = te_plan.buffer workspace bytes 64 : <f4E2M1FN>
  %1 = te_plan.matrix %0 at 96 pitch 32 : <f4E2M1FN>
  // expected-error @+1 {{starts at element 130 of a buffer of 64 bytes}}
  %2 = te_plan.matrix %0 at 130 pitch 32 : <f4E2M1FN>
}
