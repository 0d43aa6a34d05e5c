!t0 = tensor<?x?x32xbf16, #te.dims<batch: 2, seq: 8>>
!t1 = tensor<?x?xi32, #te.dims<batch: 2, seq: 8>>
!t2 = tensor<32xbf16>
!t3 = tensor<32x32xbf16>
!t4 = tensor<8xbf16>
!t5 = tensor<?x?x2xbf16, #te.dims<batch: 2, seq: 8>>
!t6 = tensor<?x?x96xbf16, #te.dims<batch: 2, seq: 8>>
!t7 = tensor<?x?x2xi32, #te.dims<batch: 2, seq: 8>>
!t8 = tensor<2xi32>
!t9 = tensor<?x?x2x32xbf16, #te.dims<batch: 2, seq: 8>>
module {
  func.func @forward(%arg0: !t0 {te.name = "x", te.role = #te.role<input>}, %arg1: !t1 {te.name = "positions", te.role = #te.role<input>}, %arg2: !t2 {te.name = "input_layernorm.weight", te.role = #te.role<parameter>}, %arg3: !t3 {te.name = "self_attn.q_proj.weight", te.role = #te.role<parameter>}, %arg4: !t3 {te.name = "self_attn.k_proj.weight", te.role = #te.role<parameter>}, %arg5: !t3 {te.name = "self_attn.v_proj.weight", te.role = #te.role<parameter>}, %arg6: !t4 {te.name = "self_attn.q_norm.weight", te.role = #te.role<parameter>}, %arg7: !t4 {te.name = "self_attn.k_norm.weight", te.role = #te.role<parameter>}, %arg8: !t3 {te.name = "self_attn.o_proj.weight", te.role = #te.role<parameter>}, %arg9: !t2 {te.name = "post_attention_layernorm.weight", te.role = #te.role<parameter>}, %arg10: tensor<2x32xbf16> {te.name = "mlp.gate.weight", te.role = #te.role<parameter>}, %arg11: tensor<2x64x32xbf16> {te.name = "mlp.experts.gate_up_proj", te.role = #te.role<parameter>}, %arg12: tensor<2x32x32xbf16> {te.name = "mlp.experts.down_proj", te.role = #te.role<parameter>}) -> (!t0 {te.name = "y", te.role = #te.role<output>}, !t5 {te.name = "router_logits", te.role = #te.role<output>}) {
    %0 = te.norm  rms %arg0, %arg2 {epsilon = 9.99999997E-7 : f32} : (!t0, !t2) -> !t0
    %1 = te.concat %arg3, %arg4, %arg5 axis 0 : (!t3, !t3, !t3) -> tensor<96x32xbf16>
    %2 = te.dense %0, %1 contract [2] x [1] {layer = "self_attn.qkv_proj"} : (!t0, tensor<96x32xbf16>) -> !t6
    %3 = te.slice %2 axis 2 from 0 : (!t6) -> !t0
    %4 = te.slice %2 axis 2 from 32 : (!t6) -> !t0
    %5 = te.slice %2 axis 2 from 64 : (!t6) -> !t0
    %6 = te.norm  rms %3, %arg6 {epsilon = 9.99999997E-7 : f32} : (!t0, !t4) -> !t0
    %7 = te.norm  rms %4, %arg7 {epsilon = 9.99999997E-7 : f32} : (!t0, !t4) -> !t0
    %8 = te.rope %6, %arg1 {base = 1.000000e+04 : f64, head_dim = 8 : i64} : (!t0, !t1) -> !t0
    %9 = te.rope %7, %arg1 {base = 1.000000e+04 : f64, head_dim = 8 : i64} : (!t0, !t1) -> !t0
    %output, %log_sum_exp = te.attention %8, %9, %5 <heads = 4, kv_heads = 4, causal = true> : (!t0, !t0, !t0) -> (!t0, tensor<?x4x?xf32, #te.dims<batch: 2, seq: 8>>)
    %10 = te.dense %output, %arg8 contract [2] x [1] {layer = "self_attn.o_proj"} : (!t0, !t3) -> !t0
    %11 = te.add %arg0, %10 : (!t0, !t0) -> !t0
    %12 = te.norm  rms %11, %arg9 {epsilon = 9.99999997E-7 : f32} : (!t0, !t2) -> !t0
    %13 = te.dense %12, %arg10 contract [2] x [1] {layer = "mlp.gate", recipe = #te.recipe<bf16>} : (!t0, tensor<2x32xbf16>) -> !t5
    %weights, %experts = te.route  softmax %13 {renormalize} : (!t5) -> (tensor<?x?x2xf32, #te.dims<batch: 2, seq: 8>>, !t7)
    %rows, %group_sizes = te.sort_by_expert %experts : (!t7) -> (!t7, !t8)
    %14 = te.permute %12, %rows : (!t0, !t7) -> !t9
    %15 = te.grouped_dense %14, %arg11 groups %group_sizes {layer = "mlp.experts.gate_up_proj", transposed} : (!t9, tensor<2x64x32xbf16>, !t8) -> tensor<?x?x2x64xbf16, #te.dims<batch: 2, seq: 8>>
    %16 = te.activation  swiglu %15 : (tensor<?x?x2x64xbf16, #te.dims<batch: 2, seq: 8>>) -> !t9
    %17 = te.grouped_dense %16, %arg12 groups %group_sizes {layer = "mlp.experts.down_proj", transposed} : (!t9, tensor<2x32x32xbf16>, !t8) -> !t9
    %18 = te.unpermute %17, %rows, %weights : (!t9, !t7, tensor<?x?x2xf32, #te.dims<batch: 2, seq: 8>>) -> !t0
    %19 = te.add %11, %18 : (!t0, !t0) -> !t0
    return %19, %13 : !t0, !t5
  }
}
