// RUN: te-opt %s --te-generate-gemms=gemms=alone | FileCheck %s

!y = tensor<64x64xbf16>
!part = tensor<64x8xbf16>

// More users than a small vector holds without the heap.
// CHECK-LABEL: func @forward
// CHECK-NEXT: %[[Y:.*]]:2 = te_kernel.call @fc_fprop
// CHECK-COUNT-8: te.slice %[[Y]]#1
func.func @forward(%x: !y, %w: !y) -> !y {
  %y = te.gemm fprop %x rowwise, %w rowwise {layer = "fc"} : (!y, !y) -> !y
  %0 = te.slice %y axis 1 from 56 : (!y) -> !part
  %1 = te.slice %y axis 1 from 48 : (!y) -> !part
  %2 = te.slice %y axis 1 from 40 : (!y) -> !part
  %3 = te.slice %y axis 1 from 32 : (!y) -> !part
  %4 = te.slice %y axis 1 from 24 : (!y) -> !part
  %5 = te.slice %y axis 1 from 16 : (!y) -> !part
  %6 = te.slice %y axis 1 from 8 : (!y) -> !part
  %7 = te.slice %y axis 1 from 0 : (!y) -> !part
  %all = te.concat %0, %1, %2, %3, %4, %5, %6, %7 axis 1
      : (!part, !part, !part, !part, !part, !part, !part, !part) -> !y
  return %all : !y
}
