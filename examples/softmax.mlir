// A softmax over rows of 8192 columns, written in primitives. It is one kernel, and so is its
// gradient.
//
//   te-compile examples/softmax.mlir --require-fusion -o softmax.tem
//   te-run softmax.tem --device cpu --size rows=4 --outputs softmax.safetensors

!matrix = tensor<?x8192xbf16, #te.dims<rows: 16384>>
!wide = tensor<?x8192xf32, #te.dims<rows: 16384>>
!per_row = tensor<?x1xf32, #te.dims<rows: 16384>>

func.func @forward(%x: !matrix {te.name = "x"}) -> (!matrix {te.name = "y"}) {
  // The shift keeps the powers finite and cancels in the quotient, so it needs no gradient.
  %largest = te.reduce max %x per_row {te.label = "softmax"} : (!matrix) -> !per_row
  %shift = te.stop_gradient %largest {te.label = "softmax"} : (!per_row) -> !per_row
  %powers = te.map (%value = %x, %by = %shift) {te.label = "softmax"}
      : (!matrix, !per_row) -> !wide {
    %shifted = arith.subf %value, %by : f32
    %power = math.exp %shifted : f32
    te.yield %power : f32
  }
  %sums = te.reduce sum %powers per_row {te.label = "softmax"} : (!wide) -> !per_row
  // One division for each row costs less than one for each element.
  %inverses = te.map (%sum = %sums) {te.label = "softmax"} : (!per_row) -> !per_row {
    %one = arith.constant 1.0 : f32
    %inverse = arith.divf %one, %sum : f32
    te.yield %inverse : f32
  }
  %y = te.map (%power = %powers, %inverse = %inverses) {te.label = "softmax"}
      : (!wide, !per_row) -> !matrix {
    %share = arith.mulf %power, %inverse : f32
    te.yield %share : f32
  }
  return %y : !matrix
}
