// What the backward pass repeats of primitives. Each step returns from it what it is said to need.
// RUN: te-opt %s -te-split-step -split-input-file | FileCheck %s

!x = tensor<8x64xbf16>
!wide = tensor<8x64xf32>
!row = tensor<8x1xf32>

// The powers are wider than what they come from. Values for each row are saved.
// CHECK-LABEL: func @forward
// CHECK: %[[H:.*]] = te.activation
// CHECK: %[[LARGEST:.*]] = te.reduce max
// CHECK: %[[SUMS:.*]] = te.reduce sum
// CHECK-NEXT: %[[LOGS:.*]] = te.map
// CHECK: return %[[H]], %[[LARGEST]], %[[LOGS]] :
// CHECK-LABEL: func @backward
// CHECK-DAG: te.convert
// CHECK-DAG: te.stop_gradient
// CHECK: math.exp
// CHECK-NOT: math.log
func.func @forward(%x: !x) -> (!wide {te.backward}, !row {te.backward}) {
  %h = te.activation gelu %x : (!x) -> !x
  %widened = te.convert %h : (!x) -> !wide
  %largest = te.reduce max %widened per_row : (!wide) -> !row
  %shift = te.stop_gradient %largest : (!row) -> !row
  %powers = te.map (%a = %widened, %b = %shift) : (!wide, !row) -> !wide {
    %shifted = arith.subf %a, %b : f32
    %power = math.exp %shifted : f32
    te.yield %power : f32
  }
  %sums = te.reduce sum %powers per_row : (!wide) -> !row
  %logs = te.map (%a = %sums) : (!row) -> !row {
    %log = math.log %a : f32
    te.yield %log : f32
  }
  te.begin_backward
  return %powers, %logs : !wide, !row
}

// -----

!x = tensor<8x64xbf16>

// Two operands cost more than one result.
// CHECK-LABEL: func @forward
// CHECK: %[[PRODUCT:.*]] = te.map
// CHECK: return %[[PRODUCT]] :
// CHECK-LABEL: func @backward
// CHECK-NEXT: return
func.func @forward(%x: !x) -> (!x {te.backward}) {
  %left = te.activation gelu %x : (!x) -> !x
  %right = te.activation relu %x : (!x) -> !x
  %product = te.map (%a = %left, %b = %right) : (!x, !x) -> !x {
    %c = arith.mulf %a, %b : f32
    te.yield %c : f32
  }
  te.begin_backward
  return %product : !x
}

// -----

!x = tensor<8x64xbf16>
!wide = tensor<8x64xf32>

// A value that is reached in three ways counts once.
// CHECK-LABEL: func @forward
// CHECK-NEXT: %[[H:.*]] = te.activation
// CHECK-NEXT: return %[[H]] :
// CHECK-LABEL: func @backward
// CHECK: math.fma
func.func @forward(%x: !x) -> (!wide {te.backward}) {
  %h = te.activation gelu %x : (!x) -> !x
  %turned = te.rotate_half %h {head_dim = 32, rotary_dim = 32, distance = 16} : (!x) -> !wide
  %sines = te.map (%a = %h) : (!x) -> !wide {
    %c = math.sin %a : f32
    te.yield %c : f32
  }
  %y = te.map (%a = %turned, %b = %sines, %c = %h) : (!wide, !wide, !x) -> !wide {
    %d = math.fma %a, %b, %c : f32
    te.yield %d : f32
  }
  te.begin_backward
  return %y : !wide
}

// -----

!x = tensor<8x64xbf16>
!wide = tensor<8x64xf32>

// Each pass keeps its own results of a map, and nothing is saved for the others.
// CHECK-LABEL: func @forward
// CHECK-NOT: saved
// CHECK-NOT: math.sin
// CHECK: math.cos
// CHECK-LABEL: func @backward
// CHECK-NEXT: te.gather_rows
// CHECK-NOT: math.cos
// CHECK: math.sin
// CHECK-NOT: math.cos
func.func @forward(%table: tensor<100x64xbf16>, %tokens: tensor<8xi32>, %x: !x)
    -> (!wide, !wide {te.backward}) {
  %rows = te.gather_rows %table, %tokens : (tensor<100x64xbf16>, tensor<8xi32>) -> !x
  %h = te.activation gelu %x : (!x) -> !x
  %sines, %cosines = te.map (%a = %rows, %b = %h) : (!x, !x) -> (!wide, !wide) {
    %sine = math.sin %a : f32
    %cosine = math.cos %b : f32
    te.yield %sine, %cosine : f32, f32
  }
  te.begin_backward
  return %cosines, %sines : !wide, !wide
}
