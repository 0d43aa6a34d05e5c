// DEFINE: %{train} = te-opt %s --te-lower-dense --te-autodiff
// DEFINE: %{fuse} = --canonicalize --cse --te-fuse-casts --te-split-step
// RUN: %{train} --te-apply-recipe=recipe=delayed %{fuse} --te-add-error-flags | te-opt \
// RUN:   | FileCheck %s --check-prefix=DELAYED
// RUN: %{train} --te-apply-recipe=recipe=nvfp4 %{fuse} --te-legalize 2>&1 \
// RUN:   | FileCheck %s --check-prefix=NVFP4
// RUN: %{train} --te-apply-recipe='recipe=mxfp8 format=hybrid row-quantized=x,grad.y' %{fuse} \
// RUN:   | te-opt | FileCheck %s --check-prefix=ROWS
// RUN: %{train} --te-apply-recipe='recipe=mxfp8 row-quantized=x' --te-fuse-casts=requantize=false \
// RUN:   --te-split-step | FileCheck %s --check-prefix=CHAIN --implicit-check-not=te.requantize

// DELAYED-LABEL: @forward
// DELAYED-SAME: te.slots = ["fc.0.input", "fc.1.input", "fc.0.weight", "fc.1.weight", "fc.0.grad_
// DELAYED-SAME: te.name = "error_flags"
// DELAYED: %[[T:.+]], %{{.+}} = te.group_table %arg3 errors
// DELAYED: te.amax %arg0 groups %[[T]] {{.+}} -> tensor<2xf32>
// DELAYED: te.read_scale %{{.+}}[0] {{.+}} -> tensor<2xf32>
// DELAYED: te.quantize %arg0, {{.+}} groups %[[T]] {{.+}} rowwise, groups 2>, {{.+}} columnwise, groups 2>
// DELAYED: te.read_scale %{{.+}}[2]
// DELAYED: te.quantize %arg1, %{{[0-9]+}} {nan_on_infinity} : {{.+}} rowwise, stacked>, {{.+}} columnwise, stacked>
// DELAYED: te.scaled_grouped_gemm fprop {{.+}} {fast_accumulation
// DELAYED-LABEL: @backward
// DELAYED-SAME: !te.groups<2 of ?, #te.dims<rows: 300>>
// DELAYED-NOT: te.group_table
// DELAYED: te.read_scale %{{.+}}[4]
// DELAYED: te.scaled_grouped_gemm wgrad

// NVFP4: remark: the fprop GEMM of 'fc' is emulated in BF16: sm_90a has no NVFP4 GEMM
// NVFP4-LABEL: func.func @forward
// NVFP4: te.amax %arg0 groups %{{.+}} {hadamard}
// NVFP4: te.dequantize %{{.+}} groups %{{.+}} {blocks_only}
// NVFP4: %[[ALPHA:.+]] = te.global_scale {{.+}} -> tensor<2xf32>
// NVFP4: te.grouped_gemm fprop {{.+}} alpha %[[ALPHA]] groups

// ROWS-LABEL: @forward
// ROWS-SAME: %arg0: !te.quantized<tensor<?x64xf8E4M3FN, {{[^>]+}}>>, rowwise, 1x32xf8E8M0FNU>
// ROWS: te.requantize %arg0 via bf16 groups {{.+}} columnwise, 32x1xf8E8M0FNU, groups 2>{{$}}
// ROWS: te.scaled_grouped_gemm fprop %arg0,
// ROWS-LABEL: @backward
// ROWS-SAME: %arg0: !te.quantized<tensor<?x32xf8E5M2
// ROWS: %[[COPY:.+]], %[[VALUES:.+]] = te.requantize %arg0 {{.+}} -> (!te.quantized<tensor<?x32xf8E4M3FN
// ROWS: te.grouped_column_sum %[[VALUES]]
// ROWS: te.scaled_grouped_gemm dgrad %arg0,
// ROWS: te.scaled_grouped_gemm wgrad %[[COPY]],

// CHAIN: te.dequantize %arg0 groups
func.func @forward(%x: tensor<?x64xbf16, #te.dims<rows: 300>> {te.name = "x"},
                   %w: tensor<2x32x64xbf16> {te.name = "fc.weight"},
                   %b: tensor<2x32xbf16>, %sizes: tensor<2xi32>)
    -> (tensor<?x32xbf16, #te.dims<rows: 300>> {te.name = "y"}) {
  %y = te.grouped_dense %x, %w, %b groups %sizes {transposed}
      : (tensor<?x64xbf16, #te.dims<rows: 300>>, tensor<2x32x64xbf16>, tensor<2x32xbf16>,
         tensor<2xi32>) -> tensor<?x32xbf16, #te.dims<rows: 300>>
  return %y : tensor<?x32xbf16, #te.dims<rows: 300>>
}
