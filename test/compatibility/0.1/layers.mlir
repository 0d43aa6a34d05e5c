// Each layer op, with its settings away from their defaults.

#tokens = #te.dims<batch: 2, seq: 8>
!x = tensor<?x?x16xbf16, #tokens>
!half = tensor<?x?x8xbf16, #tokens>
!positions = tensor<?x?xi32, #tokens>
!lengths = tensor<?xi32, #te.dims<batch: 2>>
!lse = tensor<?x2x?xf32, #tokens>
!v = tensor<16xbf16>
!w = tensor<16x16xbf16>
!seed = tensor<2xi64>

func.func @forward(
    %x: !x {te.name = "x"}, %positions: !positions {te.name = "positions"},
    %lengths: !lengths {te.name = "lengths"}, %seed: !seed {te.name = "seed"},
    %gamma: !v {te.name = "gamma", te.role = #te.role<parameter>},
    %beta: !v {te.name = "beta", te.role = #te.role<parameter>, te.frozen},
    %w: !w {te.name = "w", te.role = #te.role<parameter>})
    -> (!x {te.name = "layer_norm"},
        !x {te.name = "rms_norm"},
        !x {te.name = "rope"},
        !x {te.name = "inverse_rope"},
        !x {te.name = "dropout"},
        !x {te.name = "biased"},
        !x {te.name = "gelu"},
        !half {te.name = "geglu"},
        !x {te.name = "erf_gelu"},
        !half {te.name = "erf_geglu"},
        !x {te.name = "qgelu"},
        !half {te.name = "qgeglu"},
        !x {te.name = "silu"},
        !half {te.name = "swiglu"},
        !x {te.name = "relu"},
        !half {te.name = "reglu"},
        !x {te.name = "srelu"},
        !half {te.name = "sreglu"},
        !half {te.name = "glu"},
        !half {te.name = "clamped_swiglu"},
        !half {te.name = "situ_glu"},
        !x {te.name = "mish"},
        !half {te.name = "mish_glu"},
        !half {te.name = "own_parameters"},
        !x {te.name = "dense0"},
        !x {te.name = "dense1"},
        !x {te.name = "dense2"},
        !x {te.name = "dense3"},
        !x {te.name = "dense4"},
        !x {te.name = "dense5"},
        !x {te.name = "dense6"},
        !x {te.name = "dense7"},
        !x {te.name = "attention"}) {
  %layer_norm = te.norm layer %x, %gamma, %beta {zero_centered, epsilon = 0.5 : f32} : (!x, !v, !v) -> !x
  %rms_norm = te.norm rms %x, %gamma : (!x, !v) -> !x
  %rope = te.rope %x, %positions {head_dim = 8, rotary_dim = 4, base = 100.0, interleaved} : (!x, !positions) -> !x
  %inverse_rope = te.rope %x, %positions {head_dim = 4, frequencies = array<f32: 0.5, 0.25>, inverse} : (!x, !positions) -> !x
  %dropout = te.dropout %x, %seed {rate = 0.25 : f32, stream = 7} : (!x, !seed) -> !x
  %biased = te.add %x, %gamma : (!x, !v) -> !x
  %gelu = te.activation gelu %x : (!x) -> !x
  %geglu = te.activation geglu %x : (!x) -> !half
  %erf_gelu = te.activation erf_gelu %x : (!x) -> !x
  %erf_geglu = te.activation erf_geglu %x : (!x) -> !half
  %qgelu = te.activation qgelu %x : (!x) -> !x
  %qgeglu = te.activation qgeglu %x : (!x) -> !half
  %silu = te.activation silu %x : (!x) -> !x
  %swiglu = te.activation swiglu %x : (!x) -> !half
  %relu = te.activation relu %x : (!x) -> !x
  %reglu = te.activation reglu %x : (!x) -> !half
  %srelu = te.activation srelu %x : (!x) -> !x
  %sreglu = te.activation sreglu %x : (!x) -> !half
  %glu = te.activation glu %x : (!x) -> !half
  %clamped_swiglu = te.activation clamped_swiglu %x : (!x) -> !half
  %situ_glu = te.activation situ_glu %x : (!x) -> !half
  %mish = te.activation mish %x : (!x) -> !x
  %mish_glu = te.activation mish_glu %x : (!x) -> !half
  %own_parameters = te.activation clamped_swiglu %x {parameters = array<f32: 0.5, 2.0, 0.25>} : (!x) -> !half
  %dense0 = te.dense %x, %w, %gamma contract [2] x [0] {layer = "dense0",
      recipe = #te.recipe<bf16>} : (!x, !w, !v) -> !x
  %dense1 = te.dense %x, %w, %gamma contract [2] x [1] {layer = "dense1",
      recipe = #te.recipe<delayed, format = e4m3, margin = 2, history = 4, algorithm = most_recent, fast_fprop = false, fast_dgrad = true, fast_wgrad = true>} : (!x, !w, !v) -> !x
  %dense2 = te.dense %x, %w, %gamma contract [2] x [0] {layer = "dense2",
      recipe = #te.recipe<current, format = hybrid, epsilon = 16.0, power_of_two = true, backward = high_precision>} : (!x, !w, !v) -> !x
  %dense3 = te.dense %x, %w, %gamma contract [2] x [1] {layer = "dense3",
      recipe = #te.recipe<current, input = <epsilon = 8.0>, weight = <power_of_two = true>, gradient = <epsilon = 8.0>>} : (!x, !w, !v) -> !x
  %dense4 = te.dense %x, %w, %gamma contract [2] x [0] {layer = "dense4",
      recipe = #te.recipe<block, square_weights = false, square_inputs = true, backward = dequantized>} : (!x, !w, !v) -> !x
  %dense5 = te.dense %x, %w, %gamma contract [2] x [1] {layer = "dense5",
      recipe = #te.recipe<block, square_weights = false, square_gradients = true, power_of_two = false>} : (!x, !w, !v) -> !x
  %dense6 = te.dense %x, %w, %gamma contract [2] x [0] {layer = "dense6",
      recipe = #te.recipe<mxfp8, square_weights = true, backward = quantized>} : (!x, !w, !v) -> !x
  %dense7 = te.dense %x, %w, %gamma contract [2] x [1] {layer = "dense7",
      recipe = #te.recipe<nvfp4, hadamard = false, stochastic_rounding = false>} : (!x, !w, !v) -> !x
  %attention, %lse = te.attention %x, %swiglu, %geglu lengths %lengths, %lengths seed %seed
      <heads = 2, kv_heads = 1, bottom_right = true, window_left = 3, window_right = 1, scale = 0.5, dropout = 0.25>
      : (!x, !half, !half, !lengths, !lengths, !seed) -> (!x, !lse)
  return %layer_norm, %rms_norm, %rope, %inverse_rope, %dropout, %biased, %gelu, %geglu, %erf_gelu, %erf_geglu, %qgelu, %qgeglu, %silu, %swiglu, %relu, %reglu, %srelu, %sreglu, %glu, %clamped_swiglu, %situ_glu, %mish, %mish_glu, %own_parameters, %dense0, %dense1, %dense2, %dense3, %dense4, %dense5, %dense6, %dense7, %attention
      : !x, !x, !x, !x, !x, !x, !x, !half, !x, !half, !x, !half, !x, !half, !x, !half, !x, !half, !half, !half, !half, !x, !half, !half, !x, !x, !x, !x, !x, !x, !x, !x, !x
}
