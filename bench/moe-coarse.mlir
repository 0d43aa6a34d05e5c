// One linear layer of 8 experts.

#tokens = #te.dims<tokens: 32768>
!input = tensor<?x7168xbf16, #tokens>
!output = tensor<?x4096xbf16, #tokens>
!weight = tensor<8x4096x7168xbf16>
!sizes = tensor<8xi32>

func.func @forward(%x: !input {te.name = "x"}, %sizes: !sizes {te.name = "group_sizes"},
                   %weight: !weight {te.name = "weight", te.role = #te.role<parameter>})
    -> (!output {te.name = "y"}) {
  %y = te.grouped_dense %x, %weight groups %sizes {layer = "experts", transposed}
      : (!input, !weight, !sizes) -> !output
  return %y : !output
}
