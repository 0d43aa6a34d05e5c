// RUN: te-opt %s -split-input-file -verify-diagnostics

func.func @g1_unnamed(%a: tensor<?x8xf32>) {
  // expected-error @+1 {{give each '?' a name and a bound}}
  %r = te.copy %a : (tensor<?x8xf32>) -> tensor<?x8xf32>
  return
}

// -----

func.func @g1_too_many_names(%a: tensor<4x8xf32, #te.dims<n: 4>>) {
  // expected-error @+1 {{with 0 run-time sizes and 1 names}}
  %r = te.copy %a : (tensor<4x8xf32, #te.dims<n: 4>>) -> tensor<4x8xf32>
  return
}

// -----

func.func @g1_encoding(%a: tensor<4x8xf32, "sparse">) {
  // expected-error @+1 {{#te.dims is the only encoding}}
  %r = te.copy %a : (tensor<4x8xf32, "sparse">) -> tensor<4x8xf32>
  return
}

// -----

func.func @g2_zero() {
  // expected-error @+1 {{fixed sizes must be positive}}
  %r = te.zeros : tensor<0x8xf32>
  return
}

// -----

func.func @g2_overflow() {
  // expected-error @+1 {{but the limit is 1099511627776 elements}}
  %r = te.zeros : tensor<2000000000x2000000000x8xf32>
  return
}

// -----

func.func @g3_run_time_columns(%a: tensor<4x?xf32, #te.dims<n: 8>>) {
  // expected-error @+1 {{has shape [4, n: 8], but its last dimension must have a fixed size}}
  %r = te.convert %a : (tensor<4x?xf32, #te.dims<n: 8>>) -> tensor<4x?xf32, #te.dims<n: 8>>
  return
}

// -----

func.func @g3_scalar(%a: tensor<1xf32>) {
  // expected-error @+1 {{result #0 is a scalar}}
  %r = te.column_sum %a : (tensor<1xf32>) -> tensor<f32>
  return
}

// -----

func.func @convert_c1(%a: tensor<?x8xf32, #te.dims<n: 4>>) {
  // expected-error @+1 {{result has shape [4, 8], but must have that of input: [n: 4, 8]}}
  %r = te.convert %a : (tensor<?x8xf32, #te.dims<n: 4>>) -> tensor<4x8xbf16>
  return
}

// -----

func.func @copy_c1(%a: tensor<4x8xf32>) {
  // expected-error @+1 {{but must have that of input}}
  %r = te.copy %a : (tensor<4x8xf32>) -> tensor<4x8xbf16>
  return
}

// -----

func.func @slice_c1(%a: tensor<?x8xf32, #te.dims<n: 4>>) {
  // expected-error @+1 {{axis is 0, but must be the last dimension}}
  %r = te.slice %a axis 0 from 0 : (tensor<?x8xf32, #te.dims<n: 4>>) -> tensor<2x8xf32>
  return
}

// -----

func.func @slice_c1_negative(%a: tensor<4x8xf32>) {
  // expected-error @+1 {{axis is -1}}
  %r = te.slice %a axis -1 from 0 : (tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @slice_c2(%a: tensor<4x8xf32>) {
  // expected-error @+1 {{only in the size of axis 1}}
  %r = te.slice %a axis 1 from 0 : (tensor<4x8xf32>) -> tensor<2x2xf32>
  return
}

// -----

func.func @slice_c2_rank(%a: tensor<4x8xf32>) {
  // expected-error @+1 {{only in the size of axis 1}}
  %r = te.slice %a axis 1 from 0 : (tensor<4x8xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @slice_c3(%a: tensor<4x8xf32>) {
  // expected-error @+1 {{takes 3 elements from 6, but axis 1 has only 0 to 7}}
  %r = te.slice %a axis 1 from 6 : (tensor<4x8xf32>) -> tensor<4x3xf32>
  return
}

// -----

func.func @slice_c4(%a: !te.quantized<tensor<4x8xf8E4M3FN>, rowwise>) {
  // expected-error @+1 {{cuts a rowwise tensor along its direction}}
  %r = te.slice %a axis 1 from 0
      : (!te.quantized<tensor<4x8xf8E4M3FN>, rowwise>)
      -> !te.quantized<tensor<4x2xf8E4M3FN>, rowwise>
  return
}

// -----

func.func @concat_c1() {
  // expected-error @+1 {{needs at least one input}}
  %r = "te.concat"() {axis = 0} : () -> tensor<4x8xf32>
  return
}

// -----

func.func @concat_c2(%a: tensor<4x8xf32>) {
  // expected-error @+1 {{axis is 2}}
  %r = te.concat %a axis 2 : (tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @concat_c3(%a: tensor<4x8xf32>, %b: tensor<4x8xbf16>) {
  // expected-error @+1 {{only in the size of axis 1}}
  %r = te.concat %a, %b axis 1 : (tensor<4x8xf32>, tensor<4x8xbf16>) -> tensor<4x16xf32>
  return
}

// -----

func.func @concat_c4(%a: tensor<4x8xf32>, %b: tensor<4x8xf32>) {
  // expected-error @+1 {{size 9 along axis 0, but the inputs add up to 8}}
  %r = te.concat %a, %b axis 0 : (tensor<4x8xf32>, tensor<4x8xf32>) -> tensor<9x8xf32>
  return
}

// -----

func.func @reshape_c1(%a: tensor<4x8xf32>) {
  // expected-error @+1 {{use te.convert}}
  %r = te.reshape %a : (tensor<4x8xf32>) -> tensor<32xf16>
  return
}

// -----

func.func @reshape_c2(%a: tensor<?x8xf32, #te.dims<n: 4>>) {
  // expected-error @+1 {{must keep the run-time dimensions}}
  %r = te.reshape %a : (tensor<?x8xf32, #te.dims<n: 4>>) -> tensor<32xf32>
  return
}

// -----

func.func @transpose_c1(%a: tensor<4x8xf32>) {
  // expected-error @+1 {{must list each of 0 to 1 once}}
  %r = te.transpose %a [1, 1] : (tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @transpose_c2(%a: tensor<4x8xf32>) {
  // expected-error @+1 {{that of input, permuted}}
  %r = te.transpose %a [1, 0] : (tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}
