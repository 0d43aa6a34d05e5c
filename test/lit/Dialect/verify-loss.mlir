// RUN: te-opt %s -split-input-file -verify-diagnostics

func.func @loss_c1(%x: tensor<8x64xbf16>, %w: tensor<50x64xbf16>, %labels: tensor<4xi32>) {
  // expected-error @+1 {{labels has shape}}
  %loss = te.linear_cross_entropy %x, %w, %labels {layer = "head"}
      : (tensor<8x64xbf16>, tensor<50x64xbf16>, tensor<4xi32>) -> tensor<f32>
  return
}

// -----

func.func @loss_c1_vector(%x: tensor<64xbf16>, %w: tensor<50x64xbf16>, %labels: tensor<i32>) {
  // expected-error @+1 {{but needs at least two dimensions}}
  %loss = te.linear_cross_entropy %x, %w, %labels {layer = "head"}
      : (tensor<64xbf16>, tensor<50x64xbf16>, tensor<i32>) -> tensor<f32>
  return
}

// -----

func.func @loss_c2(%x: tensor<8x64xbf16>, %w: tensor<50x32xbf16>, %labels: tensor<8xi32>) {
  // expected-error @+1 {{weight has shape [50, 32], but must be a fixed matrix}}
  %loss = te.linear_cross_entropy %x, %w, %labels {layer = "head"}
      : (tensor<8x64xbf16>, tensor<50x32xbf16>, tensor<8xi32>) -> tensor<f32>
  return
}

// -----

func.func @loss_c2_large(%x: tensor<8x8xbf16>, %w: tensor<16777217x8xbf16>, %labels: tensor<8xi32>) {
  // expected-error @+1 {{of at most 16777216 rows}}
  %loss = te.linear_cross_entropy %x, %w, %labels {layer = "head"}
      : (tensor<8x8xbf16>, tensor<16777217x8xbf16>, tensor<8xi32>) -> tensor<f32>
  return
}

// -----

func.func @loss_c3(%x: tensor<8x64xbf16>, %w: tensor<50x64xf32>, %labels: tensor<8xi32>) {
  // expected-error @+1 {{but must have one element type}}
  %loss = te.linear_cross_entropy %x, %w, %labels {layer = "head"}
      : (tensor<8x64xbf16>, tensor<50x64xf32>, tensor<8xi32>) -> tensor<f32>
  return
}

// -----

func.func @loss_c4(%x: tensor<8x64xbf16>, %w: tensor<50x64xbf16>, %labels: tensor<8xi32>) {
  // expected-error @+1 {{but it must be from 0 to 1}}
  %loss = te.linear_cross_entropy %x, %w, %labels {layer = "head", label_smoothing = 1.5 : f32}
      : (tensor<8x64xbf16>, tensor<50x64xbf16>, tensor<8xi32>) -> tensor<f32>
  return
}

// -----

func.func @loss_c4_nan(%x: tensor<8x64xbf16>, %w: tensor<50x64xbf16>, %labels: tensor<8xi32>) {
  // expected-error @+1 {{but it must be from 0 to 1}}
  %loss = te.linear_cross_entropy %x, %w, %labels {layer = "head", label_smoothing = 0x7FC00000 : f32}
      : (tensor<8x64xbf16>, tensor<50x64xbf16>, tensor<8xi32>) -> tensor<f32>
  return
}

// -----

func.func @loss_c4_softcap(%x: tensor<8x64xbf16>, %w: tensor<50x64xbf16>, %labels: tensor<8xi32>) {
  // expected-error @+1 {{has softcap -1}}
  %loss = te.linear_cross_entropy %x, %w, %labels {layer = "head", softcap = -1.0 : f32}
      : (tensor<8x64xbf16>, tensor<50x64xbf16>, tensor<8xi32>) -> tensor<f32>
  return
}

// -----

func.func @loss_c5(%x: tensor<8x64xbf16>, %w: tensor<50x64xbf16>, %labels: tensor<8xi32>) {
  // expected-error @+1 {{but labels have 32 bits}}
  %loss = te.linear_cross_entropy %x, %w, %labels {layer = "head", ignore_index = 4294967296}
      : (tensor<8x64xbf16>, tensor<50x64xbf16>, tensor<8xi32>) -> tensor<f32>
  return
}

// -----

func.func @loss_c6(%x: tensor<1000x64xbf16>, %w: tensor<50x64xbf16>, %labels: tensor<1000xi32>) {
  // expected-error @+1 {{1000 rows need chunks of at least 4}}
  %loss = te.linear_cross_entropy %x, %w, %labels {layer = "head", chunk_rows = 3}
      : (tensor<1000x64xbf16>, tensor<50x64xbf16>, tensor<1000xi32>) -> tensor<f32>
  return
}

// -----

func.func @loss_c7(%x: tensor<8x64xbf16>, %w: tensor<50x64xbf16>, %labels: tensor<8xi32>) {
  // expected-error @+1 {{has an empty layer}}
  %loss = te.linear_cross_entropy %x, %w, %labels {layer = ""}
      : (tensor<8x64xbf16>, tensor<50x64xbf16>, tensor<8xi32>) -> tensor<f32>
  return
}
