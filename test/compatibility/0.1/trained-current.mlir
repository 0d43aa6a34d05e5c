!t0 = tensor<2x2x32xbf16>
!t1 = tensor<2x4xi32>
!t2 = tensor<32xbf16>
!t3 = tensor<16x32xbf16>
!t4 = tensor<32x16xbf16>
!t5 = tensor<f32>
!t6 = tensor<2x2x32xf8E4M3FN>
!t7 = tensor<48x32xf8E4M3FN>
!t8 = tensor<4x2x2x8xbf16>
!t9 = tensor<2x8x8xbf16>
!t10 = tensor<2x1x8xf32>
!t11 = tensor<4x2x16xf8E4M3FN>
!t12 = tensor<32x16xf8E4M3FN>
!t13 = tensor<32x32xf8E4M3FN>
!t14 = tensor<4x2x32xbf16>
!t15 = tensor<48x32xbf16>
!t16 = tensor<32x32xbf16>
!t17 = tensor<2x2x48xbf16>
!t18 = tensor<4x2x48xbf16>
!t19 = tensor<2x2x2x48xbf16>
!t20 = tensor<2x4x48xbf16>
!t21 = tensor<2x4x16xbf16>
!t22 = tensor<8x2x8xbf16>
!t23 = tensor<2x4x2x8xbf16>
!t24 = tensor<2x2x2x16xbf16>
!t25 = tensor<4x2x16xbf16>
!t26 = tensor<2x2x16xf8E4M3FN>
!t27 = tensor<4x2x16xf32>
!t28 = tensor<4x2x32xf8E4M3FN>
!t29 = tensor<2x2x32xf8E5M2>
!t30 = tensor<2x2x16xbf16>
!t31 = tensor<4x2x32xf8E5M2>
!t32 = tensor<4x2x32xf32>
!t33 = tensor<4x2x48xf8E5M2>
!q0 = !te.quantized<!t6, rowwise>
!q1 = !te.quantized<!t7, columnwise>
!q2 = !te.quantized<!t11, columnwise>
!q3 = !te.quantized<!t12, columnwise>
!q4 = !te.quantized<!t13, columnwise>
!q5 = !te.quantized<!t7, rowwise>
!q6 = !te.quantized<!t12, rowwise>
!q7 = !te.quantized<!t13, rowwise>
!q8 = !te.quantized<!t11, rowwise>
!q9 = !te.quantized<!t26, rowwise>
!q10 = !te.quantized<!t28, rowwise>
!q11 = !te.quantized<!t29, rowwise>
!q12 = !te.quantized<!t31, rowwise>
!q13 = !te.quantized<!t31, columnwise>
!q14 = !te.quantized<!t28, columnwise>
module {
  func.func @forward(%arg0: !t0 {te.name = "x", te.role = #te.role<input>, te.sharding = [#te.split<axis 1 over <"tp", 2>>, #te.split<axis 1 over <"cp", 2>>]}, %arg1: !t1 {te.name = "positions", te.role = #te.role<input>, te.sharding = [#te.split<axis 1 over <"cp", 2> parts [2, 2]>]}, %arg2: !t2 {te.name = "input_layernorm.weight", te.role = #te.role<parameter>}, %arg3: !t3 {te.name = "self_attn.q_proj.weight", te.role = #te.role<parameter>, te.sharding = [#te.split<axis 0 over <"tp", 2>>]}, %arg4: !t3 {te.name = "self_attn.k_proj.weight", te.role = #te.role<parameter>, te.sharding = [#te.split<axis 0 over <"tp", 2>>]}, %arg5: !t3 {te.name = "self_attn.v_proj.weight", te.role = #te.role<parameter>, te.sharding = [#te.split<axis 0 over <"tp", 2>>]}, %arg6: !t4 {te.name = "self_attn.o_proj.weight", te.role = #te.role<parameter>, te.sharding = [#te.split<axis 1 over <"tp", 2>>]}, %arg7: !t2 {te.name = "post_attention_layernorm.weight", te.role = #te.role<parameter>}, %arg8: !t3 {te.name = "mlp.gate_proj.weight", te.role = #te.role<parameter>, te.sharding = [#te.split<axis 0 over <"tp", 2>>]}, %arg9: !t3 {te.name = "mlp.up_proj.weight", te.role = #te.role<parameter>, te.sharding = [#te.split<axis 0 over <"tp", 2>>]}, %arg10: !t4 {te.name = "mlp.down_proj.weight", te.role = #te.role<parameter>, te.sharding = [#te.split<axis 1 over <"tp", 2>>]}) -> (!t0 {te.name = "y", te.role = #te.role<output>, te.sharding = [#te.split<axis 1 over <"tp", 2>>, #te.split<axis 1 over <"cp", 2>>]}, !t5 {te.name = "saved.0", te.role = #te.role<saved>}, !q0 {te.name = "saved.1", te.role = #te.role<saved>}, !q1 {te.name = "saved.2", te.role = #te.role<saved>}, !t8 {te.name = "saved.3", te.role = #te.role<saved>}, !t8 {te.name = "saved.4", te.role = #te.role<saved>}, !t8 {te.name = "saved.5", te.role = #te.role<saved>}, !t9 {te.name = "saved.6", te.role = #te.role<saved>}, !t10 {te.name = "saved.7", te.role = #te.role<saved>}, !q2 {te.name = "saved.8", te.role = #te.role<saved>}, !q3 {te.name = "saved.9", te.role = #te.role<saved>}, !t0 {te.name = "saved.10", te.role = #te.role<saved>}, !t5 {te.name = "saved.11", te.role = #te.role<saved>}, !q0 {te.name = "saved.12", te.role = #te.role<saved>}, !q4 {te.name = "saved.13", te.role = #te.role<saved>}, !t14 {te.name = "saved.14", te.role = #te.role<saved>}, !q2 {te.name = "saved.15", te.role = #te.role<saved>}, !q3 {te.name = "saved.16", te.role = #te.role<saved>}) {
    %0 = te.norm  rms %arg0, %arg2 {epsilon = 9.99999997E-7 : f32} : (!t0, !t2) -> !t0
    %1 = te.concat %arg3, %arg4, %arg5 axis 0 : (!t3, !t3, !t3) -> !t15
    %2 = te.amax %0 : (!t0) -> !t5
    %3 = te.amax %1 : (!t15) -> !t5
    %4 = te.compute_scale %3 for f8E4M3FN : (!t5) -> !t5
    %5:2 = te.quantize %1, %4 : (!t15, !t5) -> (!q5, !q1)
    %6 = te.amax %arg6 : (!t4) -> !t5
    %7 = te.compute_scale %6 for f8E4M3FN : (!t5) -> !t5
    %8:2 = te.quantize %arg6, %7 : (!t4, !t5) -> (!q6, !q3)
    %9 = te.concat %arg8, %arg9 axis 0 : (!t3, !t3) -> !t16
    %10 = te.amax %9 : (!t16) -> !t5
    %11 = te.compute_scale %10 for f8E4M3FN : (!t5) -> !t5
    %12:2 = te.quantize %9, %11 : (!t16, !t5) -> (!q7, !q4)
    %13 = te.amax %arg10 : (!t4) -> !t5
    %14 = te.compute_scale %13 for f8E4M3FN : (!t5) -> !t5
    %15:2 = te.quantize %arg10, %14 : (!t4, !t5) -> (!q6, !q3)
    %16 = te.all_reduce  max %2 over <"tp", 2> : (!t5) -> !t5
    %17 = te.compute_scale %16 for f8E4M3FN : (!t5) -> !t5
    %18 = te.quantize %0, %17 : (!t0, !t5) -> !q0
    %19 = te.ring_exchange start %18 shifts [1] over <"tp", 2> : (!q0) -> !q0
    %20 = te.scaled_gemm  fprop %18, %5#0 {fast_accumulation, layer = "self_attn.qkv_proj"} : (!q0, !q5) -> !t17
    %21 = te.wait %19 : (!q0) -> !q0
    %22 = te.scaled_gemm  fprop %21, %5#0 {fast_accumulation, layer = "self_attn.qkv_proj"} : (!q0, !q5) -> !t17
    %23 = te.assemble %20, %22 over <"tp", 2> : (!t17, !t17) -> !t18
    %24 = te.reshape %23 : (!t18) -> !t19
    %25 = te.transpose %24 [1, 0, 2, 3] : (!t19) -> !t19
    %26 = te.reshape %25 : (!t19) -> !t20
    %27 = te.slice %26 axis 2 from 0 : (!t20) -> !t21
    %28 = te.slice %26 axis 2 from 16 : (!t20) -> !t21
    %29 = te.slice %26 axis 2 from 32 : (!t20) -> !t21
    %30 = te.rope %27, %arg1 {base = 1.000000e+04 : f64, head_dim = 8 : i64} : (!t21, !t1) -> !t21
    %31 = te.rope %28, %arg1 {base = 1.000000e+04 : f64, head_dim = 8 : i64} : (!t21, !t1) -> !t21
    %32 = te.reshape %30 : (!t21) -> !t22
    %33 = te.transpose %32 [1, 0, 2] : (!t22) -> !t9
    %34 = te.reshape %31 : (!t21) -> !t22
    %35 = te.transpose %34 [1, 0, 2] : (!t22) -> !t9
    %36 = te.reshape %29 : (!t21) -> !t22
    %37 = te.transpose %36 [1, 0, 2] : (!t22) -> !t9
    %38 = te.all_to_all %33 over <"cp", 2> : (!t9) -> !t9
    %39 = te.all_to_all %35 over <"cp", 2> : (!t9) -> !t9
    %40 = te.all_to_all %37 over <"cp", 2> : (!t9) -> !t9
    %41 = te.reshape %38 : (!t9) -> !t23
    %42 = te.transpose %41 [1, 0, 2, 3] : (!t23) -> !t8
    %43 = te.reshape %42 : (!t8) -> !t9
    %44 = te.reshape %39 : (!t9) -> !t23
    %45 = te.transpose %44 [1, 0, 2, 3] : (!t23) -> !t8
    %46 = te.reshape %45 : (!t8) -> !t9
    %47 = te.reshape %40 : (!t9) -> !t23
    %48 = te.transpose %47 [1, 0, 2, 3] : (!t23) -> !t8
    %49 = te.reshape %48 : (!t8) -> !t9
    %output, %log_sum_exp = te.attention %43, %46, %49 <heads = 1, kv_heads = 1, causal = true> : (!t9, !t9, !t9) -> (!t9, !t10)
    %50 = te.reshape %output : (!t9) -> !t8
    %51 = te.transpose %50 [1, 0, 2, 3] : (!t8) -> !t23
    %52 = te.reshape %51 : (!t23) -> !t9
    %53 = te.all_to_all %52 over <"cp", 2> : (!t9) -> !t9
    %54 = te.transpose %53 [1, 0, 2] : (!t9) -> !t22
    %55 = te.reshape %54 : (!t22) -> !t24
    %56 = te.transpose %55 [1, 0, 2, 3] : (!t24) -> !t24
    %57 = te.reshape %56 : (!t24) -> !t25
    %58 = te.amax %57 : (!t25) -> !t5
    %59 = te.compute_scale %58 for f8E4M3FN : (!t5) -> !t5
    %60:2 = te.quantize %57, %59 : (!t25, !t5) -> (!q8, !q2)
    %61 = te.chunk %60#0 shift 1 over <"tp", 2> : (!q8) -> !q9
    %62 = te.scaled_gemm  fprop %61, %8#0 {fast_accumulation, layer = "self_attn.o_proj"} : (!q9, !q6) -> !t0
    %63 = te.ring_exchange start %62 shifts [1] over <"tp", 2> : (!t0) -> !t0
    %64 = te.chunk %60#0 over <"tp", 2> : (!q8) -> !q9
    %65 = te.scaled_gemm  fprop %64, %8#0 {fast_accumulation, layer = "self_attn.o_proj"} : (!q9, !q6) -> !t0
    %66 = te.wait %63 : (!t0) -> !t0
    %67 = te.add %66, %65 : (!t0, !t0) -> !t0
    %68 = te.add %arg0, %67 : (!t0, !t0) -> !t0
    %69 = te.norm  rms %68, %arg7 {epsilon = 9.99999997E-7 : f32} : (!t0, !t2) -> !t0
    %70 = te.amax %69 : (!t0) -> !t5
    %71 = te.all_reduce  max %70 over <"tp", 2> : (!t5) -> !t5
    %72 = te.compute_scale %71 for f8E4M3FN : (!t5) -> !t5
    %73 = te.quantize %69, %72 : (!t0, !t5) -> !q0
    %74 = te.ring_exchange start %73 shifts [1] over <"tp", 2> : (!q0) -> !q0
    %75 = te.scaled_gemm  fprop %73, %12#0 {fast_accumulation, layer = "mlp.gate_up_proj"} : (!q0, !q7) -> !t0
    %76 = te.wait %74 : (!q0) -> !q0
    %77 = te.scaled_gemm  fprop %76, %12#0 {fast_accumulation, layer = "mlp.gate_up_proj"} : (!q0, !q7) -> !t0
    %78 = te.assemble %75, %77 over <"tp", 2> : (!t0, !t0) -> !t14
    %79 = te.activation  swiglu %78 : (!t14) -> !t27
    %80 = te.convert %79 : (!t27) -> !t25
    %81 = te.amax %79 : (!t27) -> !t5
    %82 = te.compute_scale %81 for f8E4M3FN : (!t5) -> !t5
    %83:2 = te.quantize %80, %82 : (!t25, !t5) -> (!q8, !q2)
    %84 = te.chunk %83#0 shift 1 over <"tp", 2> : (!q8) -> !q9
    %85 = te.scaled_gemm  fprop %84, %15#0 {fast_accumulation, layer = "mlp.down_proj"} : (!q9, !q6) -> !t0
    %86 = te.ring_exchange start %85 shifts [1] over <"tp", 2> : (!t0) -> !t0
    %87 = te.chunk %83#0 over <"tp", 2> : (!q8) -> !q9
    %88 = te.scaled_gemm  fprop %87, %15#0 {fast_accumulation, layer = "mlp.down_proj"} : (!q9, !q6) -> !t0
    %89 = te.wait %86 : (!t0) -> !t0
    %90 = te.add %89, %88 : (!t0, !t0) -> !t0
    %91 = te.add %68, %90 : (!t0, !t0) -> !t0
    return %91, %17, %18, %5#1, %42, %45, %48, %output, %log_sum_exp, %60#1, %8#1, %68, %72, %73, %12#1, %78, %83#1, %15#1 : !t0, !t5, !q0, !q1, !t8, !t8, !t8, !t9, !t10, !q2, !q3, !t0, !t5, !q0, !q4, !t14, !q2, !q3
  }
  func.func @backward(%arg0: !t0 {te.name = "grad.y", te.role = #te.role<output_gradient>, te.sharding = [#te.split<axis 1 over <"tp", 2>>, #te.split<axis 1 over <"cp", 2>>]}, %arg1: !t0 {te.name = "x", te.role = #te.role<input>}, %arg2: !t1 {te.name = "positions", te.role = #te.role<input>}, %arg3: !t2 {te.name = "input_layernorm.weight", te.role = #te.role<parameter>}, %arg4: !t2 {te.name = "post_attention_layernorm.weight", te.role = #te.role<parameter>}, %arg5: !t5 {te.name = "saved.0", te.role = #te.role<saved>}, %arg6: !q0 {te.name = "saved.1", te.role = #te.role<saved>}, %arg7: !q1 {te.name = "saved.2", te.role = #te.role<saved>}, %arg8: !t8 {te.name = "saved.3", te.role = #te.role<saved>}, %arg9: !t8 {te.name = "saved.4", te.role = #te.role<saved>}, %arg10: !t8 {te.name = "saved.5", te.role = #te.role<saved>}, %arg11: !t9 {te.name = "saved.6", te.role = #te.role<saved>}, %arg12: !t10 {te.name = "saved.7", te.role = #te.role<saved>}, %arg13: !q2 {te.name = "saved.8", te.role = #te.role<saved>}, %arg14: !q3 {te.name = "saved.9", te.role = #te.role<saved>}, %arg15: !t0 {te.name = "saved.10", te.role = #te.role<saved>}, %arg16: !t5 {te.name = "saved.11", te.role = #te.role<saved>}, %arg17: !q0 {te.name = "saved.12", te.role = #te.role<saved>}, %arg18: !q4 {te.name = "saved.13", te.role = #te.role<saved>}, %arg19: !t14 {te.name = "saved.14", te.role = #te.role<saved>}, %arg20: !q2 {te.name = "saved.15", te.role = #te.role<saved>}, %arg21: !q3 {te.name = "saved.16", te.role = #te.role<saved>}) -> (!t0 {te.name = "grad.x", te.role = #te.role<gradient>, te.sharding = [#te.split<axis 1 over <"tp", 2>>, #te.split<axis 1 over <"cp", 2>>]}, !t2 {te.name = "grad.input_layernorm.weight", te.role = #te.role<gradient>}, !t3 {te.name = "grad.self_attn.q_proj.weight", te.role = #te.role<gradient>, te.sharding = [#te.split<axis 0 over <"tp", 2>>]}, !t3 {te.name = "grad.self_attn.k_proj.weight", te.role = #te.role<gradient>, te.sharding = [#te.split<axis 0 over <"tp", 2>>]}, !t3 {te.name = "grad.self_attn.v_proj.weight", te.role = #te.role<gradient>, te.sharding = [#te.split<axis 0 over <"tp", 2>>]}, !t4 {te.name = "grad.self_attn.o_proj.weight", te.role = #te.role<gradient>, te.sharding = [#te.split<axis 1 over <"tp", 2>>]}, !t2 {te.name = "grad.post_attention_layernorm.weight", te.role = #te.role<gradient>}, !t3 {te.name = "grad.mlp.gate_proj.weight", te.role = #te.role<gradient>, te.sharding = [#te.split<axis 0 over <"tp", 2>>]}, !t3 {te.name = "grad.mlp.up_proj.weight", te.role = #te.role<gradient>, te.sharding = [#te.split<axis 0 over <"tp", 2>>]}, !t4 {te.name = "grad.mlp.down_proj.weight", te.role = #te.role<gradient>, te.sharding = [#te.split<axis 1 over <"tp", 2>>]}) {
    %0 = te.amax %arg0 : (!t0) -> !t5
    %1 = te.reshape %arg8 : (!t8) -> !t9
    %2 = te.reshape %arg9 : (!t8) -> !t9
    %3 = te.reshape %arg10 : (!t8) -> !t9
    %4 = te.all_reduce  max %0 over <"tp", 2> : (!t5) -> !t5
    %5 = te.all_gather start %arg17 over <"tp", 2> : (!q0) -> !q10
    %6 = te.all_gather start %arg6 over <"tp", 2> : (!q0) -> !q10
    %7 = te.compute_scale %4 for f8E5M2 : (!t5) -> !t5
    %8 = te.quantize %arg0, %7 : (!t0, !t5) -> !q11
    %9 = te.ring_exchange start %8 shifts [1] over <"tp", 2> : (!q11) -> !q11
    %10 = te.scaled_gemm  dgrad %8, %arg21 {layer = "mlp.down_proj"} : (!q11, !q3) -> !t30
    %11 = te.wait %9 : (!q11) -> !q11
    %12 = te.assemble %8, %11 over <"tp", 2> : (!q11, !q11) -> !q12
    %13 = te.dequantize %12 : (!q12) -> !t32
    %14 = te.quantize %13, %7 : (!t32, !t5) -> !q13
    %15 = te.scaled_gemm  dgrad %11, %arg21 {layer = "mlp.down_proj"} : (!q11, !q3) -> !t30
    %16 = te.assemble %10, %15 over <"tp", 2> : (!t30, !t30) -> !t25
    %17 = te.activation_grad  swiglu %16, %arg19 : (!t25, !t14) -> !t14
    %18 = te.amax %17 : (!t14) -> !t5
    %19 = te.compute_scale %18 for f8E5M2 : (!t5) -> !t5
    %20:2 = te.quantize %17, %19 : (!t14, !t5) -> (!q12, !q13)
    %21 = te.scaled_gemm  wgrad %14, %arg20 {layer = "mlp.down_proj"} : (!q13, !q2) -> !t4
    %22 = te.all_reduce start  sum %21 over <"cp", 2> : (!t4) -> !t4
    %23 = te.scaled_gemm  dgrad %20#0, %arg18 {layer = "mlp.gate_up_proj"} : (!q12, !q4) -> !t14
    %24 = te.reduce_scatter start %23 over <"tp", 2> : (!t14) -> !t0
    %25 = te.wait %5 : (!q10) -> !q10
    %26 = te.dequantize %25 : (!q10) -> !t32
    %27 = te.quantize %26, %arg16 : (!t32, !t5) -> !q14
    %28 = te.scaled_gemm  wgrad %20#1, %27 {layer = "mlp.gate_up_proj"} : (!q13, !q14) -> !t16
    %29 = te.all_reduce start  sum %28 over <"cp", 2> : (!t16) -> !t16
    %30 = te.wait %24 : (!t0) -> !t0
    %input_grad, %gamma_grad = te.norm_grad  rms %30, %arg15, %arg4 {epsilon = 9.99999997E-7 : f32} : (!t0, !t0, !t2) -> (!t0, !t2)
    %31 = te.add %arg0, %input_grad : (!t0, !t0) -> !t0
    %32 = te.amax %31 : (!t0) -> !t5
    %33 = te.all_reduce  max %32 over <"tp", 2> : (!t5) -> !t5
    %34 = te.all_reduce start  sum %gamma_grad over <"cp", 2> : (!t2) -> !t2
    %35 = te.compute_scale %33 for f8E5M2 : (!t5) -> !t5
    %36 = te.quantize %31, %35 : (!t0, !t5) -> !q11
    %37 = te.ring_exchange start %36 shifts [1] over <"tp", 2> : (!q11) -> !q11
    %38 = te.scaled_gemm  dgrad %36, %arg14 {layer = "self_attn.o_proj"} : (!q11, !q3) -> !t30
    %39 = te.wait %37 : (!q11) -> !q11
    %40 = te.assemble %36, %39 over <"tp", 2> : (!q11, !q11) -> !q12
    %41 = te.dequantize %40 : (!q12) -> !t32
    %42 = te.quantize %41, %35 : (!t32, !t5) -> !q13
    %43 = te.scaled_gemm  dgrad %39, %arg14 {layer = "self_attn.o_proj"} : (!q11, !q3) -> !t30
    %44 = te.assemble %38, %43 over <"tp", 2> : (!t30, !t30) -> !t25
    %45 = te.reshape %44 : (!t25) -> !t24
    %46 = te.transpose %45 [1, 0, 2, 3] : (!t24) -> !t24
    %47 = te.reshape %46 : (!t24) -> !t22
    %48 = te.transpose %47 [1, 0, 2] : (!t22) -> !t9
    %49 = te.all_to_all start %48 over <"cp", 2> : (!t9) -> !t9
    %50 = te.scaled_gemm  wgrad %42, %arg13 {layer = "self_attn.o_proj"} : (!q13, !q2) -> !t4
    %51 = te.all_reduce start  sum %50 over <"cp", 2> : (!t4) -> !t4
    %52 = te.wait %49 : (!t9) -> !t9
    %53 = te.reshape %52 : (!t9) -> !t23
    %54 = te.transpose %53 [1, 0, 2, 3] : (!t23) -> !t8
    %55 = te.reshape %54 : (!t8) -> !t9
    %query_grad, %key_grad, %value_grad = te.attention_grad %55, %arg11, %arg12, %1, %2, %3 <heads = 1, kv_heads = 1, causal = true> : (!t9, !t9, !t10, !t9, !t9, !t9) -> (!t9, !t9, !t9)
    %56 = te.reshape %value_grad : (!t9) -> !t8
    %57 = te.transpose %56 [1, 0, 2, 3] : (!t8) -> !t23
    %58 = te.reshape %57 : (!t23) -> !t9
    %59 = te.reshape %key_grad : (!t9) -> !t8
    %60 = te.transpose %59 [1, 0, 2, 3] : (!t8) -> !t23
    %61 = te.reshape %60 : (!t23) -> !t9
    %62 = te.reshape %query_grad : (!t9) -> !t8
    %63 = te.transpose %62 [1, 0, 2, 3] : (!t8) -> !t23
    %64 = te.reshape %63 : (!t23) -> !t9
    %65 = te.all_to_all %58 over <"cp", 2> : (!t9) -> !t9
    %66 = te.all_to_all %61 over <"cp", 2> : (!t9) -> !t9
    %67 = te.all_to_all %64 over <"cp", 2> : (!t9) -> !t9
    %68 = te.transpose %67 [1, 0, 2] : (!t9) -> !t22
    %69 = te.reshape %68 : (!t22) -> !t21
    %70 = te.rope %69, %arg2 {base = 1.000000e+04 : f64, head_dim = 8 : i64, inverse} : (!t21, !t1) -> !t21
    %71 = te.transpose %66 [1, 0, 2] : (!t9) -> !t22
    %72 = te.reshape %71 : (!t22) -> !t21
    %73 = te.rope %72, %arg2 {base = 1.000000e+04 : f64, head_dim = 8 : i64, inverse} : (!t21, !t1) -> !t21
    %74 = te.transpose %65 [1, 0, 2] : (!t9) -> !t22
    %75 = te.reshape %74 : (!t22) -> !t21
    %76 = te.concat %70, %73, %75 axis 2 : (!t21, !t21, !t21) -> !t20
    %77 = te.reshape %76 : (!t20) -> !t19
    %78 = te.transpose %77 [1, 0, 2, 3] : (!t19) -> !t19
    %79 = te.reshape %78 : (!t19) -> !t18
    %80 = te.amax %79 : (!t18) -> !t5
    %81 = te.compute_scale %80 for f8E5M2 : (!t5) -> !t5
    %82:2 = te.quantize %79, %81 : (!t18, !t5) -> (!te.quantized<!t33, rowwise>, !te.quantized<!t33, columnwise>)
    %83 = te.scaled_gemm  dgrad %82#0, %arg7 {layer = "self_attn.qkv_proj"} : (!te.quantized<!t33, rowwise>, !q1) -> !t14
    %84 = te.reduce_scatter start %83 over <"tp", 2> : (!t14) -> !t0
    %85 = te.wait %6 : (!q10) -> !q10
    %86 = te.dequantize %85 : (!q10) -> !t32
    %87 = te.quantize %86, %arg5 : (!t32, !t5) -> !q14
    %88 = te.scaled_gemm  wgrad %82#1, %87 {layer = "self_attn.qkv_proj"} : (!te.quantized<!t33, columnwise>, !q14) -> !t15
    %89 = te.all_reduce  sum %88 over <"cp", 2> : (!t15) -> !t15
    %90 = te.wait %84 : (!t0) -> !t0
    %input_grad_0, %gamma_grad_1 = te.norm_grad  rms %90, %arg1, %arg3 {epsilon = 9.99999997E-7 : f32} : (!t0, !t0, !t2) -> (!t0, !t2)
    %91 = te.add %31, %input_grad_0 : (!t0, !t0) -> !t0
    %92 = te.all_reduce  sum %gamma_grad_1 over <"cp", 2> : (!t2) -> !t2
    %93 = te.all_reduce  sum %92 over <"tp", 2> : (!t2) -> !t2
    %94 = te.wait %34 : (!t2) -> !t2
    %95 = te.all_reduce  sum %94 over <"tp", 2> : (!t2) -> !t2
    %96 = te.wait %22 : (!t4) -> !t4
    %97 = te.wait %29 : (!t16) -> !t16
    %98 = te.slice %97 axis 0 from 0 : (!t16) -> !t3
    %99 = te.slice %97 axis 0 from 16 : (!t16) -> !t3
    %100 = te.wait %51 : (!t4) -> !t4
    %101 = te.slice %89 axis 0 from 0 : (!t15) -> !t3
    %102 = te.slice %89 axis 0 from 16 : (!t15) -> !t3
    %103 = te.slice %89 axis 0 from 32 : (!t15) -> !t3
    return %91, %93, %101, %102, %103, %100, %95, %98, %99, %96 : !t0, !t2, !t3, !t3, !t3, !t4, !t2, !t3, !t3, !t4
  }
}
