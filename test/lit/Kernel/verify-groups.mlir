// RUN: te-opt %s --split-input-file --verify-diagnostics

te_kernel.kernel @tile_program_c5 {
  // expected-error @+1 {{needs groups for a table, and a table for gaps}}
  te_kernel.tile_program affine_map<() -> (8)> by 8 groups 2 gaps {}
}

// -----

te_kernel.kernel @tile_program_c5_tile_rows {
  // expected-error @+1 {{has groups, so its tile_rows must divide 128}}
  te_kernel.tile_program affine_map<() -> (64)> by 8 groups 2
      schedule <tile_rows = 96, segment_columns = 8, segments_per_cta = 1, threads_per_row = 1,
                row_teams = 32, rows_per_thread = 1, prefetch = 0, occupancy = 1> {}
}

// -----

te_kernel.kernel @tile_program_c6 {
^bb0(%in: !te_kernel.buffer<f32>):
  te_kernel.tile_program affine_map<() -> (8)> by 8 {
    // expected-error @+1 {{follows groups, which its tile program does not have}}
    %x = te_kernel.load %in at 0 strides 8, 1 {grouped} : !te_kernel.buffer<f32>
  }
}

// -----

te_kernel.kernel @tile_program_c6_transposed {
^bb0(%out: !te_kernel.buffer<f8E4M3FN>):
  te_kernel.tile_program affine_map<() -> (8)> by 8 groups 2 {
    %one = te_kernel.splat 1.0 : f32
    // expected-error @+1 {{must be `grouped`, or have a `group_stride`, in a tile program with groups}}
    te_kernel.store %one, %out at 0 pitch 16 transposed : !te_kernel.tile<uniform>, !te_kernel.buffer<f8E4M3FN>
  }
}

// -----

te_kernel.kernel @load_c1 {
^bb0(%in: !te_kernel.buffer<f32>, %sources: !te_kernel.buffer<i32>):
  te_kernel.tile_program affine_map<() -> (8)> by 8 {
    // expected-error @+1 {{gathers only with both sources and a row stride}}
    %x = te_kernel.load %in at 0 strides 0, 1 gather %sources <rows = affine_map<() -> (4)>, copies = 2> : !te_kernel.buffer<f32>
  }
}

// -----

te_kernel.kernel @load_c2 {
^bb0(%in: !te_kernel.buffer<f32>):
  te_kernel.tile_program affine_map<() -> (8)> by 8 groups 2 {
    // expected-error @+1 {{cannot have both a row stride and a group stride}}
    %x = te_kernel.load %in at 0 strides 8, 1 {group_stride = 1} : !te_kernel.buffer<f32>
  }
}

// -----

te_kernel.kernel @store_c2 {
^bb0(%out: !te_kernel.buffer<bf16>):
  te_kernel.tile_program affine_map<() -> (8)> by 8 groups 2 {
    %one = te_kernel.splat 1.0 : f32
    // expected-error @+1 {{fills only grouped FP8 that is not transposed}}
    te_kernel.store %one, %out at 0 pitch 8 {grouped, filled} : !te_kernel.tile<uniform>, !te_kernel.buffer<bf16>
  }
}
