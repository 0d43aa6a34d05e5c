// A linear layer with a bias.

!input = tensor<?x64xbf16, #te.dims<tokens: 48>>
!output = tensor<?x96xbf16, #te.dims<tokens: 48>>

func.func @forward(%x: !input {te.name = "x"},
                   %weight: tensor<96x64xbf16> {te.name = "weight", te.role = #te.role<parameter>},
                   %bias: tensor<96xbf16> {te.name = "bias", te.role = #te.role<parameter>})
    -> (!output {te.name = "y"}) {
  %y = te.dense %x, %weight, %bias contract [1] x [1] {layer = "linear"}
      : (!input, tensor<96x64xbf16>, tensor<96xbf16>) -> !output
  return %y : !output
}
