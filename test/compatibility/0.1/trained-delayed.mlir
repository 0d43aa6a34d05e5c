!t0 = tensor<2x8x16xbf16>
!t1 = tensor<2xi64>
!t2 = tensor<16xbf16>
!t3 = tensor<24xbf16>
!t4 = tensor<32xbf16>
!t5 = tensor<12xf32>
!t6 = tensor<12x4xf32>
!t7 = tensor<16x24xf8E4M3FN>
!t8 = tensor<8x16xf8E4M3FN>
!t9 = tensor<16x32xf8E4M3FN>
!t10 = tensor<32x16xf8E4M3FN>
!t11 = tensor<2x8x16xf8E4M3FN>
!t12 = tensor<2x8x24xbf16>
!t13 = tensor<2x8x8xbf16>
!t14 = tensor<2x1x8xf32>
!t15 = tensor<2x8x8xf8E4M3FN>
!t16 = tensor<2x8x32xbf16>
!t17 = tensor<2x8x32xf8E4M3FN>
!t18 = tensor<f32>
!t19 = tensor<3xi64>
!t20 = tensor<2x8x16xf32>
!t21 = tensor<2x8x32xf32>
!t22 = tensor<16x24xbf16>
!t23 = tensor<8x16xbf16>
!t24 = tensor<16x32xbf16>
!t25 = tensor<32x16xbf16>
!t26 = tensor<2x8x16xf8E5M2>
!t27 = tensor<2x8x32xf8E5M2>
!t28 = tensor<2x8x24xf8E5M2>
!q0 = !te.quantized<!t7, columnwise>
!q1 = !te.quantized<!t8, columnwise>
!q2 = !te.quantized<!t9, columnwise>
!q3 = !te.quantized<!t10, columnwise>
!q4 = !te.quantized<!t11, columnwise>
!q5 = !te.quantized<!t15, columnwise>
!q6 = !te.quantized<!t17, columnwise>
!q7 = !te.quantized<!t11, rowwise>
!q8 = !te.quantized<!t10, rowwise>
!q9 = !te.quantized<!t9, rowwise>
!q10 = !te.quantized<!t8, rowwise>
!q11 = !te.quantized<!t7, rowwise>
!q12 = !te.quantized<!t26, rowwise>
!q13 = !te.quantized<!t26, columnwise>
module {
  func.func @forward(%arg0: !t0 {te.name = "x", te.role = #te.role<input>}, %arg1: !t1 {te.name = "seed", te.role = #te.role<input>}, %arg2: !t2 {te.name = "ln_1.weight", te.role = #te.role<parameter>}, %arg3: !t2 {te.name = "ln_1.bias", te.role = #te.role<parameter>}, %arg4: !t3 {te.name = "attn.c_attn.bias", te.role = #te.role<parameter>, te.sharding = [#te.split<axis 0 over <"tp", 2> parts [8, 8, 8]>]}, %arg5: !t2 {te.name = "attn.c_proj.bias", te.role = #te.role<parameter>}, %arg6: !t2 {te.name = "ln_2.weight", te.role = #te.role<parameter>}, %arg7: !t2 {te.name = "ln_2.bias", te.role = #te.role<parameter>}, %arg8: !t4 {te.name = "mlp.c_fc.bias", te.role = #te.role<parameter>, te.sharding = [#te.split<axis 0 over <"tp", 2>>]}, %arg9: !t2 {te.name = "mlp.c_proj.bias", te.role = #te.role<parameter>}, %arg10: !t5 {te.initial = 1.000000e+00 : f32, te.name = "scale", te.role = #te.role<state>, te.slots = ["attn.c_attn.input", "attn.c_attn.weight", "attn.c_attn.grad_output", "attn.c_proj.input", "attn.c_proj.weight", "attn.c_proj.grad_output", "mlp.c_fc.input", "mlp.c_fc.weight", "mlp.c_fc.grad_output", "mlp.c_proj.input", "mlp.c_proj.weight", "mlp.c_proj.grad_output"]}, %arg11: !t6 {te.name = "amax_history", te.role = #te.role<state>}, %arg12: i1 {te.name = "record", te.role = #te.role<record>}, %arg13: !q0 {te.name = "attn.c_attn.prepared_weight", te.role = #te.role<prepared_weight>}, %arg14: !q1 {te.name = "attn.c_proj.prepared_weight", te.role = #te.role<prepared_weight>}, %arg15: !q2 {te.name = "mlp.c_fc.prepared_weight", te.role = #te.role<prepared_weight>}, %arg16: !q3 {te.name = "mlp.c_proj.prepared_weight", te.role = #te.role<prepared_weight>}) -> (!t0 {te.name = "y", te.role = #te.role<output>}, !t6 {te.name = "amax_history", te.role = #te.role<state>}, !q4 {te.name = "saved.0", te.role = #te.role<saved>}, !t12 {te.name = "saved.1", te.role = #te.role<saved>}, !t1 {te.name = "saved.2", te.role = #te.role<saved>}, !t13 {te.name = "saved.3", te.role = #te.role<saved>}, !t14 {te.name = "saved.4", te.role = #te.role<saved>}, !q5 {te.name = "saved.5", te.role = #te.role<saved>}, !t0 {te.name = "saved.6", te.role = #te.role<saved>}, !q4 {te.name = "saved.7", te.role = #te.role<saved>}, !t16 {te.name = "saved.8", te.role = #te.role<saved>}, !q6 {te.name = "saved.9", te.role = #te.role<saved>}, !t18 {te.name = "stats.attn.c_attn.input.amax", te.role = #te.role<statistic>}, !t19 {te.name = "stats.attn.c_attn.input.counts", te.role = #te.role<statistic>}, !t18 {te.name = "stats.attn.c_proj.input.amax", te.role = #te.role<statistic>}, !t19 {te.name = "stats.attn.c_proj.input.counts", te.role = #te.role<statistic>}, !t18 {te.name = "stats.mlp.c_fc.input.amax", te.role = #te.role<statistic>}, !t19 {te.name = "stats.mlp.c_fc.input.counts", te.role = #te.role<statistic>}, !t18 {te.name = "stats.mlp.c_proj.input.amax", te.role = #te.role<statistic>}, !t19 {te.name = "stats.mlp.c_proj.input.counts", te.role = #te.role<statistic>}) {
    %0 = te.norm  layer %arg0, %arg2, %arg3 : (!t0, !t2, !t2) -> !t20
    %1 = te.amax %0 : (!t20) -> !t18
    %2 = te.record_amax %arg11[0], %1 if %arg12 : (!t6, !t18, i1) -> !t6
    %3 = te.read_scale %arg10[0] : (!t5) -> !t18
    %4 = te.amax %0 : (!t20) -> !t18
    %5:3 = te.quantize %0, %3 : (!t20, !t18) -> (!q7, !q4, !t19)
    %6 = te.split_seed %arg1 : (!t1) -> tensor<4xi64>
    %7 = te.chunk %6 over <"tp", 2> : (tensor<4xi64>) -> !t1
    %8 = te.read_scale %arg10[3] : (!t5) -> !t18
    %9 = te.read_scale %arg10[6] : (!t5) -> !t18
    %10 = te.read_scale %arg10[9] : (!t5) -> !t18
    %11 = te.scaled_gemm  fprop %5#0, %arg13, %arg4 {fast_accumulation, layer = "attn.c_attn"} : (!q7, !q0, !t3) -> !t12
    %12 = te.slice %11 axis 2 from 0 : (!t12) -> !t13
    %13 = te.slice %11 axis 2 from 8 : (!t12) -> !t13
    %14 = te.slice %11 axis 2 from 16 : (!t12) -> !t13
    %output, %log_sum_exp = te.attention %12, %13, %14 seed %7 <heads = 1, kv_heads = 1, causal = true, dropout = 1.000000e-01 : f32> : (!t13, !t13, !t13, !t1) -> (!t13, !t14)
    %15 = te.amax %output : (!t13) -> !t18
    %16 = te.record_amax %2[3], %15 if %arg12 : (!t6, !t18, i1) -> !t6
    %17 = te.amax %output : (!t13) -> !t18
    %18:3 = te.quantize %output, %8 : (!t13, !t18) -> (!te.quantized<!t15, rowwise>, !q5, !t19)
    %19 = te.scaled_gemm  fprop %18#0, %arg14 {fast_accumulation, layer = "attn.c_proj"} : (!te.quantized<!t15, rowwise>, !q1) -> !t0
    %20 = te.all_reduce  sum %19 over <"tp", 2> : (!t0) -> !t0
    %21 = te.add %20, %arg5 : (!t0, !t2) -> !t0
    %22 = te.dropout %21, %arg1 {rate = 1.000000e-01 : f32, stream = 1 : i64} : (!t0, !t1) -> !t0
    %23 = te.add %arg0, %22 : (!t0, !t0) -> !t0
    %24 = te.norm  layer %23, %arg6, %arg7 : (!t0, !t2, !t2) -> !t20
    %25 = te.amax %24 : (!t20) -> !t18
    %26 = te.record_amax %16[6], %25 if %arg12 : (!t6, !t18, i1) -> !t6
    %27 = te.amax %24 : (!t20) -> !t18
    %28:3 = te.quantize %24, %9 : (!t20, !t18) -> (!q7, !q4, !t19)
    %29 = te.scaled_gemm  fprop %28#0, %arg15, %arg8 {fast_accumulation, layer = "mlp.c_fc"} : (!q7, !q2, !t4) -> !t16
    %30 = te.activation  gelu %29 : (!t16) -> !t21
    %31 = te.amax %30 : (!t21) -> !t18
    %32 = te.record_amax %26[9], %31 if %arg12 : (!t6, !t18, i1) -> !t6
    %33 = te.amax %30 : (!t21) -> !t18
    %34:3 = te.quantize %30, %10 : (!t21, !t18) -> (!te.quantized<!t17, rowwise>, !q6, !t19)
    %35 = te.scaled_gemm  fprop %34#0, %arg16 {fast_accumulation, layer = "mlp.c_proj"} : (!te.quantized<!t17, rowwise>, !q3) -> !t0
    %36 = te.all_reduce  sum %35 over <"tp", 2> : (!t0) -> !t0
    %37 = te.add %36, %arg9 : (!t0, !t2) -> !t0
    %38 = te.dropout %37, %arg1 {rate = 1.000000e-01 : f32, stream = 2 : i64} : (!t0, !t1) -> !t0
    %39 = te.add %23, %38 : (!t0, !t0) -> !t0
    return %39, %32, %5#1, %11, %7, %output, %log_sum_exp, %18#1, %23, %28#1, %29, %34#1, %4, %5#2, %17, %18#2, %27, %28#2, %33, %34#2 : !t0, !t6, !q4, !t12, !t1, !t13, !t14, !q5, !t0, !q4, !t16, !q6, !t18, !t19, !t18, !t19, !t18, !t19, !t18, !t19
  }
  func.func @backward(%arg0: !t0 {te.name = "grad.y", te.role = #te.role<output_gradient>}, %arg1: !t5 {te.initial = 1.000000e+00 : f32, te.name = "scale", te.role = #te.role<state>, te.slots = ["attn.c_attn.input", "attn.c_attn.weight", "attn.c_attn.grad_output", "attn.c_proj.input", "attn.c_proj.weight", "attn.c_proj.grad_output", "mlp.c_fc.input", "mlp.c_fc.weight", "mlp.c_fc.grad_output", "mlp.c_proj.input", "mlp.c_proj.weight", "mlp.c_proj.grad_output"]}, %arg2: !t6 {te.name = "amax_history", te.role = #te.role<state>}, %arg3: i1 {te.name = "record", te.role = #te.role<record>}, %arg4: !t0 {te.name = "x", te.role = #te.role<input>}, %arg5: !t1 {te.name = "seed", te.role = #te.role<input>}, %arg6: !t2 {te.name = "ln_1.weight", te.role = #te.role<parameter>}, %arg7: !t2 {te.name = "ln_2.weight", te.role = #te.role<parameter>}, %arg8: !q8 {te.name = "mlp.c_proj.prepared_weight_1", te.role = #te.role<prepared_weight>}, %arg9: !q9 {te.name = "mlp.c_fc.prepared_weight_1", te.role = #te.role<prepared_weight>}, %arg10: !q10 {te.name = "attn.c_proj.prepared_weight_1", te.role = #te.role<prepared_weight>}, %arg11: !q11 {te.name = "attn.c_attn.prepared_weight_1", te.role = #te.role<prepared_weight>}, %arg12: !q4 {te.name = "saved.0", te.role = #te.role<saved>}, %arg13: !t12 {te.name = "saved.1", te.role = #te.role<saved>}, %arg14: !t1 {te.name = "saved.2", te.role = #te.role<saved>}, %arg15: !t13 {te.name = "saved.3", te.role = #te.role<saved>}, %arg16: !t14 {te.name = "saved.4", te.role = #te.role<saved>}, %arg17: !q5 {te.name = "saved.5", te.role = #te.role<saved>}, %arg18: !t0 {te.name = "saved.6", te.role = #te.role<saved>}, %arg19: !q4 {te.name = "saved.7", te.role = #te.role<saved>}, %arg20: !t16 {te.name = "saved.8", te.role = #te.role<saved>}, %arg21: !q6 {te.name = "saved.9", te.role = #te.role<saved>}) -> (!t0 {te.name = "grad.x", te.role = #te.role<gradient>}, !t2 {te.name = "grad.ln_1.weight", te.role = #te.role<gradient>}, !t2 {te.name = "grad.ln_1.bias", te.role = #te.role<gradient>}, !t22 {te.name = "grad.attn.c_attn.weight", te.role = #te.role<gradient>, te.sharding = [#te.split<axis 1 over <"tp", 2> parts [8, 8, 8]>]}, !t3 {te.name = "grad.attn.c_attn.bias", te.role = #te.role<gradient>, te.sharding = [#te.split<axis 0 over <"tp", 2> parts [8, 8, 8]>]}, !t23 {te.name = "grad.attn.c_proj.weight", te.role = #te.role<gradient>, te.sharding = [#te.split<axis 0 over <"tp", 2>>]}, !t2 {te.name = "grad.attn.c_proj.bias", te.role = #te.role<gradient>}, !t2 {te.name = "grad.ln_2.weight", te.role = #te.role<gradient>}, !t2 {te.name = "grad.ln_2.bias", te.role = #te.role<gradient>}, !t24 {te.name = "grad.mlp.c_fc.weight", te.role = #te.role<gradient>, te.sharding = [#te.split<axis 1 over <"tp", 2>>]}, !t4 {te.name = "grad.mlp.c_fc.bias", te.role = #te.role<gradient>, te.sharding = [#te.split<axis 0 over <"tp", 2>>]}, !t25 {te.name = "grad.mlp.c_proj.weight", te.role = #te.role<gradient>, te.sharding = [#te.split<axis 0 over <"tp", 2>>]}, !t2 {te.name = "grad.mlp.c_proj.bias", te.role = #te.role<gradient>}, !t6 {te.name = "amax_history", te.role = #te.role<state>}, !t18 {te.name = "stats.mlp.c_proj.grad_output.amax", te.role = #te.role<statistic>}, !t19 {te.name = "stats.mlp.c_proj.grad_output.counts", te.role = #te.role<statistic>}, !t18 {te.name = "stats.mlp.c_fc.grad_output.amax", te.role = #te.role<statistic>}, !t19 {te.name = "stats.mlp.c_fc.grad_output.counts", te.role = #te.role<statistic>}, !t18 {te.name = "stats.attn.c_proj.grad_output.amax", te.role = #te.role<statistic>}, !t19 {te.name = "stats.attn.c_proj.grad_output.counts", te.role = #te.role<statistic>}, !t18 {te.name = "stats.attn.c_attn.grad_output.amax", te.role = #te.role<statistic>}, !t19 {te.name = "stats.attn.c_attn.grad_output.counts", te.role = #te.role<statistic>}) {
    %0 = te.dropout %arg0, %arg5 {rate = 1.000000e-01 : f32, stream = 2 : i64} : (!t0, !t1) -> !t0
    %1 = te.column_sum %0 : (!t0) -> !t2
    %2 = te.amax %0 : (!t0) -> !t18
    %3 = te.record_amax %arg2[11], %2 if %arg3 : (!t6, !t18, i1) -> !t6
    %4 = te.read_scale %arg1[11] : (!t5) -> !t18
    %5 = te.amax %0 : (!t0) -> !t18
    %6:3 = te.quantize %0, %4 : (!t0, !t18) -> (!q12, !q13, !t19)
    %7 = te.read_scale %arg1[8] : (!t5) -> !t18
    %8 = te.read_scale %arg1[5] : (!t5) -> !t18
    %9 = te.slice %arg13 axis 2 from 0 : (!t12) -> !t13
    %10 = te.slice %arg13 axis 2 from 8 : (!t12) -> !t13
    %11 = te.slice %arg13 axis 2 from 16 : (!t12) -> !t13
    %12 = te.read_scale %arg1[2] : (!t5) -> !t18
    %13 = te.scaled_gemm  dgrad %6#0, %arg8 {layer = "mlp.c_proj"} : (!q12, !q8) -> !t16
    %14 = te.activation_grad  gelu %13, %arg20 : (!t16, !t16) -> !t21
    %15 = te.column_sum %14 : (!t21) -> !t4
    %16 = te.amax %14 : (!t21) -> !t18
    %17 = te.record_amax %3[8], %16 if %arg3 : (!t6, !t18, i1) -> !t6
    %18 = te.amax %14 : (!t21) -> !t18
    %19:3 = te.quantize %14, %7 : (!t21, !t18) -> (!te.quantized<!t27, rowwise>, !te.quantized<!t27, columnwise>, !t19)
    %20 = te.scaled_gemm  dgrad %19#0, %arg9 {layer = "mlp.c_fc"} : (!te.quantized<!t27, rowwise>, !q9) -> !t0
    %21 = te.all_reduce start  sum %20 over <"tp", 2> : (!t0) -> !t0
    %22 = te.scaled_gemm  wgrad %arg21, %6#1 {layer = "mlp.c_proj"} : (!q6, !q13) -> !t25
    %23 = te.scaled_gemm  wgrad %arg19, %19#1 {layer = "mlp.c_fc"} : (!q4, !te.quantized<!t27, columnwise>) -> !t24
    %24 = te.wait %21 : (!t0) -> !t0
    %input_grad, %gamma_grad = te.norm_grad  layer %24, %arg18, %arg7 : (!t0, !t0, !t2) -> (!t0, !t2)
    %25 = te.column_sum %24 : (!t0) -> !t2
    %26 = te.add %arg0, %input_grad : (!t0, !t0) -> !t0
    %27 = te.dropout %26, %arg5 {rate = 1.000000e-01 : f32, stream = 1 : i64} : (!t0, !t1) -> !t0
    %28 = te.column_sum %27 : (!t0) -> !t2
    %29 = te.amax %27 : (!t0) -> !t18
    %30 = te.record_amax %17[5], %29 if %arg3 : (!t6, !t18, i1) -> !t6
    %31 = te.amax %27 : (!t0) -> !t18
    %32:3 = te.quantize %27, %8 : (!t0, !t18) -> (!q12, !q13, !t19)
    %33 = te.scaled_gemm  dgrad %32#0, %arg10 {layer = "attn.c_proj"} : (!q12, !q10) -> !t13
    %query_grad, %key_grad, %value_grad = te.attention_grad %33, %arg15, %arg16, %9, %10, %11 seed %arg14 <heads = 1, kv_heads = 1, causal = true, dropout = 1.000000e-01 : f32> : (!t13, !t13, !t14, !t13, !t13, !t13, !t1) -> (!t13, !t13, !t13)
    %34 = te.concat %query_grad, %key_grad, %value_grad axis 2 : (!t13, !t13, !t13) -> !t12
    %35 = te.column_sum %34 : (!t12) -> !t3
    %36 = te.amax %34 : (!t12) -> !t18
    %37 = te.record_amax %30[2], %36 if %arg3 : (!t6, !t18, i1) -> !t6
    %38 = te.amax %34 : (!t12) -> !t18
    %39:3 = te.quantize %34, %12 : (!t12, !t18) -> (!te.quantized<!t28, rowwise>, !te.quantized<!t28, columnwise>, !t19)
    %40 = te.scaled_gemm  dgrad %39#0, %arg11 {layer = "attn.c_attn"} : (!te.quantized<!t28, rowwise>, !q11) -> !t0
    %41 = te.all_reduce start  sum %40 over <"tp", 2> : (!t0) -> !t0
    %42 = te.scaled_gemm  wgrad %arg17, %32#1 {layer = "attn.c_proj"} : (!q5, !q13) -> !t23
    %43 = te.scaled_gemm  wgrad %arg12, %39#1 {layer = "attn.c_attn"} : (!q4, !te.quantized<!t28, columnwise>) -> !t22
    %44 = te.wait %41 : (!t0) -> !t0
    %input_grad_0, %gamma_grad_1 = te.norm_grad  layer %44, %arg4, %arg6 : (!t0, !t0, !t2) -> (!t0, !t2)
    %45 = te.column_sum %44 : (!t0) -> !t2
    %46 = te.add %26, %input_grad_0 : (!t0, !t0) -> !t0
    return %46, %gamma_grad_1, %45, %43, %35, %42, %28, %gamma_grad, %25, %23, %15, %22, %1, %37, %5, %6#2, %18, %19#2, %31, %32#2, %38, %39#2 : !t0, !t2, !t2, !t22, !t3, !t23, !t2, !t2, !t2, !t24, !t4, !t25, !t2, !t6, !t18, !t19, !t18, !t19, !t18, !t19, !t18, !t19
  }
  func.func @update_scales(%arg0: !t5 {te.initial = 1.000000e+00 : f32, te.name = "scale", te.role = #te.role<state>, te.slots = ["attn.c_attn.input", "attn.c_attn.weight", "attn.c_attn.grad_output", "attn.c_proj.input", "attn.c_proj.weight", "attn.c_proj.grad_output", "mlp.c_fc.input", "mlp.c_fc.weight", "mlp.c_fc.grad_output", "mlp.c_proj.input", "mlp.c_proj.weight", "mlp.c_proj.grad_output"]}, %arg1: !t6 {te.name = "amax_history", te.role = #te.role<state>}) -> (!t5 {te.name = "scale", te.role = #te.role<state>}, !t6 {te.name = "amax_history", te.role = #te.role<state>}) {
    %0 = te.all_reduce  max %arg1 over <"tp", 2> : (!t6) -> !t6
    %new_scales, %new_history = te.update_scale  max %arg0, %0 {limits = array<f32: 4.480000e+02, 4.480000e+02, 5.734400e+04, 4.480000e+02, 4.480000e+02, 5.734400e+04, 4.480000e+02, 4.480000e+02, 5.734400e+04, 4.480000e+02, 4.480000e+02, 5.734400e+04>} : (!t5, !t6) -> (!t5, !t6)
    return %new_scales, %new_history : !t5, !t6
  }
  func.func @quantize_weights(%arg0: !t22 {te.name = "attn.c_attn.weight", te.role = #te.role<parameter>, te.sharding = [#te.split<axis 1 over <"tp", 2> parts [8, 8, 8]>]}, %arg1: !t5 {te.initial = 1.000000e+00 : f32, te.name = "scale", te.role = #te.role<state>, te.slots = ["attn.c_attn.input", "attn.c_attn.weight", "attn.c_attn.grad_output", "attn.c_proj.input", "attn.c_proj.weight", "attn.c_proj.grad_output", "mlp.c_fc.input", "mlp.c_fc.weight", "mlp.c_fc.grad_output", "mlp.c_proj.input", "mlp.c_proj.weight", "mlp.c_proj.grad_output"]}, %arg2: !t23 {te.name = "attn.c_proj.weight", te.role = #te.role<parameter>, te.sharding = [#te.split<axis 0 over <"tp", 2>>]}, %arg3: !t24 {te.name = "mlp.c_fc.weight", te.role = #te.role<parameter>, te.sharding = [#te.split<axis 1 over <"tp", 2>>]}, %arg4: !t25 {te.name = "mlp.c_proj.weight", te.role = #te.role<parameter>, te.sharding = [#te.split<axis 0 over <"tp", 2>>]}, %arg5: !t6 {te.name = "amax_history", te.role = #te.role<state>}, %arg6: i1 {te.name = "record", te.role = #te.role<record>}) -> (!q0 {te.name = "attn.c_attn.prepared_weight", te.role = #te.role<prepared_weight>}, !q1 {te.name = "attn.c_proj.prepared_weight", te.role = #te.role<prepared_weight>}, !q2 {te.name = "mlp.c_fc.prepared_weight", te.role = #te.role<prepared_weight>}, !q3 {te.name = "mlp.c_proj.prepared_weight", te.role = #te.role<prepared_weight>}, !q8 {te.name = "mlp.c_proj.prepared_weight_1", te.role = #te.role<prepared_weight>}, !q9 {te.name = "mlp.c_fc.prepared_weight_1", te.role = #te.role<prepared_weight>}, !q10 {te.name = "attn.c_proj.prepared_weight_1", te.role = #te.role<prepared_weight>}, !q11 {te.name = "attn.c_attn.prepared_weight_1", te.role = #te.role<prepared_weight>}, !t6 {te.name = "amax_history", te.role = #te.role<state>}, !t18 {te.name = "stats.attn.c_attn.weight.amax", te.role = #te.role<statistic>}, !t19 {te.name = "stats.attn.c_attn.weight.counts", te.role = #te.role<statistic>}, !t18 {te.name = "stats.attn.c_proj.weight.amax", te.role = #te.role<statistic>}, !t19 {te.name = "stats.attn.c_proj.weight.counts", te.role = #te.role<statistic>}, !t18 {te.name = "stats.mlp.c_fc.weight.amax", te.role = #te.role<statistic>}, !t19 {te.name = "stats.mlp.c_fc.weight.counts", te.role = #te.role<statistic>}, !t18 {te.name = "stats.mlp.c_proj.weight.amax", te.role = #te.role<statistic>}, !t19 {te.name = "stats.mlp.c_proj.weight.counts", te.role = #te.role<statistic>}) {
    %0 = te.read_scale %arg1[1] : (!t5) -> !t18
    %1 = te.amax %arg0 : (!t22) -> !t18
    %2:3 = te.quantize %arg0, %0 : (!t22, !t18) -> (!q11, !q0, !t19)
    %3 = te.read_scale %arg1[4] : (!t5) -> !t18
    %4 = te.amax %arg2 : (!t23) -> !t18
    %5:3 = te.quantize %arg2, %3 : (!t23, !t18) -> (!q10, !q1, !t19)
    %6 = te.read_scale %arg1[7] : (!t5) -> !t18
    %7 = te.amax %arg3 : (!t24) -> !t18
    %8:3 = te.quantize %arg3, %6 : (!t24, !t18) -> (!q9, !q2, !t19)
    %9 = te.read_scale %arg1[10] : (!t5) -> !t18
    %10 = te.amax %arg4 : (!t25) -> !t18
    %11:3 = te.quantize %arg4, %9 : (!t25, !t18) -> (!q8, !q3, !t19)
    %12 = te.amax %arg0 : (!t22) -> !t18
    %13 = te.record_amax %arg5[1], %12 if %arg6 : (!t6, !t18, i1) -> !t6
    %14 = te.amax %arg2 : (!t23) -> !t18
    %15 = te.record_amax %13[4], %14 if %arg6 : (!t6, !t18, i1) -> !t6
    %16 = te.amax %arg3 : (!t24) -> !t18
    %17 = te.record_amax %15[7], %16 if %arg6 : (!t6, !t18, i1) -> !t6
    %18 = te.amax %arg4 : (!t25) -> !t18
    %19 = te.record_amax %17[10], %18 if %arg6 : (!t6, !t18, i1) -> !t6
    return %2#1, %5#1, %8#1, %11#1, %11#0, %8#0, %5#0, %2#0, %19, %1, %2#2, %4, %5#2, %7, %8#2, %10, %11#2 : !q0, !q1, !q2, !q3, !q8, !q9, !q10, !q11, !t6, !t18, !t19, !t18, !t19, !t18, !t19, !t18, !t19
  }
}
