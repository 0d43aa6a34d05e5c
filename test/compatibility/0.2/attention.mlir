// What attention has gained since 0.1.

!rows = tensor<2x4x64xbf16>
!cache = tensor<2x16x64xbf16>
!counts = tensor<2xi32>
!bias = tensor<1x1x4x16xf32>
!lse = tensor<2x1x4xf32>

func.func @forward(%x: !rows, %cache: !cache, %starts: !counts, %counts: !counts, %bias: !bias)
    -> (tensor<2x4xi32>, !rows, !rows, !bias) {
  %positions = te.token_positions %starts, %counts : (!counts, !counts) -> tensor<2x4xi32>
  %keys = te.append_rows %cache, %x, %starts, %counts : (!cache, !rows, !counts, !counts) -> !cache
  %y, %lse = te.attention %x, %keys, %keys captures (%bias) <heads = 1, kv_heads = 1>
      : (!rows, !cache, !cache, !bias) -> (!rows, !lse) scores {
  ^bb0(%score: f32, %query: i32, %key: i32, %term: f32):
    %new = arith.addf %score, %term : f32
    te.yield %new : f32
  } mask {
  ^bb0(%query: i32, %key: i32, %term: f32):
    %seen = arith.cmpi ne, %query, %key : i32
    te.yield %seen : i1
  }
  %grads:4 = te.attention_grad %x, %y, %lse, %x, %keys, %keys captures (%bias)
      log_sum_exp_grad %lse <heads = 1, kv_heads = 1> {trained = array<i64: 0>}
      : (!rows, !rows, !lse, !rows, !cache, !cache, !bias, !lse) -> (!rows, !cache, !cache, !bias) scores {
  ^bb0(%score: f32, %query: i32, %key: i32, %term: f32):
    %new = arith.addf %score, %term : f32
    %one = arith.constant 1.0 : f32
    te.yield %new, %one, %one : f32, f32, f32
  }
  %packed:2 = te.attention %x, %x, %x offsets %starts, %starts <heads = 1, kv_heads = 1> {quantized}
      : (!rows, !rows, !rows, !counts, !counts) -> (!rows, !lse)
  return %positions, %y, %packed#0, %grads#3 : tensor<2x4xi32>, !rows, !rows, !bias
}
