// RUN: te-opt %s --split-input-file --verify-diagnostics

// (C7) of an entry is tested in streams.mlir.

!f32 = !te_kernel.buffer<f32>

func.func private @entry_c2_until_the_event()
te_plan.entry @entry_c2_until_the_event {
  %x = te_plan.buffer tensor "x" bytes 64 : <f32>
  // expected-note @+1 {{the other buffer}}
  %a = te_plan.buffer workspace bytes 16 at 0 : <f32>
  // expected-error @+1 {{shares bytes with a buffer that is live at command 1}}
  %b = te_plan.buffer workspace bytes 16 at 0 : <f32>
  %fork = te_plan.signal on 0
  te_plan.wait %fork on 1
  te_plan.collective "a" all_reduce_sum over <"tp", 2> ins(%x) outs(%a) bytes [16]
      {te_plan.stream = 1} : !f32 -> !f32
  te_plan.collective "b" all_reduce_sum over <"tp", 2> ins(%x) outs(%b) bytes [16]
      : !f32 -> !f32
  %join = te_plan.signal on 1
  te_plan.wait %join on 0
}

// -----

!f32 = !te_kernel.buffer<f32>

func.func private @entry_c5()
te_plan.entry @entry_c5 {
  %x = te_plan.buffer tensor "x" bytes 64 : <f32>
  // expected-error @+1 {{has te_plan.stream = 8 : i64; use 0 to 7}}
  te_plan.collective "a" all_reduce_sum over <"tp", 2> ins(%x) outs(%x) bytes [16]
      {te_plan.stream = 8} : !f32 -> !f32
}

// -----

!f32 = !te_kernel.buffer<f32>

func.func private @entry_c6_allows_other_pieces()
te_plan.entry @entry_c6_allows_other_pieces {
  %x = te_plan.buffer tensor "x" bytes 64 : <f32>
  %p = te_plan.piece %x shift 0 over <"tp", 2> step 32 bytes 32 : <f32>
  %q = te_plan.piece %x shift 1 over <"tp", 2> step 32 bytes 32 : <f32>
  %fork = te_plan.signal on 0
  te_plan.wait %fork on 1
  te_plan.collective "p" all_reduce_sum over <"tp", 2> ins(%p) outs(%p) bytes [16]
      {te_plan.stream = 1} : !f32 -> !f32
  te_plan.collective "q" all_reduce_sum over <"tp", 2> ins(%q) outs(%q) bytes [16]
      : !f32 -> !f32
  %join = te_plan.signal on 1
  te_plan.wait %join on 0
}

// -----

!f32 = !te_kernel.buffer<f32>

func.func private @entry_c6_pieces_that_reach_each_other()
te_plan.entry @entry_c6_pieces_that_reach_each_other {
  %x = te_plan.buffer tensor "x" bytes 64 : <f32>
  %p = te_plan.piece %x shift 0 over <"tp", 2> step 16 bytes 32 : <f32>
  %q = te_plan.piece %x shift 1 over <"tp", 2> step 16 bytes 32 : <f32>
  %fork = te_plan.signal on 0
  te_plan.wait %fork on 1
  // expected-note @+1 {{the other command}}
  te_plan.collective "p" all_reduce_sum over <"tp", 2> ins(%p) outs(%p) bytes [16]
      {te_plan.stream = 1} : !f32 -> !f32
  // expected-error @+1 {{may run beside "p"}}
  te_plan.collective "q" all_reduce_sum over <"tp", 2> ins(%q) outs(%q) bytes [16]
      : !f32 -> !f32
  %join = te_plan.signal on 1
  te_plan.wait %join on 0
}

// -----

!f32 = !te_kernel.buffer<f32>

func.func private @entry_c6_piece_and_whole()
te_plan.entry @entry_c6_piece_and_whole {
  %x = te_plan.buffer tensor "x" bytes 64 : <f32>
  %p = te_plan.piece %x shift 1 over <"tp", 2> step 32 bytes 32 : <f32>
  %fork = te_plan.signal on 0
  te_plan.wait %fork on 1
  // expected-note @+1 {{the other command}}
  te_plan.collective "p" all_reduce_sum over <"tp", 2> ins(%p) outs(%p) bytes [16]
      {te_plan.stream = 1} : !f32 -> !f32
  // expected-error @+1 {{may run beside "p"}}
  te_plan.collective "x" all_reduce_sum over <"tp", 2> ins(%x) outs(%x) bytes [16]
      : !f32 -> !f32
  %join = te_plan.signal on 1
  te_plan.wait %join on 0
}

// -----

func.func private @piece_c1()
te_plan.entry @piece_c1 {
  %x = te_plan.buffer tensor "x" bytes 64 : <f32>
  // expected-error @+1 {{ends on some rank at byte 65 of a buffer of 64}}
  %p = te_plan.piece %x shift 0 over <"tp", 2> step 32 bytes 33 : <f32>
}

// -----

func.func private @piece_c2()
te_plan.entry @piece_c2 {
  %x = te_plan.buffer tensor "x" bytes 64 : <f32>
  // expected-error @+1 {{has shift 2 in a group of 2}}
  %p = te_plan.piece %x shift 2 over <"tp", 2> step 32 bytes 32 : <f32>
}

// -----

!f32 = !te_kernel.buffer<f32>

func.func private @collective_c1()
te_plan.entry @collective_c1 {
  %x = te_plan.buffer tensor "x" bytes 64 : <f32>
  // expected-error @+1 {{needs a target and a length for each source}}
  te_plan.collective "a" all_reduce_sum over <"tp", 2> ins(%x) outs(%x) bytes [16, 16]
      : !f32 -> !f32
}

// -----

!f32 = !te_kernel.buffer<f32>

func.func private @collective_c2()
te_plan.entry @collective_c2 {
  %x = te_plan.buffer tensor "x" bytes 64 : <f32>
  %y = te_plan.buffer tensor "y" bytes 64 : <f16>
  // expected-error @+1 {{buffers of one type}}
  te_plan.collective "a" all_reduce_sum over <"tp", 2> ins(%x) outs(%y) bytes [16]
      : !f32 -> !te_kernel.buffer<f16>
}
