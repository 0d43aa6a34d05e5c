// RUN: te-opt %s -split-input-file -verify-diagnostics

func.func @grouped_dense_c1_sizes(%a: tensor<9x8xf32>, %b: tensor<3x8x6xf32>, %c: tensor<1x3xi32>) {
  // expected-error @+1 {{group_sizes has shape [1, 3], but must be a vector}}
  %r = te.grouped_dense %a, %b groups %c
      : (tensor<9x8xf32>, tensor<3x8x6xf32>, tensor<1x3xi32>) -> tensor<9x6xf32>
  return
}

// -----

func.func @grouped_dense_c1_offsets(
    %a: tensor<9x8xf32>, %b: tensor<3x8x6xf32>, %c: tensor<3xi32>, %d: tensor<4xi32>) {
  // expected-error @+1 {{group_offsets has shape [4]}}
  %r = te.grouped_dense %a, %b groups %c at %d
      : (tensor<9x8xf32>, tensor<3x8x6xf32>, tensor<3xi32>, tensor<4xi32>) -> tensor<9x6xf32>
  return
}

// -----

func.func @grouped_dense_c2_groups(%a: tensor<9x8xf32>, %b: tensor<3x8x6xf32>, %c: tensor<2xi32>) {
  // expected-error @+1 {{must be [G, K, N] with G = 2, K = 8}}
  %r = te.grouped_dense %a, %b groups %c
      : (tensor<9x8xf32>, tensor<3x8x6xf32>, tensor<2xi32>) -> tensor<9x6xf32>
  return
}

// -----

func.func @grouped_dense_c2_rank(%a: tensor<9x8xf32>, %b: tensor<3x8xf32>, %c: tensor<3xi32>) {
  // expected-error @+1 {{kernel has shape [3, 8]}}
  %r = te.grouped_dense %a, %b groups %c
      : (tensor<9x8xf32>, tensor<3x8xf32>, tensor<3xi32>) -> tensor<9x6xf32>
  return
}

// -----

func.func @grouped_dense_c2_transposed(
    %a: tensor<9x8xf32>, %b: tensor<3x8x6xf32>, %c: tensor<3xi32>) {
  // expected-error @+1 {{must be [G, N, K] with G = 3, K = 8}}
  %r = te.grouped_dense %a, %b groups %c {transposed}
      : (tensor<9x8xf32>, tensor<3x8x6xf32>, tensor<3xi32>) -> tensor<9x6xf32>
  return
}

// -----

func.func @grouped_dense_c3(%a: tensor<9x8xf32>, %b: tensor<3x8x6xf32>, %c: tensor<3xi32>) {
  // expected-error @+1 {{result has shape [9, 8]}}
  %r = te.grouped_dense %a, %b groups %c
      : (tensor<9x8xf32>, tensor<3x8x6xf32>, tensor<3xi32>) -> tensor<9x8xf32>
  return
}

// -----

func.func @grouped_dense_c4(
    %a: tensor<9x8xf32>, %b: tensor<3x8x6xf32>, %c: tensor<6xf32>, %d: tensor<3xi32>) {
  // expected-error @+1 {{bias has shape [6]}}
  %r = te.grouped_dense %a, %b, %c groups %d
      : (tensor<9x8xf32>, tensor<3x8x6xf32>, tensor<6xf32>, tensor<3xi32>) -> tensor<9x6xf32>
  return
}

// -----

func.func @grouped_dense_c5(%a: tensor<9x8xf32>, %b: tensor<3x8x6xbf16>, %c: tensor<3xi32>) {
  // expected-error @+1 {{mixes 'bf16' and 'f32'}}
  %r = te.grouped_dense %a, %b groups %c
      : (tensor<9x8xf32>, tensor<3x8x6xbf16>, tensor<3xi32>) -> tensor<9x6xf32>
  return
}

// -----

func.func @grouped_dense_c6(%a: tensor<9x8xf32>, %b: tensor<3x8x6xf32>, %c: tensor<3xi32>) {
  // expected-error @+1 {{layer is empty}}
  %r = te.grouped_dense %a, %b groups %c {layer = ""}
      : (tensor<9x8xf32>, tensor<3x8x6xf32>, tensor<3xi32>) -> tensor<9x6xf32>
  return
}

// -----

func.func @route_c1_rows(%a: tensor<9x4xf32>) {
  // expected-error @+1 {{experts has shape [7, 2]}}
  %r:2 = te.route softmax %a
      : (tensor<9x4xf32>) -> (tensor<7x2xf32>, tensor<7x2xi32>)
  return
}

// -----

func.func @route_c1_count(%a: tensor<9x4xf32>) {
  // expected-error @+1 {{chooses 5 experts, but logits has only 4 columns}}
  %r:2 = te.route softmax %a
      : (tensor<9x4xf32>) -> (tensor<9x5xf32>, tensor<9x5xi32>)
  return
}

// -----

func.func @route_c2(%a: tensor<9x4xf32>) {
  // expected-error @+1 {{weights has shape [9, 4]}}
  %r:2 = te.route softmax %a
      : (tensor<9x4xf32>) -> (tensor<9x4xf32>, tensor<9x2xi32>)
  return
}

// -----

func.func @route_grad_c1(%a: tensor<9x5xf32>, %b: tensor<9x4xf32>, %c: tensor<9x5xi32>) {
  // expected-error @+1 {{chooses 5 experts}}
  %r = te.route_grad sigmoid %a, %b, %c
      : (tensor<9x5xf32>, tensor<9x4xf32>, tensor<9x5xi32>) -> tensor<9x4xf32>
  return
}

// -----

func.func @route_grad_c2(%a: tensor<9x4xf32>, %b: tensor<9x4xf32>, %c: tensor<9x2xi32>) {
  // expected-error @+1 {{grad has shape [9, 4]}}
  %r = te.route_grad sigmoid %a, %b, %c
      : (tensor<9x4xf32>, tensor<9x4xf32>, tensor<9x2xi32>) -> tensor<9x4xf32>
  return
}

// -----

func.func @route_grad_c3(%a: tensor<9x2xf32>, %b: tensor<9x4xf32>, %c: tensor<9x2xi32>) {
  // expected-error @+1 {{result has shape [9, 2]}}
  %r = te.route_grad sigmoid %a, %b, %c
      : (tensor<9x2xf32>, tensor<9x4xf32>, tensor<9x2xi32>) -> tensor<9x2xf32>
  return
}

// -----

func.func @sort_by_expert_c1(%a: tensor<9x2xi32>) {
  // expected-error @+1 {{rows has shape [18]}}
  %r:2 = te.sort_by_expert %a
      : (tensor<9x2xi32>) -> (tensor<18xi32>, tensor<4xi32>)
  return
}

// -----

func.func @sort_by_expert_c2(%a: tensor<9x2xi32>) {
  // expected-error @+1 {{group_sizes has shape [4, 1]}}
  %r:2 = te.sort_by_expert %a
      : (tensor<9x2xi32>) -> (tensor<9x2xi32>, tensor<4x1xi32>)
  return
}

// -----

func.func @sort_by_expert_c3(%a: tensor<1073741824x2xi32>) {
  // expected-error @+1 {{sorts up to 2147483648 choices}}
  %r:2 = te.sort_by_expert %a
      : (tensor<1073741824x2xi32>) -> (tensor<1073741824x2xi32>, tensor<4xi32>)
  return
}

// -----

func.func @permute_c1(%a: tensor<9x8xf32>, %b: tensor<7x2xi32>) {
  // expected-error @+1 {{rows has shape [7, 2]}}
  %r = te.permute %a, %b
      : (tensor<9x8xf32>, tensor<7x2xi32>) -> tensor<7x2x8xf32>
  return
}

// -----

func.func @permute_c2(%a: tensor<9x8xf32>, %b: tensor<9x2xi32>) {
  // expected-error @+1 {{result has shape [18, 8]}}
  %r = te.permute %a, %b
      : (tensor<9x8xf32>, tensor<9x2xi32>) -> tensor<18x8xf32>
  return
}

// -----

func.func @permute_c3(%a: tensor<9x8xf32>, %b: tensor<9x2xi32>, %c: tensor<9x1xf32>) {
  // expected-error @+1 {{weights has shape [9, 1]}}
  %r = te.permute %a, %b, %c
      : (tensor<9x8xf32>, tensor<9x2xi32>, tensor<9x1xf32>) -> tensor<9x2x8xf32>
  return
}

// -----

func.func @unpermute_c1(%a: tensor<9x2x8xf32>, %b: tensor<9x2xi32>) {
  // expected-error @+1 {{rows has shape [9, 2]}}
  %r = te.unpermute %a, %b
      : (tensor<9x2x8xf32>, tensor<9x2xi32>) -> tensor<7x8xf32>
  return
}

// -----

func.func @unpermute_c2(%a: tensor<9x2x8xf32>, %b: tensor<9x2xi32>) {
  // expected-error @+1 {{input has shape [9, 2, 8]}}
  %r = te.unpermute %a, %b
      : (tensor<9x2x8xf32>, tensor<9x2xi32>) -> tensor<9x6xf32>
  return
}

// -----

func.func @unpermute_c3(%a: tensor<9x2x8xf32>, %b: tensor<9x2xi32>, %c: tensor<9x1xf32>) {
  // expected-error @+1 {{weights has shape [9, 1]}}
  %r = te.unpermute %a, %b, %c
      : (tensor<9x2x8xf32>, tensor<9x2xi32>, tensor<9x1xf32>) -> tensor<9x8xf32>
  return
}

// -----

func.func @permuted_dot_c1(%a: tensor<7x8xf32>, %b: tensor<9x2x8xf32>, %c: tensor<9x2xi32>) {
  // expected-error @+1 {{rows has shape [9, 2]}}
  %r = te.permuted_dot %a, %b, %c
      : (tensor<7x8xf32>, tensor<9x2x8xf32>, tensor<9x2xi32>) -> tensor<9x2xf32>
  return
}

// -----

func.func @permuted_dot_c2(%a: tensor<9x8xf32>, %b: tensor<9x2x6xf32>, %c: tensor<9x2xi32>) {
  // expected-error @+1 {{permuted has shape [9, 2, 6]}}
  %r = te.permuted_dot %a, %b, %c
      : (tensor<9x8xf32>, tensor<9x2x6xf32>, tensor<9x2xi32>) -> tensor<9x2xf32>
  return
}

// -----

func.func @permuted_dot_c3(%a: tensor<9x8xf32>, %b: tensor<9x2x8xf32>, %c: tensor<9x2xi32>) {
  // expected-error @+1 {{result has shape [9, 8]}}
  %r = te.permuted_dot %a, %b, %c
      : (tensor<9x8xf32>, tensor<9x2x8xf32>, tensor<9x2xi32>) -> tensor<9x8xf32>
  return
}
