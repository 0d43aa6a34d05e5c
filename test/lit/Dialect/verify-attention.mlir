// RUN: te-opt %s -split-input-file -verify-diagnostics | FileCheck %s

!t = tensor<1x4x8xf32>

// Release 0.1 printed the generic form with sizes for six operands only.
// CHECK: te.attention %arg0, %arg0, %arg0 seed %arg1 <heads = 1
func.func @f(%x: !t, %seed: tensor<2xi64>) {
  %y:2 = "te.attention"(%x, %x, %x, %seed) <{
      config = #te.attention<heads = 1, kv_heads = 1, dropout = 0.5 : f32>,
      operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 1>}>
      : (!t, !t, !t, tensor<2xi64>) -> (!t, tensor<1x1x4xf32>)
  return
}

// -----

!t = tensor<1x4x8xf32>

func.func @f(%x: !t, %c: tensor<1x1x1x1xf32>) {
  // expected-error @+1 {{has captures, but no region}}
  %y:2 = te.attention %x, %x, %x captures (%c) <heads = 1, kv_heads = 1>
      : (!t, !t, !t, tensor<1x1x1x1xf32>) -> (!t, tensor<1x1x4xf32>)
  return
}

// -----

!t = tensor<1x4x8xf32>

func.func @f(%x: !t, %c: tensor<1x1x4x3xf32>) {
  // expected-error @+1 {{with 1 for any of those}}
  %y:2 = te.attention %x, %x, %x captures (%c) <heads = 1, kv_heads = 1>
      : (!t, !t, !t, tensor<1x1x4x3xf32>) -> (!t, tensor<1x1x4xf32>) scores {
  ^bb0(%score: f32, %query: i32, %key: i32, %term: f32):
    te.yield %term : f32
  }
  return
}

// -----

!t = tensor<1x4x8xf32>

func.func @f(%x: !t, %o: tensor<2xi32>, %c: tensor<1x1x4x4xf32>) {
  // expected-error @+1 {{with 1 for any of those}}
  %y:2 = te.attention %x, %x, %x offsets %o, %o captures (%c) <heads = 1, kv_heads = 1>
      : (!t, !t, !t, tensor<2xi32>, tensor<2xi32>, tensor<1x1x4x4xf32>) -> (!t, tensor<1x1x4xf32>) scores {
  ^bb0(%score: f32, %query: i32, %key: i32, %term: f32):
    te.yield %term : f32
  }
  return
}

// -----

!t = tensor<1x4x8xf32>

func.func @f(%x: !t) {
  // expected-error @+1 {{needs a region `scores` that takes}}
  %y:2 = te.attention %x, %x, %x <heads = 1, kv_heads = 1>
      : (!t, !t, !t) -> (!t, tensor<1x1x4xf32>) scores {
  ^bb0(%score: f32, %query: i32, %key: i32, %term: f32):
    te.yield %score : f32
  }
  return
}

// -----

!t = tensor<1x4x8xf32>

func.func @f(%x: !t) {
  // expected-error @+1 {{needs a region `scores` that takes}}
  %y:2 = te.attention %x, %x, %x <heads = 1, kv_heads = 1>
      : (!t, !t, !t) -> (!t, tensor<1x1x4xf32>) scores {
  ^bb0(%score: f32, %query: i32, %key: i32):
    te.yield %key : i32
  }
  return
}

// -----

!t = tensor<1x4x8xf32>

func.func @f(%x: !t) {
  // expected-error @+1 {{needs a region `mask` that takes}}
  %y:2 = te.attention %x, %x, %x <heads = 1, kv_heads = 1>
      : (!t, !t, !t) -> (!t, tensor<1x1x4xf32>) mask {
  ^bb0(%query: i32, %key: i32):
    te.yield %key : i32
  }
  return
}

// -----

!t = tensor<1x4x8xf32>

func.func @f(%x: !t) {
  %y:2 = te.attention %x, %x, %x <heads = 1, kv_heads = 1>
      // expected-error @+1 {{`scores` takes an f32 first, and `mask` an i32}}
      : (!t, !t, !t) -> (!t, tensor<1x1x4xf32>) mask {
  ^bb0(%score: f32, %query: i32, %key: i32):
    te.yield %score : f32
  }
  return
}

// -----

!t = tensor<1x4x8xf32>
!lse = tensor<1x1x4xf32>
!bias = tensor<1x1x4x4xf32>

func.func @f(%x: !t, %lse: !lse, %bias: !bias) {
  // expected-error @+1 {{rising indices of captures in `trained`}}
  %y:4 = te.attention_grad %x, %x, %lse, %x, %x, %x captures (%bias) <heads = 1, kv_heads = 1>
      {trained = array<i64: 1>} : (!t, !t, !lse, !t, !t, !t, !bias) -> (!t, !t, !t, !bias) scores {
  ^bb0(%score: f32, %query: i32, %key: i32, %term: f32):
    te.yield %score, %score, %score : f32, f32, f32
  }
  return
}

// -----

!cache = tensor<2x16x8xf32>

func.func @f(%cache: !cache, %rows: tensor<2x4x6xf32>, %n: tensor<2xi32>) {
  // expected-error @+1 {{that of cache, but for its length}}
  %r = te.append_rows %cache, %rows, %n, %n
      : (!cache, tensor<2x4x6xf32>, tensor<2xi32>, tensor<2xi32>) -> !cache
  return
}

// -----

func.func @f(%n: tensor<2xi32>) {
  // expected-error @+1 {{one element for each sequence}}
  %r = te.token_positions %n, %n : (tensor<2xi32>, tensor<2xi32>) -> tensor<3x4xi32>
  return
}
