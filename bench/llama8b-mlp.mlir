// The second norm and the MLP of a Llama 3 8B block.

#tokens = #te.dims<batch: 2, seq: 4096>
!hidden = tensor<?x?x4096xbf16, #tokens>
!gated = tensor<?x?x28672xbf16, #tokens>
!inner = tensor<?x?x14336xbf16, #tokens>
!gamma = tensor<4096xbf16>
!fc1 = tensor<28672x4096xbf16>
!fc2 = tensor<4096x14336xbf16>

func.func @forward(%x: !hidden {te.name = "x"},
                   %gamma: !gamma {te.name = "norm.weight", te.role = #te.role<parameter>},
                   %fc1: !fc1 {te.name = "fc1.weight", te.role = #te.role<parameter>},
                   %fc2: !fc2 {te.name = "fc2.weight", te.role = #te.role<parameter>})
    -> (!hidden {te.name = "y"}) {
  %normed = te.norm rms %x, %gamma : (!hidden, !gamma) -> !hidden
  %gated = te.dense %normed, %fc1 contract [2] x [1] {layer = "fc1"} : (!hidden, !fc1) -> !gated
  %inner = te.activation swiglu %gated : (!gated) -> !inner
  %y = te.dense %inner, %fc2 contract [2] x [1] {layer = "fc2"} : (!inner, !fc2) -> !hidden
  return %y : !hidden
}
