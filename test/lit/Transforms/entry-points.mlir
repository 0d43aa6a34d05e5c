// RUN: te-opt %s -te-autodiff -te-split-step -te-check-lowered -split-input-file \
// RUN:   -verify-diagnostics | FileCheck %s

!t = tensor<8x8xf32>
#parameter = #te.role<parameter>
#gradient = #te.role<gradient>

// Only @forward is differentiated, and its backward pass comes before the declared entry points.
// CHECK: func @forward
// CHECK: func @backward({{.*}} -> (tensor<8x8xf32> {te.name = "grad.w"
// CHECK: func @update({{.*}} attributes {te.entry}
// CHECK-NEXT: te.add
// CHECK-NEXT: return
func.func @forward(%w: !t {te.name = "w", te.role = #parameter}) -> !t {
  %y = te.activation relu %w : (!t) -> !t
  return %y : !t
}
func.func @update(%w: !t {te.name = "w", te.role = #parameter},
                  %grad: !t {te.name = "grad.w", te.role = #gradient})
    -> (!t {te.name = "w", te.role = #parameter}) attributes {te.entry} {
  %new = te.add %w, %grad : (!t, !t) -> !t
  return %new : !t
}

// -----

!t = tensor<8x8xf32>

// Without a backward pass, the caller gives the gradient. It too can be updated in place.
// CHECK: func @clip
// CHECK-NOT: func @backward
func.func @clip(%grad: !t {te.name = "grad.w", te.role = #te.role<gradient>})
    -> (!t {te.name = "grad.w", te.role = #te.role<gradient>}) attributes {te.entry} {
  %new = te.activation relu %grad : (!t) -> !t
  return %new : !t
}

// -----

!t = tensor<8x8xf32>
#parameter = #te.role<parameter>

// The gradient of a sum needs neither term, so forward may update one.
// CHECK: func @forward({{.*}} -> (tensor<8x8xf32> {te.name = "y"}, tensor<8x8xf32> {te.name = "w"
// CHECK: func @backward
func.func @forward(%x: !t, %w: !t {te.name = "w", te.role = #parameter, te.frozen})
    -> (!t {te.name = "y"}, !t {te.name = "w", te.role = #parameter}) {
  %y = te.add %x, %w : (!t, !t) -> !t
  %new = te.add %w, %w : (!t, !t) -> !t
  return %y, %new : !t, !t
}

// -----

!t = tensor<8x8xf32>
#parameter = #te.role<parameter>

// expected-error @+1 {{argument "w" of @backward needs the value that @forward read, but @forward updates it in place}}
func.func @forward(%w: !t {te.name = "w", te.role = #parameter})
    -> (!t, !t {te.name = "w", te.role = #parameter}) {
  %y = te.activation gelu %w : (!t) -> !t
  return %y, %y : !t, !t
}

// -----

!t = tensor<8x8xf32>
#parameter = #te.role<parameter>

func.func @forward() { return }
// expected-error @+1 {{result "w" of @backward updates a parameter}}
func.func @backward(%w: !t {te.name = "w", te.role = #parameter})
    -> (!t {te.name = "w", te.role = #parameter}) {
  return %w : !t
}

// -----

// expected-error @+1 {{has role parameter, so it updates an argument in place; add an argument of that name}}
func.func @update(%x: tensor<f32>) -> (tensor<f32> {te.role = #te.role<parameter>})
    attributes {te.entry} {
  return %x : tensor<f32>
}

// -----

// expected-error @+1 {{is a gradient, which only @backward or an entry point with te.entry can take}}
func.func @forward(%x: tensor<f32> {te.role = #te.role<gradient>}) { return }

// -----

func.func @forward(%x: tensor<8xf32> {te.name = "x"}) -> tensor<8xf32> {
  return %x : tensor<8xf32>
}
// expected-error @+1 {{@update takes the gradient "grad.z", which no entry point computes}}
func.func @update(%grad: tensor<8xf32> {te.name = "grad.z", te.role = #te.role<gradient>})
    -> (tensor<8xf32> {te.name = "grad.z", te.role = #te.role<gradient>}) attributes {te.entry} {
  %zeros = te.zeros : tensor<8xf32>
  return %zeros : tensor<8xf32>
}

// -----

func.func @forward(%x: tensor<8xf32>) -> tensor<8xf32> { return %x : tensor<8xf32> }
// expected-error @+1 {{"arg0" of @other would be one tensor with that of @forward; give it a te.name}}
func.func @other(%x: tensor<8xf32>) attributes {te.entry} { return }

// -----

func.func @forward(%x: tensor<8xf32> {te.role = #te.role<input>}) -> tensor<8xf32> {
  // expected-error @+1 {{an entry point holds only te ops, and arithmetic goes in a te.map}}
  %y = arith.mulf %x, %x : tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

// expected-error @+1 {{is saved, but only @forward saves values}}
func.func @other(%x: tensor<f32>) -> (tensor<f32> {te.role = #te.role<saved>})
    attributes {te.entry} {
  return %x : tensor<f32>
}

// -----

// expected-error @+1 {{@backward needs a @forward}}
func.func @backward() { return }

// -----

// expected-error @+1 {{@forward has te.backward, which is the compiler's own}}
func.func @forward(%x: tensor<f32> {te.backward}) { return }

// -----

func.func @forward() { return }
// expected-error @+1 {{@helper was left behind; run te-inline-calls}}
func.func private @helper() { return }
