// A linear layer from 768 to 3072 features, with a bias, on up to 2048 tokens.
//
//   te-compile examples/linear.mlir --recipe delayed -o linear.tem
//   te-run linear.tem --device cpu --size tokens=64 --outputs linear.safetensors

!input = tensor<?x768xbf16, #te.dims<tokens: 2048>>
!weight = tensor<3072x768xbf16>
!bias = tensor<3072xbf16>
!output = tensor<?x3072xbf16, #te.dims<tokens: 2048>>

func.func @forward(%x: !input {te.name = "x"},
                   %weight: !weight {te.name = "weight", te.role = #te.role<parameter>},
                   %bias: !bias {te.name = "bias", te.role = #te.role<parameter>})
    -> (!output {te.name = "y"}) {
  %y = te.dense %x, %weight, %bias contract [1] x [1] {layer = "linear"}
      : (!input, !weight, !bias) -> !output
  return %y : !output
}
