// The source of artifact.tem, which has kernels, a generated GEMM, cuBLASLt's GEMMs and attention.

!x = tensor<?x?x64xbf16, #te.dims<batch: 2, seq: 32>>
!lse = tensor<?x1x?xf32, #te.dims<batch: 2, seq: 32>>
!w = tensor<64x64xbf16>

func.func @forward(%x: !x {te.name = "x"}, %w: !w {te.name = "w", te.role = #te.role<parameter>})
    -> (!x {te.name = "y"}) {
  %h = te.dense %x, %w contract [2] x [1] {layer = "fc"} : (!x, !w) -> !x
  %y, %lse = te.attention %h, %x, %x <heads = 1, kv_heads = 1, causal = true> : (!x, !x, !x) -> (!x, !lse)
  return %y : !x
}
