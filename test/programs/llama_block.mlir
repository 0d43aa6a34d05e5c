// A Llama block: width 128, four query heads of 32 on two key and value heads, MLP of 192.

#tokens = #te.dims<batch: 2, seq: 24>
!hidden = tensor<?x?x128xbf16, #tokens>
!kv = tensor<?x?x64xbf16, #tokens>
!qkv = tensor<?x?x256xbf16, #tokens>
!gate_up = tensor<?x?x384xbf16, #tokens>
!inner = tensor<?x?x192xbf16, #tokens>
!positions = tensor<?x?xi32, #tokens>
!gamma = tensor<128xbf16>
#parameter = #te.role<parameter>

func.func @forward(
    %x: !hidden {te.name = "x"},
    %positions: !positions {te.name = "positions"},
    %gamma1: !gamma {te.name = "input_layernorm.weight", te.role = #parameter},
    %w_q: tensor<128x128xbf16> {te.name = "self_attn.q_proj.weight", te.role = #parameter},
    %w_k: tensor<64x128xbf16> {te.name = "self_attn.k_proj.weight", te.role = #parameter},
    %w_v: tensor<64x128xbf16> {te.name = "self_attn.v_proj.weight", te.role = #parameter},
    %w_o: tensor<128x128xbf16> {te.name = "self_attn.o_proj.weight", te.role = #parameter},
    %gamma2: !gamma {te.name = "post_attention_layernorm.weight", te.role = #parameter},
    %w_gate: tensor<192x128xbf16> {te.name = "mlp.gate_proj.weight", te.role = #parameter},
    %w_up: tensor<192x128xbf16> {te.name = "mlp.up_proj.weight", te.role = #parameter},
    %w_down: tensor<128x192xbf16> {te.name = "mlp.down_proj.weight", te.role = #parameter})
    -> (!hidden {te.name = "y"}) {
  %normed1 = te.norm rms %x, %gamma1 : (!hidden, !gamma) -> !hidden
  %w_qkv = te.concat %w_q, %w_k, %w_v axis 0
      : (tensor<128x128xbf16>, tensor<64x128xbf16>, tensor<64x128xbf16>) -> tensor<256x128xbf16>
  %qkv = te.dense %normed1, %w_qkv contract [2] x [1] {layer = "self_attn.qkv_proj"}
      : (!hidden, tensor<256x128xbf16>) -> !qkv
  %q = te.slice %qkv axis 2 from 0 : (!qkv) -> !hidden
  %k = te.slice %qkv axis 2 from 128 : (!qkv) -> !kv
  %v = te.slice %qkv axis 2 from 192 : (!qkv) -> !kv
  %q_turned = te.rope %q, %positions {head_dim = 32} : (!hidden, !positions) -> !hidden
  %k_turned = te.rope %k, %positions {head_dim = 32} : (!kv, !positions) -> !kv
  %context, %log_sum_exp = te.attention %q_turned, %k_turned, %v
      <heads = 4, kv_heads = 2, causal = true>
      : (!hidden, !kv, !kv) -> (!hidden, tensor<?x4x?xf32, #tokens>)
  %attended = te.dense %context, %w_o contract [2] x [1] {layer = "self_attn.o_proj"}
      : (!hidden, tensor<128x128xbf16>) -> !hidden
  %residual = te.add %x, %attended : (!hidden, !hidden) -> !hidden

  %normed2 = te.norm rms %residual, %gamma2 : (!hidden, !gamma) -> !hidden
  %w_gate_up = te.concat %w_gate, %w_up axis 0
      : (tensor<192x128xbf16>, tensor<192x128xbf16>) -> tensor<384x128xbf16>
  %gate_up = te.dense %normed2, %w_gate_up contract [2] x [1] {layer = "mlp.gate_up_proj"}
      : (!hidden, tensor<384x128xbf16>) -> !gate_up
  %active = te.activation swiglu %gate_up : (!gate_up) -> !inner
  %down = te.dense %active, %w_down contract [2] x [1] {layer = "mlp.down_proj"}
      : (!inner, tensor<128x192xbf16>) -> !hidden
  %y = te.add %residual, %down : (!hidden, !hidden) -> !hidden
  return %y : !hidden
}
