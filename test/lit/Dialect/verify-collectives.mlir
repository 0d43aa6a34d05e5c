// RUN: te-opt %s -split-input-file -verify-diagnostics

func.func @ranks_c1(%a: tensor<4x8xf32>) {
  // expected-error @+1 {{a group of ranks needs a name}}
  %r = te.fan_out %a over <"", 4>
      : (tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @ranks_c2(%a: tensor<4x8xf32>) {
  // expected-error @+1 {{the group "tp" has 0 ranks}}
  %r = te.fan_out %a over <"tp", 0>
      : (tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

!t = tensor<?x8xf32, #te.dims<n: 4>>
func.func @ranks_r1(%a: !t) {
  // expected-error @+1 {{ranks exchange only tensors of fixed sizes}}
  %r = te.all_reduce sum %a over <"tp", 4>
      : (!t) -> !t
  return
}

// -----

func.func @ranks_r2(%a: tensor<8xf32>) {
  // expected-error @+1 {{its results may go only to te.wait}}
  %r = te.all_reduce start sum %a over <"tp", 4> : (tensor<8xf32>) -> tensor<8xf32>
  %s = te.copy %r : (tensor<8xf32>) -> tensor<8xf32>
  return
}

// -----

func.func @ranks_r3(%a: tensor<6x8xf32>) {
  // expected-error @+1 {{its dimension 0 must be a multiple of the 4 ranks of "tp"}}
  %r = te.reduce_scatter %a over <"tp", 4>
      : (tensor<6x8xf32>) -> tensor<1x8xf32>
  return
}

// -----

!q = !te.quantized<tensor<4x32xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU, swizzled>
func.func @ranks_r4(%a: !q) {
  // expected-error @+1 {{scales that are not swizzled}}
  %r = te.all_to_all %a over <"tp", 4>
      : (!q) -> !q
  return
}

// -----

!q = !te.quantized<tensor<64x8xf8E4M3FN>, columnwise, 32x1xf8E8M0FNU>
func.func @ranks_r5(%a: !q) {
  // expected-error @+1 {{chunks of 16 rows, which cut blocks of 32}}
  %r = te.all_to_all %a over <"tp", 4>
      : (!q) -> !q
  return
}

// -----

func.func @all_gather_c1(%a: tensor<4x8xf32>) {
  // expected-error @+1 {{must have that of a chunk of result}}
  %r = te.all_gather %a over <"tp", 4>
      : (tensor<4x8xf32>) -> tensor<8x8xf32>
  return
}

// -----

func.func @reduce_scatter_c1(%a: tensor<8x8xf32>) {
  // expected-error @+1 {{must have that of a chunk of input}}
  %r = te.reduce_scatter %a over <"tp", 4>
      : (tensor<8x8xf32>) -> tensor<2x8xbf16>
  return
}

// -----

func.func @all_reduce_c1(%a: tensor<8xf32>) {
  // expected-error @+1 {{must have that of input}}
  %r = te.all_reduce max %a over <"tp", 4>
      : (tensor<8xf32>) -> tensor<8xbf16>
  return
}

// -----

func.func @all_to_all_c1(%a: tensor<4x8xf32>) {
  // expected-error @+1 {{must have that of input}}
  %r = te.all_to_all %a over <"tp", 4>
      : (tensor<4x8xf32>) -> tensor<8x4xf32>
  return
}

// -----

func.func @all_to_all_c2(%a: tensor<6xi32>) {
  // expected-error @+1 {{must be a multiple of the 4 ranks}}
  %r = te.all_to_all %a over <"tp", 4>
      : (tensor<6xi32>) -> tensor<6xi32>
  return
}

// -----

func.func @ring_exchange_c1(%a: tensor<8xf32>) {
  // expected-error @+1 {{has 1 inputs, 2 shifts and 1 results}}
  %r = te.ring_exchange %a shifts [1, 2] over <"tp", 4>
      : (tensor<8xf32>) -> tensor<8xf32>
  return
}

// -----

func.func @ring_exchange_c2(%a: tensor<8xf32>) {
  // expected-error @+1 {{must have that of input}}
  %r = te.ring_exchange %a shifts [1] over <"tp", 4>
      : (tensor<8xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @wait_c1(%a: tensor<8xf32>) {
  // expected-error @+1 {{no result of a collective with `start`}}
  %r = te.wait %a
      : (tensor<8xf32>) -> tensor<8xf32>
  return
}

// -----

func.func @wait_c2(%a: tensor<8xf32>) {
  %r = te.all_reduce start sum %a over <"tp", 4> : (tensor<8xf32>) -> tensor<8xf32>
  // expected-error @+1 {{must have that of input}}
  %s = te.wait %r : (tensor<8xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @fan_out_c1(%a: tensor<8xf32>) {
  // expected-error @+1 {{must have that of input}}
  %r = te.fan_out %a over <"tp", 4>
      : (tensor<8xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @chunk_c1(%a: tensor<8x8xf32>) {
  // expected-error @+1 {{must have that of a chunk of input}}
  %r = te.chunk %a shift 1 over <"tp", 4>
      : (tensor<8x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

!q = !te.quantized<tensor<8x8xf8E4M3FN>, columnwise>
func.func @chunk_c2(%a: !q) {
  // expected-error @+1 {{cuts a columnwise tensor along its direction}}
  %r = te.chunk %a over <"tp", 4>
      : (!q) -> !te.quantized<tensor<2x8xf8E4M3FN>, columnwise>
  return
}

// -----

func.func @assemble_c1(%a: tensor<2x8xf32>) {
  // expected-error @+1 {{needs one for each of the 4 ranks}}
  %r = te.assemble %a over <"tp", 4>
      : (tensor<2x8xf32>) -> tensor<8x8xf32>
  return
}

// -----

func.func @assemble_c2(%a: tensor<2x8xf32>, %b: tensor<3x8xf32>) {
  // expected-error @+1 {{must have that of a chunk of result}}
  %r = te.assemble %a, %b over <"tp", 2> : (tensor<2x8xf32>, tensor<3x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @split_seed_c1(%a: tensor<4xi64>) {
  // expected-error @+1 {{must have a seed and an offset}}
  %r = te.split_seed %a
      : (tensor<4xi64>) -> tensor<8xi64>
  return
}

// -----

func.func @split_seed_c2(%a: tensor<2xi64>) {
  // expected-error @+1 {{needs two for each seed}}
  %r = te.split_seed %a
      : (tensor<2xi64>) -> tensor<7xi64>
  return
}

// -----

func.func @plan_sending_c1(%a: tensor<4xi32>) {
  // expected-error @+1 {{an index must be below 2^31}}
  %r:4 = te.plan_sending %a : (tensor<4xi32>)
      -> (tensor<2x1073741824xi32>, tensor<8xi32>, tensor<4xi32>, tensor<1xi64>)
  return
}

// -----

func.func @plan_sending_c2(%a: tensor<5xi32>) {
  // expected-error @+1 {{equally many experts for each of 2 ranks}}
  %r:4 = te.plan_sending %a : (tensor<5xi32>)
      -> (tensor<2x4xi32>, tensor<8xi32>, tensor<5xi32>, tensor<1xi64>)
  return
}

// -----

func.func @plan_sending_c3(%a: tensor<4xi32>) {
  // expected-error @+1 {{kept has shape [2]}}
  %r:4 = te.plan_sending %a : (tensor<4xi32>)
      -> (tensor<2x4xi32>, tensor<8xi32>, tensor<2xi32>, tensor<1xi64>)
  return
}

// -----

func.func @plan_receiving_c1(%a: tensor<4xi32>) {
  // expected-error @+1 {{an index must be below 2^31}}
  %r:3 = te.plan_receiving %a : (tensor<4xi32>)
      -> (tensor<2x1073741824xi32>, tensor<2x4xi32>, tensor<2xi32>)
  return
}

// -----

func.func @plan_receiving_c2(%a: tensor<4xi32>) {
  // expected-error @+1 {{places has shape [8]}}
  %r:3 = te.plan_receiving %a : (tensor<4xi32>)
      -> (tensor<2x4xi32>, tensor<8xi32>, tensor<2xi32>)
  return
}

// -----

func.func @plan_receiving_c3(%a: tensor<6xi32>) {
  // expected-error @+1 {{an element for each rank and expert}}
  %r:3 = te.plan_receiving %a : (tensor<6xi32>)
      -> (tensor<2x4xi32>, tensor<2x4xi32>, tensor<2xi32>)
  return
}

// -----

func.func @select_rows_c1(%a: tensor<4x8xf32>, %b: tensor<6xi32>, %c: tensor<4xi32>) {
  // expected-error @+1 {{a row of input for each element of sources}}
  %r = te.select_rows %a, %b, %c
      : (tensor<4x8xf32>, tensor<6xi32>, tensor<4xi32>) -> tensor<5x8xf32>
  return
}

// -----

func.func @select_rows_c2(%a: tensor<4x8xf32>, %b: tensor<6xi32>, %c: tensor<3xi32>) {
  // expected-error @+1 {{an element for each row of input}}
  %r = te.select_rows %a, %b, %c
      : (tensor<4x8xf32>, tensor<6xi32>, tensor<3xi32>) -> tensor<6x8xf32>
  return
}

// -----

// expected-error @+1 {{that is a list of #te.split}}
func.func @split_list(%a: tensor<4x8xf32> {
    te.sharding = #te.split<axis 0 over <"tp", 4>>}) {
  return
}

// -----

// expected-error @+1 {{axis 2, which is no fixed dimension of [4, 8]}}
func.func @split_c1(%a: tensor<4x8xf32> {
    te.sharding = [#te.split<axis 2 over <"tp", 4>>]}) {
  return
}

// -----

// expected-error @+1 {{add up to the 8 elements}}
func.func @split_c2(%a: tensor<4x8xf32> {
    te.sharding = [#te.split<axis 1 over <"tp", 4> parts [4, 2]>]}) {
  return
}

// -----

// expected-error @+1 {{is split over "tp" twice}}
func.func @split_c3(%a: tensor<4x8xf32> {
    te.sharding = [#te.split<axis 0 over <"tp", 4>>, #te.split<axis 1 over <"tp", 4>>]}) {
  return
}

// -----

func.func @all_to_all_v_c2(%a: tensor<8xbf16>, %n: tensor<2xi32>) {
  // expected-error @+1 {{must have rows}}
  %r = te.all_to_all_v %a counts %n, %n over <"ep", 2>
      : (tensor<8xbf16>, tensor<2xi32>, tensor<2xi32>) -> tensor<8xbf16>
  return
}

// -----

func.func @all_to_all_v_c3(%a: tensor<8x4xbf16>, %n: tensor<3xi32>) {
  // expected-error @+1 {{equally many counts for each of 2 ranks}}
  %r = te.all_to_all_v %a counts %n, %n over <"ep", 2>
      : (tensor<8x4xbf16>, tensor<3xi32>, tensor<3xi32>) -> tensor<8x4xbf16>
  return
}

// -----

func.func @ring_attention_c8(%q: tensor<1x4x8xf32>, %k: tensor<1x3x8xf32>) {
  // expected-error @+1 {{must have two equal runs}}
  %r:2 = te.ring_attention %q, %k, %k <heads = 1, kv_heads = 1> over <"cp", 2>
      : (tensor<1x4x8xf32>, tensor<1x3x8xf32>, tensor<1x3x8xf32>) -> (tensor<1x4x8xf32>, tensor<1x1x4xf32>)
  return
}

// -----

func.func @ring_attention_c9(%q: tensor<1x4x8xf32>, %k: tensor<1x6x8xf32>) {
  // expected-error @+1 {{must have one length}}
  %r:2 = te.ring_attention %q, %k, %k <heads = 1, kv_heads = 1, causal = true> over <"cp", 2>
      : (tensor<1x4x8xf32>, tensor<1x6x8xf32>, tensor<1x6x8xf32>) -> (tensor<1x4x8xf32>, tensor<1x1x4xf32>)
  return
}

// -----

func.func @ring_attention_c10(%q: tensor<1x4x8xf32>, %k: tensor<1x4x8xf32>) {
  // expected-error @+1 {{needs a causal mask and `gathers`}}
  %r:2 = te.ring_attention %q, %k, %k <heads = 1, kv_heads = 1, causal = true, window_left = 2> over <"cp", 2>
      : (tensor<1x4x8xf32>, tensor<1x4x8xf32>, tensor<1x4x8xf32>) -> (tensor<1x4x8xf32>, tensor<1x1x4xf32>)
  return
}

// -----

func.func @ring_attention_c11(%q: tensor<1x4x8xf32>, %k: tensor<1x4x8xf32>) {
  // expected-error @+1 {{needs offsets and a batch of one}}
  %r:2 = te.ring_attention %q, %k, %k <heads = 1, kv_heads = 1> over <"cp", 2> {cuts_batch}
      : (tensor<1x4x8xf32>, tensor<1x4x8xf32>, tensor<1x4x8xf32>) -> (tensor<1x4x8xf32>, tensor<1x1x4xf32>)
  return
}

// -----

func.func @plan_ring_step_c2(%rank: tensor<i32>) {
  // expected-error @+1 {{has no step 2 with a size of 2}}
  %r:5 = te.plan_ring_step %rank {size = 2, step = 2, key_rows = 4} : (tensor<i32>)
      -> (tensor<2xi32>, tensor<2xi32>, tensor<2xi32>, tensor<2xi32>, tensor<1x4x1xf32>)
  return
}

// -----

func.func @plan_ring_step_c4(%rank: tensor<i32>) {
  // expected-error @+1 {{two elements for each sequence}}
  %r:5 = te.plan_ring_step %rank {size = 2, step = 1, key_rows = 4} : (tensor<i32>)
      -> (tensor<1xi32>, tensor<1xi32>, tensor<1xi32>, tensor<1xi32>, tensor<1x4x1xf32>)
  return
}

// -----

func.func @order_runs_c1() {
  // expected-error @+1 {{must give [batch, N * rows] and [N * batch, rows]}}
  %r:2 = te.order_runs : () -> (tensor<1x8xi32>, tensor<3x4xi32>)
  return
}
