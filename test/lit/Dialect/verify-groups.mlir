// RUN: te-opt %s -split-input-file -verify-diagnostics

// expected-error @+1 {{there are 0 groups}}
func.func private @groups_c1(!te.groups<0 of 9>)

// -----

// expected-error @+1 {{rows are counted in 32 bits}}
func.func private @groups_c2(!te.groups<2 of 2147483500>)

// -----

// expected-error @+1 {{stacked ones must be [groups, rows, columns]}}
func.func private @quantized_c8(!te.quantized<tensor<9x8xf8E4M3FN>, rowwise, stacked>)

// -----

// expected-error @+1 {{only MXFP8 can}}
func.func private @quantized_c9(!te.quantized<tensor<9x8xf4E2M1FN>, rowwise, 1x16xf8E4M3FN, swizzled, groups 3>)

// -----

func.func @g4_no_table(%a: tensor<9x8xf32>, %b: tensor<3xf32>) {
  // expected-error @+1 {{has no groups}}
  %r = te.quantize %a, %b
      : (tensor<9x8xf32>, tensor<3xf32>) -> !te.quantized<tensor<9x8xf8E4M3FN>, rowwise, groups 3>
  return
}

// -----

func.func @g4_count(%a: tensor<9x8xf32>, %b: tensor<3xf32>, %c: !te.groups<2 of 9>) {
  // expected-error @+1 {{has 2 groups, but}}
  %r = te.quantize %a, %b groups %c
      : (tensor<9x8xf32>, tensor<3xf32>, !te.groups<2 of 9>)
      -> !te.quantized<tensor<9x8xf8E4M3FN>, rowwise, groups 3>
  return
}

// -----

func.func @g4_rows(%a: tensor<9x8xf32>, %b: !te.groups<3 of 10>) {
  // expected-error @+1 {{has groups of [10] rows}}
  %r = te.amax %a groups %b
      : (tensor<9x8xf32>, !te.groups<3 of 10>) -> tensor<3xf32>
  return
}

// -----

func.func @g5(%a: tensor<9x8xf32>, %b: tensor<f32>, %c: !te.groups<3 of 9>) {
  // expected-error @+1 {{must have one element for each group}}
  %r = te.quantize %a, %b groups %c
      : (tensor<9x8xf32>, tensor<f32>, !te.groups<3 of 9>)
      -> !te.quantized<tensor<9x8xf8E4M3FN>, rowwise, groups 3>
  return
}

// -----

func.func @amax_c1(%a: tensor<9x8xf32>) {
  // expected-error @+1 {{needs groups or three fixed sizes}}
  %r = te.amax %a
      : (tensor<9x8xf32>) -> tensor<9xf32>
  return
}

// -----

func.func @compute_scale_c3(%a: tensor<3xf32>) {
  // expected-error @+1 {{must have that of amax}}
  %r = te.compute_scale %a for f8E5M2
      : (tensor<3xf32>) -> tensor<f32>
  return
}

// -----

func.func @read_scale_c1(%a: tensor<4xf32>) {
  // expected-error @+1 {{slot is 2 and on, for [3] groups}}
  %r = te.read_scale %a[2]
      : (tensor<4xf32>) -> tensor<3xf32>
  return
}

// -----

func.func @dequantize_c3(%a: !te.quantized<tensor<9x8xf8E4M3FN>, rowwise>, %b: !te.groups<3 of 9>) {
  // expected-error @+1 {{shares scales between rows}}
  %r = te.dequantize %a groups %b
      : (!te.quantized<tensor<9x8xf8E4M3FN>, rowwise>, !te.groups<3 of 9>) -> tensor<9x8xf32>
  return
}

// -----

func.func @requantize_c5(
    %a: !te.quantized<tensor<9x8xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>, %b: !te.groups<3 of 9>) {
  // expected-error @+1 {{an entry for each block of the padded rows}}
  %r:2 = te.requantize %a via f32 groups %b
      : (!te.quantized<tensor<9x8xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>, !te.groups<3 of 9>)
      -> (!te.quantized<tensor<9x8xf8E4M3FN>, columnwise, 32x1xf8E8M0FNU, groups 3>, tensor<9x4xf8E8M0FNU>)
  return
}

// -----

func.func @swizzled_scales_c1(
    %a: !te.quantized<tensor<9x8xf8E4M3FN>, columnwise, 32x1xf8E8M0FNU, groups 3>,
    %b: !te.groups<3 of 9>) {
  // expected-error @+1 {{needs groups and rowwise MXFP8}}
  %r = te.swizzled_scales %a groups %b
      : (!te.quantized<tensor<9x8xf8E4M3FN>, columnwise, 32x1xf8E8M0FNU, groups 3>, !te.groups<3 of 9>)
      -> tensor<512x4xf8E8M0FNU>
  return
}

// -----

func.func @swizzled_scales_c2(
    %a: !te.quantized<tensor<9x8xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>, %b: !te.groups<3 of 9>) {
  // expected-error @+1 {{tensor<512x4xf8E8M0FNU>}}
  %r = te.swizzled_scales %a groups %b
      : (!te.quantized<tensor<9x8xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>, !te.groups<3 of 9>)
      -> tensor<128x4xf8E8M0FNU>
  return
}

// -----

func.func @slice_c4(%a: !te.quantized<tensor<9x8xf8E4M3FN>, rowwise, groups 3>) {
  // expected-error @+1 {{cuts a grouped tensor}}
  %r = te.slice %a axis 0 from 0
      : (!te.quantized<tensor<9x8xf8E4M3FN>, rowwise, groups 3>)
      -> !te.quantized<tensor<4x8xf8E4M3FN>, rowwise, groups 3>
  return
}

// -----

func.func @scaled_gemm_c5(
    %a: !te.quantized<tensor<9x8xf8E4M3FN>, rowwise, groups 3>,
    %b: !te.quantized<tensor<6x8xf8E4M3FN>, rowwise>) {
  // expected-error @+1 {{has a grouped operand}}
  %r = te.scaled_gemm fprop %a, %b {layer = "fc"}
      : (!te.quantized<tensor<9x8xf8E4M3FN>, rowwise, groups 3>, !te.quantized<tensor<6x8xf8E4M3FN>, rowwise>)
      -> tensor<9x6xf32>
  return
}

// -----

func.func @group_table_c1(%a: tensor<4xi32>) {
  // expected-error @+1 {{group_sizes has shape [4]}}
  %r = te.group_table %a
      : (tensor<4xi32>) -> !te.groups<3 of 9>
  return
}

// -----

func.func @group_table_c2(%a: tensor<3xi32>, %b: tensor<1xi32>) {
  // expected-error @+1 {{must take and give errors}}
  %r = te.group_table %a errors %b
      : (tensor<3xi32>, tensor<1xi32>) -> !te.groups<3 of 9>
  return
}

// -----

func.func @check_indices_c1(%a: tensor<3xi32>, %b: tensor<3xi32>) {
  // expected-error @+1 {{errors has shape [3]}}
  %r = te.check_indices %a errors %b
      : (tensor<3xi32>, tensor<3xi32>) -> tensor<3xi32>
  return
}

// -----

func.func @grouped_gemm_c1_lhs(%a: tensor<9x8xf32>, %b: tensor<3x8x6xf32>, %c: !te.groups<3 of 9>) {
  // expected-error @+1 {{has a columnwise lhs}}
  %r = te.grouped_gemm dgrad %a columnwise, %b columnwise groups %c {layer = "fc"}
      : (tensor<9x8xf32>, tensor<3x8x6xf32>, !te.groups<3 of 9>) -> tensor<9x6xf32>
  return
}

// -----

func.func @grouped_gemm_c1_wgrad(%a: tensor<9x8xf32>, %b: tensor<9x6xf32>, %c: !te.groups<3 of 9>) {
  // expected-error @+1 {{must have two columnwise operands}}
  %r = te.grouped_gemm wgrad %a columnwise, %b rowwise groups %c {layer = "fc"}
      : (tensor<9x8xf32>, tensor<9x6xf32>, !te.groups<3 of 9>) -> tensor<3x8x6xf32>
  return
}

// -----

func.func @grouped_gemm_c1_bias(
    %a: tensor<9x8xf32>, %b: tensor<9x6xf32>, %c: tensor<3x6xf32>, %d: !te.groups<3 of 9>) {
  // expected-error @+1 {{and no bias}}
  %r = te.grouped_gemm wgrad %a columnwise, %b columnwise, %c groups %d {layer = "fc"}
      : (tensor<9x8xf32>, tensor<9x6xf32>, tensor<3x6xf32>, !te.groups<3 of 9>)
      -> tensor<3x8x6xf32>
  return
}

// -----

func.func @grouped_gemm_c2(%a: tensor<9x8xf32>, %b: tensor<3x8x6xf32>, %c: !te.groups<3 of 9>) {
  // expected-error @+1 {{rhs has shape [3, 8, 6], but must be [G, N, K]}}
  %r = te.grouped_gemm fprop %a rowwise, %b rowwise groups %c {layer = "fc"}
      : (tensor<9x8xf32>, tensor<3x8x6xf32>, !te.groups<3 of 9>) -> tensor<9x6xf32>
  return
}

// -----

func.func @grouped_gemm_c2_wgrad(%a: tensor<9x8xf32>, %b: tensor<7x6xf32>, %c: !te.groups<3 of 9>) {
  // expected-error @+1 {{rhs has shape [7, 6]}}
  %r = te.grouped_gemm wgrad %a columnwise, %b columnwise groups %c {layer = "fc"}
      : (tensor<9x8xf32>, tensor<7x6xf32>, !te.groups<3 of 9>) -> tensor<3x8x6xf32>
  return
}

// -----

func.func @grouped_gemm_c3(%a: tensor<9x8xf32>, %b: tensor<3x8x6xf32>, %c: !te.groups<3 of 9>) {
  // expected-error @+1 {{result has shape [7, 6]}}
  %r = te.grouped_gemm fprop %a rowwise, %b columnwise groups %c {layer = "fc"}
      : (tensor<9x8xf32>, tensor<3x8x6xf32>, !te.groups<3 of 9>) -> tensor<7x6xf32>
  return
}

// -----

func.func @grouped_gemm_c3_wgrad(%a: tensor<9x8xf32>, %b: tensor<9x6xf32>, %c: !te.groups<3 of 9>) {
  // expected-error @+1 {{result has shape [3, 6, 8]}}
  %r = te.grouped_gemm wgrad %a columnwise, %b columnwise groups %c {layer = "fc"}
      : (tensor<9x8xf32>, tensor<9x6xf32>, !te.groups<3 of 9>) -> tensor<3x6x8xf32>
  return
}

// -----

func.func @grouped_gemm_c4(
    %a: tensor<9x8xf32>, %b: tensor<3x8x6xf32>, %c: tensor<2x6xf32>, %d: !te.groups<3 of 9>) {
  // expected-error @+1 {{bias has shape [2, 6]}}
  %r = te.grouped_gemm fprop %a rowwise, %b columnwise, %c groups %d {layer = "fc"}
      : (tensor<9x8xf32>, tensor<3x8x6xf32>, tensor<2x6xf32>, !te.groups<3 of 9>)
      -> tensor<9x6xf32>
  return
}

// -----

func.func @grouped_gemm_c5(%a: tensor<9x8xf32>, %b: tensor<3x8x6xf32>, %c: !te.groups<3 of 9>) {
  // expected-error @+1 {{multiplies 'f32' by 'f32' into 'bf16'}}
  %r = te.grouped_gemm fprop %a rowwise, %b columnwise groups %c {layer = "fc"}
      : (tensor<9x8xf32>, tensor<3x8x6xf32>, !te.groups<3 of 9>) -> tensor<9x6xbf16>
  return
}

// -----

func.func @scaled_grouped_gemm_c5_lhs(
    %a: !te.quantized<tensor<9x8xf8E4M3FN>, rowwise>,
    %b: !te.quantized<tensor<3x8x6xf8E4M3FN>, columnwise, stacked>, %c: !te.groups<3 of 9>) {
  // expected-error @+1 {{only rowwise MXFP8 needs no groups}}
  %r = te.scaled_grouped_gemm fprop %a, %b groups %c {layer = "fc"}
      : (!te.quantized<tensor<9x8xf8E4M3FN>, rowwise>, !te.quantized<tensor<3x8x6xf8E4M3FN>, columnwise, stacked>, !te.groups<3 of 9>)
      -> tensor<9x6xf32>
  return
}

// -----

func.func @scaled_grouped_gemm_c5_rhs(
    %a: !te.quantized<tensor<9x8xf8E4M3FN>, rowwise, groups 3>,
    %b: !te.quantized<tensor<3x8x6xf8E4M3FN>, columnwise>, %c: !te.groups<3 of 9>) {
  // expected-error @+1 {{weights must be stacked}}
  %r = te.scaled_grouped_gemm fprop %a, %b groups %c {layer = "fc"}
      : (!te.quantized<tensor<9x8xf8E4M3FN>, rowwise, groups 3>, !te.quantized<tensor<3x8x6xf8E4M3FN>, columnwise>, !te.groups<3 of 9>)
      -> tensor<9x6xf32>
  return
}

// -----

func.func @scaled_grouped_gemm_c5_scales(
    %a: !te.quantized<tensor<9x8xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>,
    %b: !te.quantized<tensor<3x8x6xf8E4M3FN>, columnwise, stacked>, %c: !te.groups<3 of 9>) {
  // expected-error @+1 {{must be scaled in one way}}
  %r = te.scaled_grouped_gemm fprop %a, %b groups %c {layer = "fc"}
      : (!te.quantized<tensor<9x8xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>, !te.quantized<tensor<3x8x6xf8E4M3FN>, columnwise, stacked>, !te.groups<3 of 9>)
      -> tensor<9x6xf32>
  return
}

// -----

func.func @grouped_column_sum_c1(%a: tensor<9x8xf32>, %b: !te.groups<3 of 9>) {
  // expected-error @+1 {{result has shape [8]}}
  %r = te.grouped_column_sum %a groups %b
      : (tensor<9x8xf32>, !te.groups<3 of 9>) -> tensor<8xf32>
  return
}
