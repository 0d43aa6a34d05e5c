// RUN: te-opt %s -split-input-file -verify-diagnostics

func.func @map_c1_no_result(%x: tensor<4x8xf32>) {
  // expected-error @+1 {{needs at least one result}}
  te.map (%a = %x) : (tensor<4x8xf32>) -> () {
    te.yield
  }
  return
}

// -----

func.func @map_c1_shapes(%x: tensor<4x8xf32>) {
  // expected-error @+1 {{that of the first}}
  %r:2 = te.map (%a = %x) : (tensor<4x8xf32>) -> (tensor<4x8xf32>, tensor<4x16xf32>) {
    te.yield %a, %a : f32, f32
  }
  return
}

// -----

func.func @map_c2_rows(%x: tensor<2x8xf32>) {
  // expected-error @+1 {{cannot be broadcast to [4, 8]}}
  %r = te.map (%a = %x) : (tensor<2x8xf32>) -> tensor<4x8xf32> {
    te.yield %a : f32
  }
  return
}

// -----

func.func @map_c2_segments(%x: tensor<4x3xf32>) {
  // expected-error @+1 {{cannot be broadcast to [4, 8]}}
  %r = te.map (%a = %x) : (tensor<4x3xf32>) -> tensor<4x8xf32> {
    te.yield %a : f32
  }
  return
}

// -----

func.func @map_c2_period(%x: tensor<3xf32>) {
  // expected-error @+1 {{cannot be broadcast to [4, 8]}}
  %r = te.map (%a = %x) : (tensor<3xf32>) -> tensor<4x8xf32> {
    te.yield %a : f32
  }
  return
}

// -----

func.func @map_c2_larger(%x: tensor<4x16xf32>) {
  // expected-error @+1 {{cannot be broadcast to [4, 8]}}
  %r = te.map (%a = %x) : (tensor<4x16xf32>) -> tensor<4x8xf32> {
    te.yield %a : f32
  }
  return
}

// -----

func.func @map_c3_arguments(%x: tensor<4x8xf32>) {
  // expected-error @+1 {{has a body that takes ('i32'), but needs one that takes ('f32')}}
  %r = "te.map"(%x) ({
  ^bb0(%a: i32):
    te.yield %a : i32
  }) : (tensor<4x8xf32>) -> tensor<4x8xi32>
  return
}

// -----

func.func @map_c3_yield(%x: tensor<4x8xf32>) {
  // expected-error @+1 {{has a body that yields ('f32'), but needs one that yields ('i1')}}
  %r = te.map (%a = %x) : (tensor<4x8xf32>) -> tensor<4x8xi1> {
    te.yield %a : f32
  }
  return
}

// -----

func.func @map_c4_op(%x: tensor<4x8xf32>) {
  %r = te.map (%a = %x) : (tensor<4x8xf32>) -> tensor<4x8xf32> {
    // expected-error @+1 {{cannot be in a te.map}}
    %b = math.floor %a : f32
    te.yield %a : f32
  }
  return
}

// -----

func.func @map_c4_type(%x: tensor<4x8xf32>) {
  %r = te.map (%a = %x) : (tensor<4x8xf32>) -> tensor<4x8xf32> {
    // expected-error @+1 {{a te.map computes in f32, i32 and i1}}
    %b = arith.constant 1.0 : f64
    te.yield %a : f32
  }
  return
}

// -----

func.func @map_c4_boolean_sum(%x: tensor<8xi1>) {
  %r = te.map (%a = %x) : (tensor<8xi1>) -> tensor<8xi1> {
    // expected-error @+1 {{widen it with arith.extui first}}
    %b = arith.addi %a, %a : i1
    te.yield %a : i1
  }
  return
}

// -----

func.func @map_c4_boolean_comparison(%x: tensor<8xi1>) {
  %r = te.map (%a = %x) : (tensor<8xi1>) -> tensor<8xi1> {
    // expected-error @+1 {{widen it with arith.extui first}}
    %b = arith.cmpi slt, %a, %a : i1
    te.yield %a : i1
  }
  return
}

// -----

func.func @map_c4_boolean_conversion(%x: tensor<8xi1>) {
  %r = te.map (%a = %x) : (tensor<8xi1>) -> tensor<8xi1> {
    // expected-error @+1 {{widen it with arith.extui first}}
    %b = arith.sitofp %a : i1 to f32
    te.yield %a : i1
  }
  return
}

// -----

func.func @reduce_c1_width(%x: tensor<4x8xf32>) {
  // expected-error @+1 {{width is 3, but must divide the 8 columns}}
  %r = te.reduce sum %x per_row {width = 3} : (tensor<4x8xf32>) -> tensor<4x2xf32>
  return
}

// -----

func.func @reduce_c1_zero(%x: tensor<4x8xf32>) {
  // expected-error @+1 {{width is 0, but must divide the 8 columns}}
  %r = te.reduce sum %x per_row {width = 0} : (tensor<4x8xf32>) -> tensor<4x2xf32>
  return
}

// -----

func.func @reduce_c1_scalar(%x: tensor<4x8xf32>) {
  // expected-error @+1 {{a scalar result takes none}}
  %r = te.reduce max %x scalar {width = 8} : (tensor<4x8xf32>) -> tensor<f32>
  return
}

// -----

func.func @reduce_c2(%x: tensor<8xf32>) {
  // expected-error @+1 {{needs rows for a result per_column}}
  %r = te.reduce sum %x per_column : (tensor<8xf32>) -> tensor<8xf32>
  return
}

// -----

func.func @reduce_c3(%x: tensor<4x8xf32>) {
  // expected-error @+1 {{what per_row leaves of input}}
  %r = te.reduce sum %x per_row : (tensor<4x8xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @constant_c1() {
  // expected-error @+1 {{has a value of type 'i32'}}
  %r = te.constant 1 : i32 -> tensor<8xbf16>
  return
}

// -----

func.func @constant_c2_integers() {
  // expected-error @+1 {{has a value of type 'f32'}}
  %r = te.constant array<f32: 1.0, 2.0> -> tensor<2xi32>
  return
}

// -----

func.func @constant_c2_length() {
  // expected-error @+1 {{that of the list}}
  %r = te.constant array<f32: 1.0, 2.0> -> tensor<3xf32>
  return
}

// -----

func.func @iota_c1() {
  // expected-error @+1 {{axis is 2, but the result has 2 dimensions}}
  %r = te.iota axis 2 : tensor<4x8xi32>
  return
}

// -----

func.func @random_bits_c1(%seed: tensor<3xi64>) {
  // expected-error @+1 {{a seed and an offset}}
  %r = te.random_bits %seed : (tensor<3xi64>) -> tensor<4x8xf32>
  return
}

// -----

func.func @rotate_half_c1(%x: tensor<4x8xf32>) {
  // expected-error @+1 {{head_dim is 6, but must divide the 8 columns}}
  %r = te.rotate_half %x {head_dim = 6, rotary_dim = 2, distance = 1}
      : (tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @rotate_half_c2_distance(%x: tensor<4x8xf32>) {
  // expected-error @+1 {{a multiple of twice the distance of 3}}
  %r = te.rotate_half %x {head_dim = 8, rotary_dim = 8, distance = 3}
      : (tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @rotate_half_c2_range(%x: tensor<4x8xf32>) {
  // expected-error @+1 {{rotary_dim is 8, but must be from 2 to head_dim}}
  %r = te.rotate_half %x {head_dim = 4, rotary_dim = 8, distance = 2}
      : (tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @rotate_half_c3(%x: tensor<4x8xf32>) {
  // expected-error @+1 {{that of input}}
  %r = te.rotate_half %x {head_dim = 4, rotary_dim = 4, distance = 2}
      : (tensor<4x8xf32>) -> tensor<8x4xf32>
  return
}

// -----

func.func @gather_rows_c1(%x: tensor<2x4x8xf32>, %i: tensor<4xi32>) {
  // expected-error @+1 {{must have two dimensions of fixed sizes}}
  %r = te.gather_rows %x, %i : (tensor<2x4x8xf32>, tensor<4xi32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @gather_rows_c2(%x: tensor<4x8xf32>, %i: tensor<4xi32>) {
  // expected-error @+1 {{that of indices, and the columns of table}}
  %r = te.gather_rows %x, %i : (tensor<4x8xf32>, tensor<4xi32>) -> tensor<4x4xf32>
  return
}

// -----

func.func @scatter_add_rows_c1(%x: tensor<4x8xf32>, %i: tensor<3xi32>) {
  // expected-error @+1 {{that of indices, and its own columns}}
  %r = te.scatter_add_rows %x, %i {rows = 4} : (tensor<4x8xf32>, tensor<3xi32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @scatter_add_rows_c2(%x: tensor<4x8xf32>, %i: tensor<4xi32>) {
  // expected-error @+1 {{`rows` rows and the columns of updates}}
  %r = te.scatter_add_rows %x, %i {rows = 5} : (tensor<4x8xf32>, tensor<4xi32>) -> tensor<4x8xf32>
  return
}
