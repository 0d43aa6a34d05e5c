!tokens = tensor<2x8x32xbf16>
!weight = tensor<50x32xbf16>
!labels = tensor<2x8xi32>

func.func @forward(%x: !tokens, %weight: !weight, %labels: !labels) -> tensor<f32> {
  %loss = te.linear_cross_entropy %x, %weight, %labels
      {layer = "head", recipe = #te.recipe<current>, label_smoothing = 0.1 : f32,
       softcap = 30.0 : f32, z_loss = 1.0e-04 : f32, ignore_index = -1, chunk_rows = 8, sum}
      : (!tokens, !weight, !labels) -> tensor<f32>
  return %loss : tensor<f32>
}
