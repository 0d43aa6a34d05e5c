// One linear layer of 64 experts.

#tokens = #te.dims<tokens: 32768>
!input = tensor<?x2048xbf16, #tokens>
!output = tensor<?x1536xbf16, #tokens>
!weight = tensor<64x1536x2048xbf16>
!sizes = tensor<64xi32>

func.func @forward(%x: !input {te.name = "x"}, %sizes: !sizes {te.name = "group_sizes"},
                   %weight: !weight {te.name = "weight", te.role = #te.role<parameter>})
    -> (!output {te.name = "y"}) {
  %y = te.grouped_dense %x, %weight groups %sizes {layer = "experts", transposed}
      : (!input, !weight, !sizes) -> !output
  return %y : !output
}
