// RUN: te-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{needs a name that is a C identifier}}
te_kernel.kernel @"kernel.c1" {
  te_kernel.tile_program affine_map<() -> (8)> by 8 {}
}

// -----

te_kernel.kernel @tile_program_c1 {
  // expected-error @+1 {{cannot cut 100 columns into segments of 64}}
  te_kernel.tile_program affine_map<() -> (8)> by 100 segment 64 {}
}

// -----

te_kernel.kernel @tile_program_c2 {
  te_kernel.tile_program affine_map<() -> (8)> by 8 {
    %one = te_kernel.splat 1.0 : f32
    // expected-error @+1 {{needs a tile program with segments}}
    %sum = te_kernel.row_reduce sum %one : !te_kernel.tile<uniform>
  }
}

// -----

te_kernel.kernel @tile_program_c3 {
^bb0(%out: !te_kernel.buffer<f32>):
  te_kernel.tile_program affine_map<() -> (64)> by 8
      schedule <tile_rows = 32, segment_columns = 8, segments_per_cta = 1, threads_per_row = 1,
                row_teams = 32, rows_per_thread = 1, prefetch = 0, occupancy = 1> {
    %one = te_kernel.splat 1.0 : f32
    // expected-error @+1 {{spans several CTAs, so it must be partial}}
    te_kernel.column_reduce sum %one, %out at 0 period 8 : !te_kernel.tile<uniform>, !te_kernel.buffer<f32>
  }
}

// -----

te_kernel.kernel @tile_program_c4 {
  te_kernel.tile_program affine_map<() -> (64)> by 256
      schedule <tile_rows = 32, segment_columns = 64, segments_per_cta = 1, threads_per_row = 8,
                row_teams = 4, rows_per_thread = 1, prefetch = 0, occupancy = 1> {
    %one = te_kernel.splat 1.0 : f32
    // expected-error @+1 {{has blocks that the schedule cuts}}
    %max = te_kernel.block_amax %one over 1 by 128 : !te_kernel.tile<uniform>
  }
}

// -----

te_kernel.kernel @compute_c1 {
  te_kernel.tile_program affine_map<() -> (8)> by 8 {
    %one = te_kernel.splat 1.0 : f32
    // expected-error @+1 {{add takes 2 inputs, not 1}}
    %sum = te_kernel.compute add %one : !te_kernel.tile<uniform>
  }
}

// -----

te_kernel.kernel @table_c1 {
  te_kernel.tile_program affine_map<() -> (8)> by 8 segment 8 {
    // expected-error @+1 {{has 2 values for a period of 8}}
    %table = te_kernel.table [1.0, 2.0] <first = 0, repeat = 1, period = 8>
  }
}

// -----

te_kernel.kernel @rotate_half_c1 {
  te_kernel.tile_program affine_map<() -> (8)> by 8 segment 8 {
    %one = te_kernel.splat 1.0 : f32
    // expected-error @+1 {{needs a span of whole pairs that fits in the segment}}
    %turned = te_kernel.rotate_half %one distance 3 span 8 : !te_kernel.tile<uniform>
  }
}

// -----

te_kernel.kernel @store_c1 {
^bb0(%out: !te_kernel.buffer<bf16>):
  te_kernel.tile_program affine_map<() -> (8)> by 8 {
    %one = te_kernel.splat 1.0 : f32
    // expected-error @+1 {{transposes only FP8}}
    te_kernel.store %one, %out at 0 pitch 16 transposed : !te_kernel.tile<uniform>, !te_kernel.buffer<bf16>
  }
}

// -----

te_kernel.kernel @transposed_c1 {
^bb0(%in: !te_kernel.buffer<f32>):
  te_kernel.tile_program affine_map<() -> (8)> by 8 {
    %x = te_kernel.load %in at 0 strides 8, 1 : !te_kernel.buffer<f32>
    te_kernel.transposed %x as f32 : !te_kernel.tile<full> {
    ^bb0(%t: !te_kernel.tile<full>):
      // expected-error @+1 {{uses a tile from outside the transposed body that is not uniform}}
      %sum = te_kernel.compute add %t, %x : !te_kernel.tile<full>, !te_kernel.tile<full>
    }
  }
}

// -----

te_kernel.kernel @callee {
^bb0(%in: !te_kernel.buffer<f32>):
  te_kernel.tile_program affine_map<() -> (8)> by 8 {}
}

func.func @call_c3(%x: tensor<8x8xbf16>) {
  // expected-error @+1 {{which @callee does not take}}
  te_kernel.call @callee(%x) {tied = array<i64>, zeroed = array<i64>, fused = []} : (tensor<8x8xbf16>) -> ()
  return
}

// -----

func.func @call_c1(%x: tensor<8xf32>) {
  // expected-error @+1 {{ties result 0 to no input of its type}}
  %y = te_kernel.call @callee(%x) {tied = array<i64: 1>, zeroed = array<i64>, fused = []} : (tensor<8xf32>) -> tensor<8xf32>
  return
}

// -----

func.func @call_c2(%x: tensor<8xf32>) {
  // expected-error @+1 {{zeroes 0, which is no untied result}}
  %y = te_kernel.call @callee(%x) {tied = array<i64: 0>, zeroed = array<i64: 0>, fused = []} : (tensor<8xf32>) -> tensor<8xf32>
  return
}

// -----

// expected-error @+1 {{has no tile program}}
te_kernel.kernel @kernel_c2 {
^bb0:
}

// -----

te_kernel.kernel @device_call_c1 {
^bb0(%buffer: !te_kernel.buffer<f32>):
  // expected-error @+1 {{needs a callee that is a C identifier}}
  te_kernel.device_call "a b" [](%buffer)
      {header = "core/clear.cuh", sizes = affine_map<() -> ()>, ctas = affine_map<() -> (1)>, threads = 32,
       bytes = 0} : !te_kernel.buffer<f32>
}

// -----

te_kernel.kernel @device_call_c1_header {
^bb0(%buffer: !te_kernel.buffer<f32>):
  // expected-error @+1 {{a header FOLDER/NAME.cuh}}
  te_kernel.device_call "clear" [](%buffer)
      {header = "clear", sizes = affine_map<() -> ()>, ctas = affine_map<() -> (1)>, threads = 32,
       bytes = 0} : !te_kernel.buffer<f32>
}

// -----

te_kernel.kernel @device_call_c2 {
^bb0(%buffer: !te_kernel.buffer<f32>):
  // expected-error @+1 {{as a template parameter}}
  te_kernel.device_call "clear" ["text"](%buffer)
      {header = "core/clear.cuh", sizes = affine_map<() -> ()>, ctas = affine_map<() -> (1)>, threads = 32,
       bytes = 0} : !te_kernel.buffer<f32>
}

// -----

te_kernel.kernel @block_amax_c1 {
^bb0(%buffer: !te_kernel.buffer<f32>):
  te_kernel.tile_program affine_map<() -> (8)> by 8 {
    %x = te_kernel.load %buffer at 0 strides 8, 1 : !te_kernel.buffer<f32>
    // expected-error @+1 {{needs blocks whose sizes are powers of two}}
    %max = te_kernel.block_amax %x over 1 by 24 : !te_kernel.tile<full>
  }
}

// -----

te_kernel.kernel @store_scalar_c1 {
^bb0(%buffer: !te_kernel.buffer<f32>):
  te_kernel.tile_program affine_map<() -> (8)> by 8 {
    %x = te_kernel.load %buffer at 0 strides 8, 1 : !te_kernel.buffer<f32>
    // expected-error @+1 {{needs a uniform value}}
    te_kernel.store_scalar %x, %buffer : !te_kernel.tile<full>, !te_kernel.buffer<f32>
  }
}

// -----

te_kernel.kernel @random_c1 {
^bb0(%seed: !te_kernel.buffer<i64>):
  te_kernel.tile_program affine_map<() -> (8)> by 8 {
    // expected-error @+1 {{must be marked `transposed` in a transposed body, and only there}}
    %bits = te_kernel.random %seed stream 0 from 0, 0 {transposed} : !te_kernel.buffer<i64>
  }
}

// -----

te_kernel.kernel @transposed_c2 {
^bb0(%buffer: !te_kernel.buffer<f32>):
  te_kernel.tile_program affine_map<() -> (8)> by 8 {
    %x = te_kernel.load %buffer at 0 strides 8, 1 : !te_kernel.buffer<f32>
    te_kernel.transposed %x as f32 : !te_kernel.tile<full> {
    ^bb0(%t: !te_kernel.tile<full>):
      // expected-error @+1 {{transposed body}}
      te_kernel.column_reduce sum %t, %buffer at 0 period 8 : !te_kernel.tile<full>, !te_kernel.buffer<f32>
    }
  }
}
