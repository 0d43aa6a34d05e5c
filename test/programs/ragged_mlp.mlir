// A norm and two layers, none of whose sizes suits a vector or an FP8 GEMM.

!hidden = tensor<?x50xbf16, #te.dims<tokens: 37>>
!inner = tensor<?x75xbf16, #te.dims<tokens: 37>>

func.func @forward(
    %x: !hidden {te.name = "x"},
    %gamma: tensor<50xbf16> {te.name = "norm.weight", te.role = #te.role<parameter>},
    %beta: tensor<50xbf16> {te.name = "norm.bias", te.role = #te.role<parameter>},
    %w_up: tensor<75x50xbf16> {te.name = "up.weight", te.role = #te.role<parameter>},
    %b_up: tensor<75xbf16> {te.name = "up.bias", te.role = #te.role<parameter>},
    %w_down: tensor<50x75xbf16> {te.name = "down.weight", te.role = #te.role<parameter>})
    -> (!hidden {te.name = "y"}) {
  %normed = te.norm layer %x, %gamma, %beta : (!hidden, tensor<50xbf16>, tensor<50xbf16>) -> !hidden
  %up = te.dense %normed, %w_up, %b_up contract [1] x [1] {layer = "up"}
      : (!hidden, tensor<75x50xbf16>, tensor<75xbf16>) -> !inner
  %active = te.activation gelu %up : (!inner) -> !inner
  %down = te.dense %active, %w_down contract [1] x [1] {layer = "down"}
      : (!inner, tensor<50x75xbf16>) -> !hidden
  %y = te.add %x, %down : (!hidden, !hidden) -> !hidden
  return %y : !hidden
}
