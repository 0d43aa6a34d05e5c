// RUN: te-opt %s -te-cut-at-collectives -split-input-file -verify-diagnostics | FileCheck %s

!t = tensor<8x8xbf16>

// CHECK: module attributes {te.segment_of = "forward"}
// CHECK-NEXT: func @forward({{.*}}"x"{{.*}} -> {{.*}}te.name = "[[SENT:[a-z.0-9]+]]"
// CHECK-NEXT: te.add
// CHECK-NEXT: return

// CHECK: module attributes {te.segment_of = "forward"}
// CHECK-NEXT: func @forward({{.*}}"[[SENT]]"{{.*}} -> {{.*}}te.name = "[[ONCE:[a-z.0-9]+]]"
// CHECK-NEXT: te.ring_exchange
// CHECK-NEXT: return

// Nothing is computed between the two transfers.
// CHECK: func @forward() {

// CHECK: func @forward({{.*}}"[[ONCE]]"
// CHECK-NEXT: te.ring_exchange
// CHECK-NEXT: return

// CHECK: func @forward({{.*}} -> {{.*}}te.name = "y"
// CHECK-NEXT: te.add
func.func @forward(%x: !t {te.name = "x"}) -> (!t {te.name = "y"}) {
  %sent = te.add %x, %x : (!t, !t) -> !t
  %once = te.ring_exchange %sent shifts [1] over <"cp", 4> : (!t) -> !t
  %twice = te.ring_exchange %once shifts [1] over <"cp", 4> : (!t) -> !t
  %y = te.add %twice, %x : (!t, !t) -> !t
  return %y : !t
}

// -----

!t = tensor<8x8xbf16>

func.func @forward(%x: !t) -> !t {
  %started = te.ring_exchange start %x shifts [1] over <"cp", 4> : (!t) -> !t
  // expected-error @+1 {{cannot be cut from the collective that it waits for}}
  %y = te.wait %started : (!t) -> !t
  return %y : !t
}
