// The source of artifact.tem, which has generated attention, booleans and a declared entry point.

!x = tensor<?x?x64xbf16, #te.dims<batch: 2, seq: 32>>
!lse = tensor<?x1x?xf32, #te.dims<batch: 2, seq: 32>>
!kept = tensor<64xi1>
!w = tensor<64x64xbf16>

func.func @forward(%x: !x {te.name = "x"}, %kept: !kept {te.name = "kept"},
                   %w: !w {te.name = "w", te.role = #te.role<parameter>}) -> (!x {te.name = "y"}) {
  %h = te.dense %x, %w contract [2] x [1] {layer = "fc"} : (!x, !w) -> !x
  %seen, %lse = te.attention %h, %x, %x <heads = 1, kv_heads = 1, causal = true>
      : (!x, !x, !x) -> (!x, !lse)
  %y = te.map (%new = %seen, %old = %h, %keeps = %kept) : (!x, !x, !kept) -> !x {
    %chosen = arith.select %keeps, %old, %new : f32
    te.yield %chosen : f32
  }
  return %y : !x
}

func.func @sgd(%w: !w {te.name = "w", te.role = #te.role<parameter>},
               %grad: !w {te.name = "grad.w", te.role = #te.role<gradient>})
    -> (!w {te.name = "w", te.role = #te.role<parameter>}) attributes {te.entry} {
  %new = te.map (%old = %w, %slope = %grad) : (!w, !w) -> !w {
    %rate = arith.constant -0.005 : f32
    %moved = math.fma %slope, %rate, %old : f32
    te.yield %moved : f32
  }
  return %new : !w
}
