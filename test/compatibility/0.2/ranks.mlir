// The ops of ring attention, and of experts that send only the rows that are routed.

!rows = tensor<4x32x64xbf16>
func.func @counted(%buffer: !rows, %sent: tensor<8xi32>, %received: tensor<8xi32>) -> !rows {
  %arrived = te.all_to_all_v %buffer counts %sent, %received over <"ep", 4>
      : (!rows, tensor<8xi32>, tensor<8xi32>) -> !rows
  return %arrived : !rows
}

!queries = tensor<2x8x128xbf16>
!keys = tensor<2x8x64xbf16>
func.func @ring(%q: !queries, %k: !keys, %v: !keys) -> !queries {
  %y, %log_sum_exp = te.ring_attention %q, %k, %v <heads = 4, kv_heads = 2, causal = true>
      over <"cp", 4> : (!queries, !keys, !keys) -> (!queries, tensor<2x4x8xf32>)
  return %y : !queries
}

func.func @steps(%rank: tensor<i32>, %offsets: tensor<3xi32>) -> (tensor<4xi32>, tensor<4x8xi32>) {
  %step:5 = te.plan_ring_step %rank {size = 4, step = 1, key_rows = 8, causal} : (tensor<i32>)
      -> (tensor<4xi32>, tensor<4xi32>, tensor<4xi32>, tensor<4xi32>, tensor<2x8x1xf32>)
  %sources, %places = te.order_runs %offsets
      : (tensor<3xi32>) -> (tensor<1x32xi32>, tensor<4x8xi32>)
  return %step#0, %places : tensor<4xi32>, tensor<4x8xi32>
}
