// The mean cross-entropy of soft-capped logits over a vocabulary of 128,256, written in primitives.
// Tokens whose label is -100 are left out. Forward reads the logits once, and saves a few numbers
// for each token.
//
//   te-compile examples/cross_entropy.mlir --require-fusion -o cross_entropy.tem
//   te-run cross_entropy.tem --device cpu --size tokens=4 --outputs cross_entropy.safetensors

!logits = tensor<?x128256xbf16, #te.dims<tokens: 8192>>
!wide = tensor<?x128256xf32, #te.dims<tokens: 8192>>
!labels = tensor<?xi32, #te.dims<tokens: 8192>>
!label_per_row = tensor<?x1xi32, #te.dims<tokens: 8192>>
!per_row = tensor<?x1xf32, #te.dims<tokens: 8192>>

func.func @forward(%logits: !logits {te.name = "logits"}, %labels: !labels {te.name = "labels"})
    -> (tensor<f32> {te.name = "loss"}) {
  %targets = te.reshape %labels : (!labels) -> !label_per_row
  %columns = te.iota axis 0 : tensor<128256xi32>

  // The cap of 30 keeps the powers and their sum far inside FP32, so no maximum is subtracted. The
  // quick tanh errs by a quarter of the logits' own rounding to BF16.
  %powers, %picked = te.map (%logit = %logits, %column = %columns, %target = %targets)
      {te.label = "cross_entropy"} : (!logits, tensor<128256xi32>, !label_per_row) -> (!wide, !wide) {
    %zero = arith.constant 0.0 : f32
    %cap = arith.constant 30.0 : f32
    %inverse_cap = arith.constant 0.0333333333 : f32
    %scaled = arith.mulf %logit, %inverse_cap : f32
    %bounded = math.tanh %scaled fastmath<afn> : f32
    %capped = arith.mulf %bounded, %cap : f32
    %power = math.exp %capped : f32
    %is_target = arith.cmpi eq, %column, %target : i32
    %if_target = arith.select %is_target, %capped, %zero : f32
    te.yield %power, %if_target : f32, f32
  }
  %sums = te.reduce sum %powers per_row {te.label = "cross_entropy"} : (!wide) -> !per_row
  %target_logits = te.reduce sum %picked per_row {te.label = "cross_entropy"} : (!wide) -> !per_row

  %losses, %counted = te.map (%sum = %sums, %target_logit = %target_logits, %target = %targets)
      {te.label = "cross_entropy"} : (!per_row, !per_row, !label_per_row) -> (!per_row, !per_row) {
    %zero = arith.constant 0.0 : f32
    %ignored = arith.constant -100 : i32
    %counts = arith.cmpi ne, %target, %ignored : i32
    %log_sum = math.log %sum : f32
    %loss = arith.subf %log_sum, %target_logit : f32
    %if_counted = arith.select %counts, %loss, %zero : f32
    %count = arith.uitofp %counts : i1 to f32
    te.yield %if_counted, %count : f32, f32
  }
  %total = te.reduce sum %losses scalar {te.label = "total"} : (!per_row) -> tensor<f32>
  %tokens = te.reduce sum %counted scalar {te.label = "total"} : (!per_row) -> tensor<f32>
  %mean = te.map (%sum = %total, %count = %tokens) {te.label = "mean"}
      : (tensor<f32>, tensor<f32>) -> tensor<f32> {
    %quotient = arith.divf %sum, %count : f32
    te.yield %quotient : f32
  }
  return %mean : tensor<f32>
}
