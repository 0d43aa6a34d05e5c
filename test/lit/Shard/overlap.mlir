// RUN: te-opt %s -te-overlap-collectives=always -split-input-file -verify-diagnostics -o %t
// RUN: FileCheck %s < %t
// What is started is left alone.
// RUN: te-opt %t -te-overlap-collectives=always -split-input-file | FileCheck %s

!chunk = !te.quantized<tensor<5x32xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>
!whole = !te.quantized<tensor<15x32xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>
!w = !te.quantized<tensor<8x32xf8E4M3FN>, rowwise, 1x32xf8E8M0FNU>

// CHECK-LABEL: func @forward
// CHECK-NEXT: %[[A:.*]] = te.ring_exchange start %arg0 shifts [1]
// CHECK-NEXT: %[[B:.*]] = te.ring_exchange start %arg0 shifts [2]
// CHECK-NEXT: %[[Y0:.*]] = te.scaled_gemm fprop %arg0, %arg1
// CHECK-NEXT: %[[X1:.*]] = te.wait %[[A]]
// CHECK-NEXT: %[[Y1:.*]] = te.scaled_gemm fprop %[[X1]], %arg1
// CHECK-NEXT: %[[X2:.*]] = te.wait %[[B]]
// CHECK-NEXT: %[[X:.*]] = te.assemble %arg0, %[[X1]], %[[X2]]
// CHECK-NEXT: %[[Y2:.*]] = te.scaled_gemm fprop %[[X2]], %arg1
// CHECK-NEXT: %[[Y:.*]] = te.assemble %[[Y0]], %[[Y1]], %[[Y2]]
// CHECK-NEXT: return %[[Y]], %[[X]]
func.func @forward(%x: !chunk, %w: !w) -> (tensor<15x8xbf16>, !whole) {
  %all = te.all_gather %x over <"tp", 3> : (!chunk) -> !whole
  %y = te.scaled_gemm fprop %all, %w {layer = "fc"} : (!whole, !w) -> tensor<15x8xbf16>
  return %y, %all : tensor<15x8xbf16>, !whole
}

// -----

!x = tensor<15x8xbf16>

// CHECK-LABEL: func @forward
// CHECK-NEXT: te.chunk %arg0 shift 1
// CHECK-NEXT: %[[T1:.*]] = te.gemm
// CHECK-NEXT: te.ring_exchange start %[[T1]] shifts [2]
// CHECK-NEXT: te.chunk %arg0 shift 2
// CHECK-NEXT: %[[T2:.*]] = te.gemm
// CHECK-NEXT: te.ring_exchange start %[[T2]] shifts [1]
// CHECK-NEXT: te.chunk %arg0 over
// CHECK-NEXT: %[[OWN:.*]] = te.gemm
// CHECK-COUNT-2: te.wait
// CHECK-NEXT: %[[SUM:.*]] = te.add {{.*}} -> tensor<5x8xf32>
// CHECK-NEXT: te.add %[[SUM]], %[[OWN]] {{.*}} -> tensor<5x8xbf16>
func.func @forward(%x: !x, %w: tensor<8x8xbf16>) -> tensor<5x8xbf16> {
  %part = te.gemm fprop %x rowwise, %w rowwise {layer = "fc"} : (!x, tensor<8x8xbf16>) -> !x
  %y = te.reduce_scatter %part over <"tp", 3> : (!x) -> tensor<5x8xbf16>
  return %y : tensor<5x8xbf16>
}

// -----

!chunk = tensor<4x8xbf16>
!whole = tensor<8x8xbf16>

// Each of a layer's two backward transfers runs beside the GEMM that does not need it.
// CHECK-LABEL: func @forward
// CHECK-NEXT: %[[GATHER:.*]] = te.all_gather start
// CHECK-NEXT: te.gemm dgrad
// CHECK-NEXT: %[[SCATTER:.*]] = te.reduce_scatter start
// CHECK-NEXT: te.wait %[[GATHER]]
// CHECK-NEXT: te.gemm wgrad
// CHECK-NEXT: te.wait %[[SCATTER]]
func.func @forward(%dy: !whole, %x: !chunk, %w: !whole) -> (!chunk, !whole) {
  %part = te.gemm dgrad %dy rowwise, %w columnwise {layer = "fc"} : (!whole, !whole) -> !whole
  %all = te.all_gather %x over <"tp", 2> : (!chunk) -> !whole
  %dw = te.gemm wgrad %dy columnwise, %all columnwise {layer = "fc"} : (!whole, !whole) -> !whole
  %dx = te.reduce_scatter %part over <"tp", 2> : (!whole) -> !chunk
  return %dx, %dw : !chunk, !whole
}

// -----

!chunk = tensor<4x8xbf16>
!whole = tensor<8x8xbf16>

// CHECK-LABEL: func @forward
// CHECK-NOT: start
func.func @forward(%x: !chunk) -> !chunk {
  // expected-remark @+1 {{and no GEMM multiplies the rows that it gathers}}
  %all = te.all_gather %x over <"tp", 2> : (!chunk) -> !whole
  // expected-remark @+1 {{and it does not take the result of a GEMM that nothing else reads}}
  %y = te.reduce_scatter %all over <"tp", 2> : (!whole) -> !chunk
  return %y : !chunk
}
