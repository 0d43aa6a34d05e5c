// RUN: te-opt %s -te-lower-dense -te-autodiff -te-apply-recipe=recipe=current -te-fuse-casts \
// RUN:   -canonicalize -cse -te-split-step -te-cut-at-amaxes -split-input-file | FileCheck %s
// RUN: te-opt %s -te-lower-dense -te-autodiff -te-split-step -te-cut-at-amaxes -split-input-file \
// RUN:   | FileCheck %s --check-prefix=PLAIN
// RUN: not te-opt %s -te-lower-dense -te-autodiff -te-apply-recipe=recipe=delayed \
// RUN:   -te-split-step -te-cut-at-amaxes -split-input-file 2>&1 | FileCheck %s --check-prefix=DELAYED

!t = tensor<8x8xbf16>

// The amaxes of the input and of both kernels wait for nothing.
// CHECK: module attributes {te.segment_of = "forward"}
// CHECK-NEXT: func @forward
// CHECK-SAME: "amax.forward.{{[0-9]}}.of.x"
// CHECK-SAME: "amax.forward.{{[0-9]}}.of.up"
// CHECK-SAME: "amax.forward.{{[0-9]}}.of.down"
// CHECK-COUNT-3: te.amax
// CHECK-NEXT: return

// CHECK: module attributes {te.segment_of = "forward"}
// CHECK: te.scaled_gemm fprop
// CHECK: te.amax
// CHECK-NOT: te.scaled_gemm

// CHECK: module attributes {te.segment_of = "forward"}
// CHECK-NEXT: te.name = "y"
// CHECK: te.scaled_gemm fprop

// CHECK-COUNT-3: module attributes {te.segment_of = "backward"}
// CHECK-NEXT: te.name = "grad.x"
// CHECK-NOT: te.segment_of
// CHECK: {{^// -+$}}

// PLAIN-COUNT-2: te.segment_of
// PLAIN-NOT: te.segment_of
// PLAIN: {{^// -+$}}

// DELAYED: 'te.record_amax' op cannot be cut; delayed scaling waits for no amax
func.func @forward(%x: !t {te.name = "x"}, %up: !t {te.name = "up"}, %down: !t {te.name = "down"})
    -> (!t {te.name = "y"}) {
  %h = te.dense %x, %up contract [1] x [1] : (!t, !t) -> !t
  %y = te.dense %h, %down contract [1] x [1] : (!t, !t) -> !t
  return %y : !t
}

// -----

!half = tensor<4x8xbf16>
!t = tensor<8x8xbf16>

// Other collectives stay, but the caller reduces the amax.
// CHECK-NOT: te.all_reduce
// CHECK: te.all_gather
// CHECK-NOT: te.all_reduce

// The gather for the weight's gradient stays with that GEMM.
// CHECK: te.segment_of = "backward"
// CHECK-NOT: te.all_gather
// CHECK: te.segment_of = "backward"
// CHECK: te.all_gather
func.func @forward(%x: !half, %w: !t) -> !t {
  %g = te.all_gather %x over <"tp", 2> : (!half) -> !t
  %y = te.dense %g, %w contract [1] x [1] : (!t, !t) -> !t
  return %y : !t
}
