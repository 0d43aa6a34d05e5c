// RUN: te-opt %s -te-check-lowered -split-input-file -verify-diagnostics

!t = tensor<8x8xf32>

func.func @forward(%x: !t) -> !t {
  // expected-error @+1 {{'te.dense' op was left behind; run te-lower-dense}}
  %y = te.dense %x, %x contract [1] x [1] : (!t, !t) -> !t
  return %y : !t
}

// -----

!t = tensor<8x8xf32>

func.func @forward(%x: !t) -> !t {
  // expected-error @+1 {{'te.gemm' op was left behind with its recipe}}
  %y = te.gemm fprop %x rowwise, %x rowwise {layer = "fc", recipe = #te.recipe<current>}
      : (!t, !t) -> !t
  return %y : !t
}

// -----

func.func @forward() {
  // expected-error @+1 {{'func.call' op is not supported; an entry point holds only te ops,}}
  call @forward() : () -> ()
  return
}

// -----

// expected-error @+1 {{the program has no entry point; add a func.func @forward}}
module {}

// -----

func.func @forward() { return }
// expected-error @+1 {{@helper is not an entry point}}
func.func @helper() { return }

// -----

// expected-error @+1 {{@forward must have a body}}
func.func private @forward()

// -----

// expected-error @+1 {{argument "arg0" of @forward has type 'tensor<*xf32>', but must be}}
func.func @forward(%x: tensor<*xf32>) { return }

// -----

// expected-error @+1 {{give each '?' a name and a bound}}
func.func @forward(%x: tensor<?xf32>) { return }

// -----

// expected-error @+1 {{the role record and the type i1 go together}}
func.func @forward(%flag: i1) { return }

// -----

// expected-error @+1 {{bounds "n" by 8, but its bound is 4 elsewhere}}
func.func @forward(%a: tensor<?xi32, #te.dims<n: 4>>, %b: tensor<?xi32, #te.dims<n: 8>>) { return }

// -----

func.func @forward() {
  // expected-error @+1 {{has the dimension [n: 4], which no argument or result}}
  %0 = te.zeros : tensor<?x8xf32, #te.dims<n: 4>>
  return
}

// -----

// expected-error @+1 {{argument "x" of @forward appears twice}}
func.func @forward(%a: tensor<f32> {te.name = "x"}, %b: tensor<f32> {te.name = "x"}) { return }

// -----

func.func @forward(%x: tensor<2xf32> {te.name = "x"}) { return }
// expected-error @+1 {{one name is one tensor}}
func.func @backward(%x: tensor<3xf32> {te.name = "x"}) { return }

// -----

// expected-error @+1 {{has role state, so it updates an argument in place; add an argument}}
func.func @forward(%x: tensor<f32>) -> (tensor<f32> {te.role = #te.role<state>}) {
  return %x : tensor<f32>
}

// -----

func.func @forward() { return }
// expected-error @+1 {{saved values go from the results of @forward}}
func.func @backward(%x: tensor<f32> {te.role = #te.role<saved>}) { return }
