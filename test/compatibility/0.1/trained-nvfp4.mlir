!t0 = tensor<?x64xbf16, #te.dims<tokens: 48>>
!t1 = tensor<96x64xbf16>
!t2 = tensor<96xbf16>
!t3 = tensor<?x96xbf16, #te.dims<tokens: 48>>
!t4 = tensor<?x64xf4E2M1FN, #te.dims<tokens: 48>>
!t5 = tensor<96x64xf4E2M1FN>
!t6 = tensor<f32>
!t7 = tensor<2xi64>
!t8 = tensor<?x96xf4E2M1FN, #te.dims<tokens: 48>>
!q0 = !te.quantized<!t4, columnwise, 16x1xf8E4M3FN>
!q1 = !te.quantized<!t5, columnwise, 16x16xf8E4M3FN>
module {
  func.func @forward(%arg0: !t0 {te.name = "x"}, %arg1: !t1 {te.name = "weight", te.role = #te.role<parameter>}, %arg2: !t2 {te.name = "bias", te.role = #te.role<parameter>}) -> (!t3 {te.name = "y"}, !q0 {te.name = "saved.0", te.role = #te.role<saved>}, !q1 {te.name = "saved.1", te.role = #te.role<saved>}) {
    %0 = te.amax %arg0 : (!t0) -> !t6
    %1 = te.amax %arg0 {hadamard} : (!t0) -> !t6
    %copy = te.block_quantize %arg0 amax %0 : (!t0, !t6) -> !te.quantized<!t4, rowwise, 1x16xf8E4M3FN>
    %copy_0 = te.block_quantize %arg0 amax %1 {hadamard} : (!t0, !t6) -> !q0
    %2 = te.amax %arg1 : (!t1) -> !t6
    %copy_1 = te.block_quantize %arg1 amax %2 : (!t1, !t6) -> !te.quantized<!t5, rowwise, 16x16xf8E4M3FN>
    %copy_2 = te.block_quantize %arg1 amax %2 : (!t1, !t6) -> !q1
    %3 = te.scaled_gemm  fprop %copy, %copy_1, %arg2 {layer = "linear"} : (!te.quantized<!t4, rowwise, 1x16xf8E4M3FN>, !te.quantized<!t5, rowwise, 16x16xf8E4M3FN>, !t2) -> !t3
    return %3, %copy_0, %copy_2 : !t3, !q0, !q1
  }
  func.func @backward(%arg0: !t3 {te.name = "grad.y", te.role = #te.role<output_gradient>}, %arg1: !t7 {te.name = "rounding_seed", te.role = #te.role<input>}, %arg2: !q0 {te.name = "saved.0", te.role = #te.role<saved>}, %arg3: !q1 {te.name = "saved.1", te.role = #te.role<saved>}) -> (!t0 {te.name = "grad.x", te.role = #te.role<gradient>}, !t1 {te.name = "grad.weight", te.role = #te.role<gradient>}, !t2 {te.name = "grad.bias", te.role = #te.role<gradient>}) {
    %0 = te.column_sum %arg0 : (!t3) -> !t2
    %1 = te.amax %arg0 : (!t3) -> !t6
    %2 = te.amax %arg0 {hadamard} : (!t3) -> !t6
    %copy = te.block_quantize %arg0 amax %1 seed %arg1 {stream = 65536 : i64} : (!t3, !t6, !t7) -> !te.quantized<!t8, rowwise, 1x16xf8E4M3FN>
    %copy_0 = te.block_quantize %arg0 amax %2 seed %arg1 {hadamard, stream = 65537 : i64} : (!t3, !t6, !t7) -> !te.quantized<!t8, columnwise, 16x1xf8E4M3FN>
    %3 = te.scaled_gemm  dgrad %copy, %arg3 {layer = "linear"} : (!te.quantized<!t8, rowwise, 1x16xf8E4M3FN>, !q1) -> !t0
    %4 = te.scaled_gemm  wgrad %copy_0, %arg2 {layer = "linear"} : (!te.quantized<!t8, columnwise, 16x1xf8E4M3FN>, !q0) -> !t1
    return %3, %4, %0 : !t0, !t1, !t2
  }
}
