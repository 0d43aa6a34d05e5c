// A GPT-2 block: width 64, two heads of 32, MLP of 256, with dropout on both residual branches.
// Weights are stored as [in, out].

#tokens = #te.dims<batch: 2, seq: 24>
!hidden = tensor<?x?x64xbf16, #tokens>
!qkv = tensor<?x?x192xbf16, #tokens>
!inner = tensor<?x?x256xbf16, #tokens>
!row = tensor<64xbf16>
!seed = tensor<2xi64>
#parameter = #te.role<parameter>

func.func @forward(
    %x: !hidden {te.name = "x"},
    %seed: !seed {te.name = "seed"},
    %gamma1: !row {te.name = "ln_1.weight", te.role = #parameter},
    %beta1: !row {te.name = "ln_1.bias", te.role = #parameter},
    %w_qkv: tensor<64x192xbf16> {te.name = "attn.c_attn.weight", te.role = #parameter},
    %b_qkv: tensor<192xbf16> {te.name = "attn.c_attn.bias", te.role = #parameter},
    %w_o: tensor<64x64xbf16> {te.name = "attn.c_proj.weight", te.role = #parameter},
    %b_o: !row {te.name = "attn.c_proj.bias", te.role = #parameter},
    %gamma2: !row {te.name = "ln_2.weight", te.role = #parameter},
    %beta2: !row {te.name = "ln_2.bias", te.role = #parameter},
    %w_up: tensor<64x256xbf16> {te.name = "mlp.c_fc.weight", te.role = #parameter},
    %b_up: tensor<256xbf16> {te.name = "mlp.c_fc.bias", te.role = #parameter},
    %w_down: tensor<256x64xbf16> {te.name = "mlp.c_proj.weight", te.role = #parameter},
    %b_down: !row {te.name = "mlp.c_proj.bias", te.role = #parameter})
    -> (!hidden {te.name = "y"}) {
  %normed1 = te.norm layer %x, %gamma1, %beta1 : (!hidden, !row, !row) -> !hidden
  %qkv = te.dense %normed1, %w_qkv, %b_qkv contract [2] x [0] {layer = "attn.c_attn"}
      : (!hidden, tensor<64x192xbf16>, tensor<192xbf16>) -> !qkv
  %q = te.slice %qkv axis 2 from 0 : (!qkv) -> !hidden
  %k = te.slice %qkv axis 2 from 64 : (!qkv) -> !hidden
  %v = te.slice %qkv axis 2 from 128 : (!qkv) -> !hidden
  %context, %log_sum_exp = te.attention %q, %k, %v <heads = 2, kv_heads = 2, causal = true>
      : (!hidden, !hidden, !hidden) -> (!hidden, tensor<?x2x?xf32, #tokens>)
  %attended = te.dense %context, %w_o, %b_o contract [2] x [0] {layer = "attn.c_proj"}
      : (!hidden, tensor<64x64xbf16>, !row) -> !hidden
  %branch1 = te.dropout %attended, %seed {rate = 0.1 : f32, stream = 1} : (!hidden, !seed) -> !hidden
  %residual = te.add %x, %branch1 : (!hidden, !hidden) -> !hidden

  %normed2 = te.norm layer %residual, %gamma2, %beta2 : (!hidden, !row, !row) -> !hidden
  %up = te.dense %normed2, %w_up, %b_up contract [2] x [0] {layer = "mlp.c_fc"}
      : (!hidden, tensor<64x256xbf16>, tensor<256xbf16>) -> !inner
  %active = te.activation gelu %up : (!inner) -> !inner
  %down = te.dense %active, %w_down, %b_down contract [2] x [0] {layer = "mlp.c_proj"}
      : (!inner, tensor<256x64xbf16>, !row) -> !hidden
  %branch2 = te.dropout %down, %seed {rate = 0.1 : f32, stream = 2} : (!hidden, !seed) -> !hidden
  %y = te.add %residual, %branch2 : (!hidden, !hidden) -> !hidden
  return %y : !hidden
}
