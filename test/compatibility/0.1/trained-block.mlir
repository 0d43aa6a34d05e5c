!t0 = tensor<1x8x32xbf16>
!t1 = tensor<1x8xi32>
!t2 = tensor<32xbf16>
!t3 = tensor<32x32xbf16>
!t4 = tensor<8xbf16>
!t5 = tensor<2x32xbf16>
!t6 = tensor<1x64x32xbf16>
!t7 = tensor<1x32x32xbf16>
!t8 = tensor<1x8x2xbf16>
!t9 = tensor<1xi64>
!t10 = tensor<1x8x32xf8E4M3FN>
!t11 = tensor<96x32xf8E4M3FN>
!t12 = tensor<1x8x96xbf16>
!t13 = tensor<1x4x8xf32>
!t14 = tensor<32x32xf8E4M3FN>
!t15 = tensor<1x8x2xf32>
!t16 = tensor<1x8x2xi32>
!t17 = tensor<2x16xi32>
!t18 = tensor<2x16x32xf8E4M3FN>
!t19 = tensor<1x64x32xf8E4M3FN>
!t20 = tensor<2x16x64xbf16>
!t21 = tensor<1x32x32xf8E4M3FN>
!t22 = tensor<1x8x2x32xbf16>
!t23 = tensor<96x32xbf16>
!t24 = tensor<2xi32>
!t25 = tensor<2x16x32xbf16>
!t26 = tensor<2x16x64xf8E4M3FN>
!t27 = tensor<1x8x96xf8E4M3FN>
!q0 = !te.quantized<!t10, columnwise, 128x1xf32>
!q1 = !te.quantized<!t11, columnwise, 128x128xf32>
!q2 = !te.quantized<!t14, columnwise, 128x128xf32>
!q3 = !te.quantized<!t18, columnwise, 128x1xf32, groups 1>
!q4 = !te.quantized<!t19, columnwise, 128x128xf32, stacked>
!q5 = !te.quantized<!t21, columnwise, 128x128xf32, stacked>
!q6 = !te.quantized<!t10, rowwise, 1x128xf32>
!q7 = !te.quantized<!t18, rowwise, 1x128xf32, groups 1>
module {
  func.func @forward(%arg0: !t0 {te.name = "x", te.role = #te.role<input>, te.sharding = [#te.split<axis 0 over <"ep", 2>>]}, %arg1: !t1 {te.name = "positions", te.role = #te.role<input>, te.sharding = [#te.split<axis 0 over <"ep", 2>>]}, %arg2: !t2 {te.name = "input_layernorm.weight", te.role = #te.role<parameter>}, %arg3: !t3 {te.name = "self_attn.q_proj.weight", te.role = #te.role<parameter>}, %arg4: !t3 {te.name = "self_attn.k_proj.weight", te.role = #te.role<parameter>}, %arg5: !t3 {te.name = "self_attn.v_proj.weight", te.role = #te.role<parameter>}, %arg6: !t4 {te.name = "self_attn.q_norm.weight", te.role = #te.role<parameter>}, %arg7: !t4 {te.name = "self_attn.k_norm.weight", te.role = #te.role<parameter>}, %arg8: !t3 {te.name = "self_attn.o_proj.weight", te.role = #te.role<parameter>}, %arg9: !t2 {te.name = "post_attention_layernorm.weight", te.role = #te.role<parameter>}, %arg10: !t5 {te.name = "mlp.gate.weight", te.role = #te.role<parameter>}, %arg11: !t6 {te.name = "mlp.experts.gate_up_proj", te.role = #te.role<parameter>, te.sharding = [#te.split<axis 0 over <"ep", 2>>]}, %arg12: !t7 {te.name = "mlp.experts.down_proj", te.role = #te.role<parameter>, te.sharding = [#te.split<axis 0 over <"ep", 2>>]}) -> (!t0 {te.name = "y", te.role = #te.role<output>, te.sharding = [#te.split<axis 0 over <"ep", 2>>]}, !t8 {te.name = "router_logits", te.role = #te.role<output>, te.sharding = [#te.split<axis 0 over <"ep", 2>>]}, !t9 {te.name = "dropped_rows", te.role = #te.role<statistic>}, !q0 {te.name = "saved.0", te.role = #te.role<saved>}, !q1 {te.name = "saved.1", te.role = #te.role<saved>}, !t12 {te.name = "saved.2", te.role = #te.role<saved>}, !t0 {te.name = "saved.3", te.role = #te.role<saved>}, !t0 {te.name = "saved.4", te.role = #te.role<saved>}, !t0 {te.name = "saved.5", te.role = #te.role<saved>}, !t13 {te.name = "saved.6", te.role = #te.role<saved>}, !q0 {te.name = "saved.7", te.role = #te.role<saved>}, !q2 {te.name = "saved.8", te.role = #te.role<saved>}, !t0 {te.name = "saved.9", te.role = #te.role<saved>}, !t0 {te.name = "saved.10", te.role = #te.role<saved>}, !t8 {te.name = "saved.11", te.role = #te.role<saved>}, !t15 {te.name = "saved.12", te.role = #te.role<saved>}, !t16 {te.name = "saved.13", te.role = #te.role<saved>}, !t16 {te.name = "saved.14", te.role = #te.role<saved>}, !t17 {te.name = "saved.15", te.role = #te.role<saved>}, !t16 {te.name = "saved.16", te.role = #te.role<saved>}, !t17 {te.name = "saved.17", te.role = #te.role<saved>}, !t17 {te.name = "saved.18", te.role = #te.role<saved>}, !te.groups<1 of 2x16> {te.name = "saved.19", te.role = #te.role<saved>}, !q3 {te.name = "saved.20", te.role = #te.role<saved>}, !q4 {te.name = "saved.21", te.role = #te.role<saved>}, !t20 {te.name = "saved.22", te.role = #te.role<saved>}, !q3 {te.name = "saved.23", te.role = #te.role<saved>}, !q5 {te.name = "saved.24", te.role = #te.role<saved>}, !t22 {te.name = "saved.25", te.role = #te.role<saved>}) {
    %0 = te.norm  rms %arg0, %arg2 {epsilon = 9.99999997E-7 : f32} : (!t0, !t2) -> !t0
    %1 = te.concat %arg3, %arg4, %arg5 axis 0 : (!t3, !t3, !t3) -> !t23
    %copy = te.block_quantize %0 {power_of_two} : (!t0) -> !q6
    %copy_0 = te.block_quantize %0 {power_of_two} : (!t0) -> !q0
    %copy_1 = te.block_quantize %1 {power_of_two} : (!t23) -> !te.quantized<!t11, rowwise, 128x128xf32>
    %copy_2 = te.block_quantize %1 {power_of_two} : (!t23) -> !q1
    %copy_3 = te.block_quantize %arg8 {power_of_two} : (!t3) -> !te.quantized<!t14, rowwise, 128x128xf32>
    %copy_4 = te.block_quantize %arg8 {power_of_two} : (!t3) -> !q2
    %copy_5 = te.block_quantize %arg11 {power_of_two} : (!t6) -> !te.quantized<!t19, rowwise, 128x128xf32, stacked>
    %copy_6 = te.block_quantize %arg11 {power_of_two} : (!t6) -> !q4
    %copy_7 = te.block_quantize %arg12 {power_of_two} : (!t7) -> !te.quantized<!t21, rowwise, 128x128xf32, stacked>
    %copy_8 = te.block_quantize %arg12 {power_of_two} : (!t7) -> !q5
    %2 = te.scaled_gemm  fprop %copy, %copy_1 {layer = "self_attn.qkv_proj"} : (!q6, !te.quantized<!t11, rowwise, 128x128xf32>) -> !t12
    %3 = te.slice %2 axis 2 from 0 : (!t12) -> !t0
    %4 = te.slice %2 axis 2 from 32 : (!t12) -> !t0
    %5 = te.slice %2 axis 2 from 64 : (!t12) -> !t0
    %6 = te.norm  rms %3, %arg6 {epsilon = 9.99999997E-7 : f32} : (!t0, !t4) -> !t0
    %7 = te.norm  rms %4, %arg7 {epsilon = 9.99999997E-7 : f32} : (!t0, !t4) -> !t0
    %8 = te.rope %6, %arg1 {base = 1.000000e+04 : f64, head_dim = 8 : i64} : (!t0, !t1) -> !t0
    %9 = te.rope %7, %arg1 {base = 1.000000e+04 : f64, head_dim = 8 : i64} : (!t0, !t1) -> !t0
    %output, %log_sum_exp = te.attention %8, %9, %5 <heads = 4, kv_heads = 4, causal = true> : (!t0, !t0, !t0) -> (!t0, !t13)
    %copy_9 = te.block_quantize %output {power_of_two} : (!t0) -> !q6
    %copy_10 = te.block_quantize %output {power_of_two} : (!t0) -> !q0
    %10 = te.scaled_gemm  fprop %copy_9, %copy_3 {layer = "self_attn.o_proj"} : (!q6, !te.quantized<!t14, rowwise, 128x128xf32>) -> !t0
    %11 = te.add %arg0, %10 : (!t0, !t0) -> !t0
    %12 = te.norm  rms %11, %arg9 {epsilon = 9.99999997E-7 : f32} : (!t0, !t2) -> !t0
    %13 = te.gemm  fprop %12  rowwise, %arg10  rowwise {layer = "mlp.gate", recipe = #te.recipe<bf16>} : (!t0, !t5) -> !t8
    %weights, %experts = te.route  softmax %13 {renormalize} : (!t8) -> (!t15, !t16)
    %rows, %group_sizes = te.sort_by_expert %experts : (!t16) -> (!t16, !t24)
    %sources, %places, %kept, %dropped = te.plan_sending %group_sizes : (!t24) -> (!t17, !t16, !t24, !t9)
    %14 = te.permute %12, %rows : (!t0, !t16) -> !t22
    %15 = te.select_rows %14, %sources, %places : (!t22, !t17, !t16) -> !t25
    %16 = te.all_to_all %kept over <"ep", 2> : (!t24) -> !t24
    %17 = te.all_to_all %15 over <"ep", 2> : (!t25) -> !t25
    %sources_11, %places_12, %group_sizes_13 = te.plan_receiving %16 : (!t24) -> (!t17, !t17, tensor<1xi32>)
    %18 = te.select_rows %17, %sources_11, %places_12 : (!t25, !t17, !t17) -> !t25
    %groups = te.group_table %group_sizes_13 : (tensor<1xi32>) -> !te.groups<1 of 2x16>
    %copy_14 = te.block_quantize %18 groups %groups {power_of_two} : (!t25, !te.groups<1 of 2x16>) -> !q7
    %copy_15 = te.block_quantize %18 groups %groups {power_of_two} : (!t25, !te.groups<1 of 2x16>) -> !q3
    %19 = te.scaled_grouped_gemm  fprop %copy_14, %copy_5 groups %groups {layer = "mlp.experts.gate_up_proj"} : (!q7, !te.quantized<!t19, rowwise, 128x128xf32, stacked>, !te.groups<1 of 2x16>) -> !t20
    %20 = te.activation  swiglu %19 : (!t20) -> !t25
    %copy_16 = te.block_quantize %20 groups %groups {power_of_two} : (!t25, !te.groups<1 of 2x16>) -> !q7
    %copy_17 = te.block_quantize %20 groups %groups {power_of_two} : (!t25, !te.groups<1 of 2x16>) -> !q3
    %21 = te.scaled_grouped_gemm  fprop %copy_16, %copy_7 groups %groups {layer = "mlp.experts.down_proj"} : (!q7, !te.quantized<!t21, rowwise, 128x128xf32, stacked>, !te.groups<1 of 2x16>) -> !t25
    %22 = te.select_rows %21, %places_12, %sources_11 : (!t25, !t17, !t17) -> !t25
    %23 = te.all_to_all %22 over <"ep", 2> : (!t25) -> !t25
    %24 = te.select_rows %23, %places, %sources : (!t25, !t16, !t17) -> !t22
    %25 = te.unpermute %24, %rows, %weights : (!t22, !t16, !t15) -> !t0
    %26 = te.add %11, %25 : (!t0, !t0) -> !t0
    return %26, %13, %dropped, %copy_0, %copy_2, %2, %8, %9, %output, %log_sum_exp, %copy_10, %copy_4, %11, %12, %13, %weights, %experts, %rows, %sources, %places, %sources_11, %places_12, %groups, %copy_15, %copy_6, %19, %copy_17, %copy_8, %24 : !t0, !t8, !t9, !q0, !q1, !t12, !t0, !t0, !t0, !t13, !q0, !q2, !t0, !t0, !t8, !t15, !t16, !t16, !t17, !t16, !t17, !t17, !te.groups<1 of 2x16>, !q3, !q4, !t20, !q3, !q5, !t22
  }
  func.func @backward(%arg0: !t0 {te.name = "grad.y", te.role = #te.role<output_gradient>, te.sharding = [#te.split<axis 0 over <"ep", 2>>]}, %arg1: !t8 {te.name = "grad.router_logits", te.role = #te.role<output_gradient>, te.sharding = [#te.split<axis 0 over <"ep", 2>>]}, %arg2: !t0 {te.name = "x", te.role = #te.role<input>}, %arg3: !t1 {te.name = "positions", te.role = #te.role<input>}, %arg4: !t2 {te.name = "input_layernorm.weight", te.role = #te.role<parameter>}, %arg5: !t4 {te.name = "self_attn.q_norm.weight", te.role = #te.role<parameter>}, %arg6: !t4 {te.name = "self_attn.k_norm.weight", te.role = #te.role<parameter>}, %arg7: !t2 {te.name = "post_attention_layernorm.weight", te.role = #te.role<parameter>}, %arg8: !t5 {te.name = "mlp.gate.weight", te.role = #te.role<parameter>}, %arg9: !q0 {te.name = "saved.0", te.role = #te.role<saved>}, %arg10: !q1 {te.name = "saved.1", te.role = #te.role<saved>}, %arg11: !t12 {te.name = "saved.2", te.role = #te.role<saved>}, %arg12: !t0 {te.name = "saved.3", te.role = #te.role<saved>}, %arg13: !t0 {te.name = "saved.4", te.role = #te.role<saved>}, %arg14: !t0 {te.name = "saved.5", te.role = #te.role<saved>}, %arg15: !t13 {te.name = "saved.6", te.role = #te.role<saved>}, %arg16: !q0 {te.name = "saved.7", te.role = #te.role<saved>}, %arg17: !q2 {te.name = "saved.8", te.role = #te.role<saved>}, %arg18: !t0 {te.name = "saved.9", te.role = #te.role<saved>}, %arg19: !t0 {te.name = "saved.10", te.role = #te.role<saved>}, %arg20: !t8 {te.name = "saved.11", te.role = #te.role<saved>}, %arg21: !t15 {te.name = "saved.12", te.role = #te.role<saved>}, %arg22: !t16 {te.name = "saved.13", te.role = #te.role<saved>}, %arg23: !t16 {te.name = "saved.14", te.role = #te.role<saved>}, %arg24: !t17 {te.name = "saved.15", te.role = #te.role<saved>}, %arg25: !t16 {te.name = "saved.16", te.role = #te.role<saved>}, %arg26: !t17 {te.name = "saved.17", te.role = #te.role<saved>}, %arg27: !t17 {te.name = "saved.18", te.role = #te.role<saved>}, %arg28: !te.groups<1 of 2x16> {te.name = "saved.19", te.role = #te.role<saved>}, %arg29: !q3 {te.name = "saved.20", te.role = #te.role<saved>}, %arg30: !q4 {te.name = "saved.21", te.role = #te.role<saved>}, %arg31: !t20 {te.name = "saved.22", te.role = #te.role<saved>}, %arg32: !q3 {te.name = "saved.23", te.role = #te.role<saved>}, %arg33: !q5 {te.name = "saved.24", te.role = #te.role<saved>}, %arg34: !t22 {te.name = "saved.25", te.role = #te.role<saved>}) -> (!t0 {te.name = "grad.x", te.role = #te.role<gradient>, te.sharding = [#te.split<axis 0 over <"ep", 2>>]}, !t2 {te.name = "grad.input_layernorm.weight", te.role = #te.role<gradient>}, !t3 {te.name = "grad.self_attn.q_proj.weight", te.role = #te.role<gradient>}, !t3 {te.name = "grad.self_attn.k_proj.weight", te.role = #te.role<gradient>}, !t3 {te.name = "grad.self_attn.v_proj.weight", te.role = #te.role<gradient>}, !t4 {te.name = "grad.self_attn.q_norm.weight", te.role = #te.role<gradient>}, !t4 {te.name = "grad.self_attn.k_norm.weight", te.role = #te.role<gradient>}, !t3 {te.name = "grad.self_attn.o_proj.weight", te.role = #te.role<gradient>}, !t2 {te.name = "grad.post_attention_layernorm.weight", te.role = #te.role<gradient>}, !t5 {te.name = "grad.mlp.gate.weight", te.role = #te.role<gradient>}, !t6 {te.name = "grad.mlp.experts.gate_up_proj", te.role = #te.role<gradient>, te.sharding = [#te.split<axis 0 over <"ep", 2>>]}, !t7 {te.name = "grad.mlp.experts.down_proj", te.role = #te.role<gradient>, te.sharding = [#te.split<axis 0 over <"ep", 2>>]}) {
    %0 = te.permute %arg0, %arg23, %arg21 : (!t0, !t16, !t15) -> !t22
    %1 = te.permuted_dot %arg0, %arg34, %arg23 : (!t0, !t22, !t16) -> !t15
    %2 = te.select_rows %0, %arg24, %arg25 : (!t22, !t17, !t16) -> !t25
    %3 = te.route_grad  softmax %1, %arg20, %arg22 {renormalize} : (!t15, !t8, !t16) -> !t8
    %4 = te.add %arg1, %3 : (!t8, !t8) -> !t8
    %5 = te.slice %arg11 axis 2 from 64 : (!t12) -> !t0
    %6 = te.slice %arg11 axis 2 from 32 : (!t12) -> !t0
    %7 = te.slice %arg11 axis 2 from 0 : (!t12) -> !t0
    %8 = te.all_to_all %2 over <"ep", 2> : (!t25) -> !t25
    %9 = te.select_rows %8, %arg26, %arg27 : (!t25, !t17, !t17) -> !t25
    %copy = te.block_quantize %9 groups %arg28 {power_of_two} : (!t25, !te.groups<1 of 2x16>) -> !q7
    %copy_0 = te.block_quantize %9 groups %arg28 {power_of_two} : (!t25, !te.groups<1 of 2x16>) -> !q3
    %10 = te.scaled_grouped_gemm  dgrad %copy, %arg33 groups %arg28 {layer = "mlp.experts.down_proj"} : (!q7, !q5, !te.groups<1 of 2x16>) -> !t25
    %11 = te.activation_grad  swiglu %10, %arg31 : (!t25, !t20) -> !t20
    %copy_1 = te.block_quantize %11 groups %arg28 {power_of_two} : (!t20, !te.groups<1 of 2x16>) -> !te.quantized<!t26, rowwise, 1x128xf32, groups 1>
    %copy_2 = te.block_quantize %11 groups %arg28 {power_of_two} : (!t20, !te.groups<1 of 2x16>) -> !te.quantized<!t26, columnwise, 128x1xf32, groups 1>
    %12 = te.scaled_grouped_gemm  dgrad %copy_1, %arg30 groups %arg28 {layer = "mlp.experts.gate_up_proj"} : (!te.quantized<!t26, rowwise, 1x128xf32, groups 1>, !q4, !te.groups<1 of 2x16>) -> !t25
    %13 = te.select_rows %12, %arg27, %arg26 : (!t25, !t17, !t17) -> !t25
    %14 = te.all_to_all start %13 over <"ep", 2> : (!t25) -> !t25
    %15 = te.gemm  dgrad %4  rowwise, %arg8  columnwise {layer = "mlp.gate", recipe = #te.recipe<bf16>} : (!t8, !t5) -> !t0
    %16 = te.gemm  wgrad %4  columnwise, %arg19  columnwise {layer = "mlp.gate", recipe = #te.recipe<bf16>} : (!t8, !t0) -> !t5
    %17 = te.all_reduce start  sum %16 over <"ep", 2> : (!t5) -> !t5
    %18 = te.wait %14 : (!t25) -> !t25
    %19 = te.select_rows %18, %arg25, %arg24 : (!t25, !t16, !t17) -> !t22
    %20 = te.unpermute %19, %arg23 : (!t22, !t16) -> !t0
    %21 = te.add %20, %15 : (!t0, !t0) -> !t0
    %input_grad, %gamma_grad = te.norm_grad  rms %21, %arg18, %arg7 {epsilon = 9.99999997E-7 : f32} : (!t0, !t0, !t2) -> (!t0, !t2)
    %22 = te.add %arg0, %input_grad : (!t0, !t0) -> !t0
    %copy_3 = te.block_quantize %22 {power_of_two} : (!t0) -> !q6
    %copy_4 = te.block_quantize %22 {power_of_two} : (!t0) -> !q0
    %23 = te.scaled_gemm  dgrad %copy_3, %arg17 {layer = "self_attn.o_proj"} : (!q6, !q2) -> !t0
    %24 = te.all_reduce start  sum %gamma_grad over <"ep", 2> : (!t2) -> !t2
    %25 = te.scaled_gemm  wgrad %copy_4, %arg16 {layer = "self_attn.o_proj"} : (!q0, !q0) -> !t3
    %26 = te.all_reduce start  sum %25 over <"ep", 2> : (!t3) -> !t3
    %query_grad, %key_grad, %value_grad = te.attention_grad %23, %arg14, %arg15, %arg12, %arg13, %5 <heads = 4, kv_heads = 4, causal = true> : (!t0, !t0, !t13, !t0, !t0, !t0) -> (!t0, !t0, !t0)
    %27 = te.rope %key_grad, %arg3 {base = 1.000000e+04 : f64, head_dim = 8 : i64, inverse} : (!t0, !t1) -> !t0
    %28 = te.rope %query_grad, %arg3 {base = 1.000000e+04 : f64, head_dim = 8 : i64, inverse} : (!t0, !t1) -> !t0
    %input_grad_5, %gamma_grad_6 = te.norm_grad  rms %27, %6, %arg6 {epsilon = 9.99999997E-7 : f32} : (!t0, !t0, !t4) -> (!t0, !t4)
    %input_grad_7, %gamma_grad_8 = te.norm_grad  rms %28, %7, %arg5 {epsilon = 9.99999997E-7 : f32} : (!t0, !t0, !t4) -> (!t0, !t4)
    %29 = te.concat %input_grad_7, %input_grad_5, %value_grad axis 2 : (!t0, !t0, !t0) -> !t12
    %copy_9 = te.block_quantize %29 {power_of_two} : (!t12) -> !te.quantized<!t27, rowwise, 1x128xf32>
    %copy_10 = te.block_quantize %29 {power_of_two} : (!t12) -> !te.quantized<!t27, columnwise, 128x1xf32>
    %30 = te.all_reduce start  sum %gamma_grad_8 over <"ep", 2> : (!t4) -> !t4
    %31 = te.all_reduce start  sum %gamma_grad_6 over <"ep", 2> : (!t4) -> !t4
    %32 = te.scaled_gemm  dgrad %copy_9, %arg10 {layer = "self_attn.qkv_proj"} : (!te.quantized<!t27, rowwise, 1x128xf32>, !q1) -> !t0
    %input_grad_11, %gamma_grad_12 = te.norm_grad  rms %32, %arg2, %arg4 {epsilon = 9.99999997E-7 : f32} : (!t0, !t0, !t2) -> (!t0, !t2)
    %33 = te.add %22, %input_grad_11 : (!t0, !t0) -> !t0
    %34 = te.all_reduce start  sum %gamma_grad_12 over <"ep", 2> : (!t2) -> !t2
    %35 = te.scaled_gemm  wgrad %copy_10, %arg9 {layer = "self_attn.qkv_proj"} : (!te.quantized<!t27, columnwise, 128x1xf32>, !q0) -> !t23
    %36 = te.all_reduce start  sum %35 over <"ep", 2> : (!t23) -> !t23
    %37 = te.scaled_grouped_gemm  wgrad %copy_0, %arg32 groups %arg28 {layer = "mlp.experts.down_proj"} : (!q3, !q3, !te.groups<1 of 2x16>) -> !t7
    %38 = te.scaled_grouped_gemm  wgrad %copy_2, %arg29 groups %arg28 {layer = "mlp.experts.gate_up_proj"} : (!te.quantized<!t26, columnwise, 128x1xf32, groups 1>, !q3, !te.groups<1 of 2x16>) -> !t6
    %39 = te.wait %17 : (!t5) -> !t5
    %40 = te.wait %24 : (!t2) -> !t2
    %41 = te.wait %26 : (!t3) -> !t3
    %42 = te.wait %30 : (!t4) -> !t4
    %43 = te.wait %31 : (!t4) -> !t4
    %44 = te.wait %34 : (!t2) -> !t2
    %45 = te.wait %36 : (!t23) -> !t23
    %46 = te.slice %45 axis 0 from 0 : (!t23) -> !t3
    %47 = te.slice %45 axis 0 from 32 : (!t23) -> !t3
    %48 = te.slice %45 axis 0 from 64 : (!t23) -> !t3
    return %33, %44, %46, %47, %48, %42, %43, %41, %40, %39, %38, %37 : !t0, !t2, !t3, !t3, !t3, !t4, !t4, !t3, !t2, !t5, !t6, !t7
  }
}
