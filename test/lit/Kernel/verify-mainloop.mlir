// RUN: te-opt %s --split-input-file --verify-diagnostics

!matrix = !te_kernel.buffer<bf16>
te_kernel.kernel @mainloop_c1 {
^bb0(%a: !matrix, %b: !matrix, %counter: !te_kernel.buffer<i32>):
  // expected-error @+1 {{has no tile program that reads its product}}
  te_kernel.mainloop affine_map<() -> (128, 128, 64)> %a, %b scaling none to bf16
      tiling <columns = 128, stages = 4, cluster = 2, raster_group = 256, threads = 128, registers = 128>
      counter %counter
      {offsets = array<i64: 0, 0>, pitches = affine_map<() -> (64, 64)>}
      : !matrix, !matrix, !te_kernel.buffer<i32>
  te_kernel.tile_program affine_map<() -> (128)> by 128
      schedule <tile_rows = 128, segment_columns = 128, segments_per_cta = 1, threads_per_row = 16,
                row_teams = 8, rows_per_thread = 1, prefetch = 1, occupancy = 1> {
    %one = te_kernel.splat 1.0 : f32
  }
}

// -----

!matrix = !te_kernel.buffer<bf16>
te_kernel.kernel @mainloop_c2 {
^bb0(%a: !matrix, %b: !matrix, %counter: !te_kernel.buffer<i32>):
  // expected-error @+1 {{an offset for each operand}}
  te_kernel.mainloop affine_map<() -> (128, 128, 64)> %a, %b scaling none to bf16
      tiling <columns = 128, stages = 4, cluster = 2, raster_group = 256, threads = 128, registers = 128>
      counter %counter
      {offsets = array<i64: 0>, pitches = affine_map<() -> (64, 64)>}
      : !matrix, !matrix, !te_kernel.buffer<i32>
  te_kernel.tile_program affine_map<() -> (128)> by 128
      schedule <tile_rows = 128, segment_columns = 128, segments_per_cta = 1, threads_per_row = 16,
                row_teams = 8, rows_per_thread = 1, prefetch = 1, occupancy = 1> {
    %p = te_kernel.accumulator from 0 : <full>
  }
}

// -----

!matrix = !te_kernel.buffer<bf16>
te_kernel.kernel @mainloop_c2_groups {
^bb0(%a: !matrix, %b: !matrix, %counter: !te_kernel.buffer<i32>):
  // expected-error @+1 {{needs a table if and only if it has a grouping}}
  te_kernel.mainloop affine_map<() -> (128, 128, 64)> %a, %b scaling none to bf16
      tiling <columns = 128, stages = 4, cluster = 2, raster_group = 256, threads = 128, registers = 128>
      counter %counter
      {groups = 2, offsets = array<i64: 0, 0>, pitches = affine_map<() -> (64, 64)>}
      : !matrix, !matrix, !te_kernel.buffer<i32>
}

// -----

!matrix = !te_kernel.buffer<bf16>
te_kernel.kernel @mainloop_c4_groups {
^bb0(%a: !matrix, %b: !matrix, %counter: !te_kernel.buffer<i32>):
  te_kernel.mainloop affine_map<() -> (128, 128, 64)> %a, %b scaling none to bf16
      tiling <columns = 128, stages = 4, cluster = 2, raster_group = 256, threads = 128, registers = 128>
      counter %counter
      {offsets = array<i64: 0, 0>, pitches = affine_map<() -> (64, 64)>}
      : !matrix, !matrix, !te_kernel.buffer<i32>
  // expected-error @+1 {{needs the product's groups}}
  te_kernel.tile_program affine_map<() -> (128)> by 128 groups 2
      schedule <tile_rows = 128, segment_columns = 128, segments_per_cta = 1, threads_per_row = 16,
                row_teams = 8, rows_per_thread = 1, prefetch = 1, occupancy = 1> {
    %p = te_kernel.accumulator from 0 : <full>
  }
}

// -----

!matrix = !te_kernel.buffer<bf16>
te_kernel.kernel @mainloop_c3 {
^bb0(%a: !matrix, %b: !matrix, %counter: !te_kernel.buffer<i32>):
  // expected-error @+1 {{needs aligned}}
  te_kernel.mainloop affine_map<() -> (128, 128, 64)> %a, %b scaling none to bf16
      tiling <columns = 128, stages = 4, cluster = 2, raster_group = 256, threads = 128, registers = 128>
      counter %counter
      {offsets = array<i64: 0, 0>, pitches = affine_map<() -> (68, 64)>}
      : !matrix, !matrix, !te_kernel.buffer<i32>
  te_kernel.tile_program affine_map<() -> (128)> by 128
      schedule <tile_rows = 128, segment_columns = 128, segments_per_cta = 1, threads_per_row = 16,
                row_teams = 8, rows_per_thread = 1, prefetch = 1, occupancy = 1> {
    %p = te_kernel.accumulator from 0 : <full>
  }
}

// -----

!matrix = !te_kernel.buffer<bf16>
te_kernel.kernel @mainloop_c4 {
^bb0(%a: !matrix, %b: !matrix, %counter: !te_kernel.buffer<i32>):
  te_kernel.mainloop affine_map<() -> (128, 128, 64)> %a, %b scaling none to bf16
      tiling <columns = 128, stages = 4, cluster = 2, raster_group = 256, threads = 128, registers = 128>
      counter %counter
      {offsets = array<i64: 0, 0>, pitches = affine_map<() -> (64, 64)>}
      : !matrix, !matrix, !te_kernel.buffer<i32>
  // expected-error @+1 {{needs CTAs that divide a tile}}
  te_kernel.tile_program affine_map<() -> (128)> by 128
      schedule <tile_rows = 48, segment_columns = 128, segments_per_cta = 1, threads_per_row = 16,
                row_teams = 8, rows_per_thread = 1, prefetch = 1, occupancy = 1> {
    %p = te_kernel.accumulator from 0 : <full>
  }
}

// -----

te_kernel.kernel @accumulator_c1 {
  te_kernel.tile_program affine_map<() -> (8)> by 8 {
    // expected-error @+1 {{in a kernel that starts with a te_kernel.mainloop}}
    %p = te_kernel.accumulator from 0 : <full>
  }
}

// -----

// expected-error @+1 {{a tiling has 128 or 256 columns}}
#tiling = #te_kernel.tiling<columns = 64, stages = 4, cluster = 2, raster_group = 256, threads = 128, registers = 128>

// -----

!matrix = !te_kernel.buffer<bf16>
te_kernel.kernel @mainloop_c5 {
^bb0(%a: !matrix, %b: !matrix):
  // expected-error @+1 {{needs 128 columns, no cluster}}
  te_kernel.mainloop affine_map<() -> (128, 128, 64)> %a, %b scaling none to bf16
      tiling <columns = 256, stages = 3, cluster = 1, raster_group = 256, threads = 128>
      {mma_sync, offsets = array<i64: 0, 0>, pitches = affine_map<() -> (64, 64)>}
      : !matrix, !matrix
  te_kernel.tile_program affine_map<() -> (128)> by 128
      schedule <tile_rows = 128, segment_columns = 128, segments_per_cta = 1, threads_per_row = 16,
                row_teams = 8, rows_per_thread = 1, prefetch = 1, occupancy = 1> {
    %product = te_kernel.accumulator from 0 : <full>
  }
}
