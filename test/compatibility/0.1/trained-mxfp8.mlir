!t0 = tensor<64x128xf8E4M3FN>
!t1 = tensor<2x128x32xbf16>
!t2 = tensor<1xi32>
!t3 = tensor<64x32xbf16>
!t4 = tensor<2x128x32xf8E4M3FN>
!t5 = tensor<64x128xbf16>
!t6 = tensor<64x32xf8E4M3FN>
!q0 = !te.quantized<!t0, rowwise, 1x32xf8E8M0FNU>
!q1 = !te.quantized<!t0, columnwise, 32x1xf8E8M0FNU, groups 2>
!q2 = !te.quantized<!t4, rowwise, 1x32xf8E8M0FNU, stacked>
module {
  func.func @forward(%arg0: !q0 {te.name = "x"}, %arg1: !t1 {te.name = "w", te.role = #te.role<parameter>}, %arg2: tensor<2xi32> {te.name = "sizes"}, %arg3: !t2 {te.name = "error_flags", te.role = #te.role<state>}) -> (!t3 {te.name = "y"}, !te.groups<2 of 64> {te.name = "saved.0", te.role = #te.role<saved>}, !q1 {te.name = "saved.1", te.role = #te.role<saved>}, !q2 {te.name = "saved.2", te.role = #te.role<saved>}, !t2 {te.name = "error_flags", te.role = #te.role<state>}) {
    %groups, %new_errors = te.group_table %arg2 errors %arg3 : (tensor<2xi32>, !t2) -> (!te.groups<2 of 64>, !t2)
    %copy = te.requantize %arg0 via bf16 groups %groups : (!q0, !te.groups<2 of 64>) -> !q1
    %copy_0 = te.block_quantize %arg1 : (!t1) -> !te.quantized<!t4, columnwise, 32x1xf8E8M0FNU, stacked>
    %copy_1 = te.block_quantize %arg1 : (!t1) -> !q2
    %0 = te.scaled_grouped_gemm  fprop %arg0, %copy_0 groups %groups {fast_accumulation, layer = "experts"} : (!q0, !te.quantized<!t4, columnwise, 32x1xf8E8M0FNU, stacked>, !te.groups<2 of 64>) -> !t3
    return %0, %groups, %copy, %copy_1, %new_errors : !t3, !te.groups<2 of 64>, !q1, !q2, !t2
  }
  func.func @backward(%arg0: !t3 {te.name = "grad.y", te.role = #te.role<output_gradient>}, %arg1: !te.groups<2 of 64> {te.name = "saved.0", te.role = #te.role<saved>}, %arg2: !q1 {te.name = "saved.1", te.role = #te.role<saved>}, %arg3: !q2 {te.name = "saved.2", te.role = #te.role<saved>}) -> (!t5 {te.name = "grad.x", te.role = #te.role<gradient>}, !t1 {te.name = "grad.w", te.role = #te.role<gradient>}) {
    %copy = te.block_quantize %arg0 groups %arg1 : (!t3, !te.groups<2 of 64>) -> !te.quantized<!t6, rowwise, 1x32xf8E8M0FNU, groups 2>
    %copy_0 = te.block_quantize %arg0 groups %arg1 : (!t3, !te.groups<2 of 64>) -> !te.quantized<!t6, columnwise, 32x1xf8E8M0FNU, groups 2>
    %0 = te.scaled_grouped_gemm  dgrad %copy, %arg3 groups %arg1 {layer = "experts"} : (!te.quantized<!t6, rowwise, 1x32xf8E8M0FNU, groups 2>, !q2, !te.groups<2 of 64>) -> !t5
    %1 = te.scaled_grouped_gemm  wgrad %arg2, %copy_0 groups %arg1 {layer = "experts"} : (!q1, !te.quantized<!t6, columnwise, 32x1xf8E8M0FNU, groups 2>, !te.groups<2 of 64>) -> !t1
    return %0, %1 : !t5, !t1
  }
}
