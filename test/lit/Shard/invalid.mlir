// RUN: te-opt %s -te-shard=tp=2 -split-input-file -verify-diagnostics

!x = tensor<4x8xf32>
func.func @forward(%x: !x, %w: tensor<8x8xf32>) -> !x {
  // expected-error @+1 {{must be lowered before it is sharded}}
  %y = te.dense %x, %w contract [1] x [1] : (!x, tensor<8x8xf32>) -> !x
  return %y : !x
}

// -----

!x = tensor<4x8xf32>
func.func @forward(%x: !x, %w: tensor<8x8xf32> {te.name = "w"}) -> !x {
  %h = te.gemm fprop %x rowwise, %w rowwise {layer = "a"} : (!x, tensor<8x8xf32>) -> !x
  // expected-error @+1 {{it needs "w" split along dimension 1, but that is split along dimension 0}}
  %y = te.gemm fprop %h rowwise, %w rowwise {layer = "b"} : (!x, tensor<8x8xf32>) -> !x
  return %y : !x
}

// -----

!x = tensor<4x8xf32>
// expected-error @+1 {{tp has no effect: no op of the program can be split}}
module {
  func.func @forward(%x: !x, %w: tensor<8x8xf32>, %gamma: tensor<8xf32>) -> !x {
    // expected-remark @+1 {{holds all of the layer "a": te.norm needs whole rows of its result}}
    %h = te.gemm fprop %x rowwise, %w rowwise {layer = "a"} : (!x, tensor<8x8xf32>) -> !x
    %y = te.norm rms %h, %gamma : (!x, tensor<8xf32>) -> !x
    return %y : !x
  }
}

// -----

!x = tensor<8xf32>
// expected-error @+1 {{the group "tp" has the sizes 2 and 4}}
module {
  func.func @forward(%x: !x) -> !x {
    %a = te.all_reduce sum %x over <"tp", 2> : (!x) -> !x
    %b = te.all_reduce sum %a over <"tp", 4> : (!x) -> !x
    return %b : !x
  }
}
