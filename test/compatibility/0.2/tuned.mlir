// What tuning.json was made for, under --recipe delayed.

!x = tensor<?x1024xbf16, #te.dims<tokens: 4096>>
!y = tensor<?x2048xbf16, #te.dims<tokens: 4096>>
!w = tensor<2048x1024xbf16>

func.func @forward(%x: !x {te.name = "x"}, %w: !w {te.name = "w", te.role = #te.role<parameter>})
    -> (!y {te.name = "y"}) {
  %h = te.dense %x, %w contract [1] x [1] {layer = "fc"} : (!x, !w) -> !y
  %y = te.activation gelu %h : (!y) -> !y
  return %y : !y
}
