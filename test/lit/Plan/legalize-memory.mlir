// RUN: te-opt %s --split-input-file --te-legalize --verify-diagnostics | FileCheck %s

!t = tensor<4x8xf32>

// An argument, a value that is returned again, and a reshape of one.
// CHECK-LABEL: func @forward
// CHECK-NEXT:    %[[SUM:.*]] = te.add
// CHECK-NEXT:    %[[FLAT:.*]] = te.reshape %[[SUM]]
// CHECK-NEXT:    %[[A:.*]] = te.copy %arg0
// CHECK-NEXT:    %[[B:.*]] = te.copy %[[SUM]]
// CHECK-NEXT:    %[[C:.*]] = te.copy %[[SUM]]
// CHECK-NEXT:    return %[[A]], %[[FLAT]], %[[B]], %[[C]]
func.func @forward(%x: !t) -> (!t, tensor<32xf32>, !t, !t) {
  %sum = te.add %x, %x : (!t, !t) -> !t
  %flat = te.reshape %sum : (!t) -> tensor<32xf32>
  return %x, %flat, %sum, %sum : !t, tensor<32xf32>, !t, !t
}

// -----

!half = tensor<4x4xf32>

// The other users of a returned slice read the copy, and a reshape needs a dense input.
// CHECK-LABEL: func @forward
// CHECK-NEXT:    %[[LEFT:.*]] = te.slice %arg0 axis 1 from 0
// CHECK-NEXT:    %[[COPY:.*]] = te.copy %[[LEFT]]
// CHECK-NEXT:    %[[RIGHT:.*]] = te.slice %arg0 axis 1 from 4
// CHECK-NEXT:    te.add %[[COPY]], %[[RIGHT]]
// CHECK-NEXT:    %[[DENSE:.*]] = te.copy %[[RIGHT]]
// CHECK-NEXT:    te.reshape %[[DENSE]]
func.func @forward(%x: tensor<4x8xf32>) -> (!half, !half, tensor<16xf32>) {
  %left = te.slice %x axis 1 from 0 : (tensor<4x8xf32>) -> !half
  %right = te.slice %x axis 1 from 4 : (tensor<4x8xf32>) -> !half
  %sum = te.add %left, %right : (!half, !half) -> !half
  %flat = te.reshape %right : (!half) -> tensor<16xf32>
  return %left, %sum, %flat : !half, !half, tensor<16xf32>
}

// -----

!head = tensor<1x4x8xbf16>

// Attention reads aligned slices in place. The key has a bad offset, and the value a bad pitch.
// CHECK-LABEL: func @forward
// CHECK-NEXT:    %[[Q:.*]] = te.slice
// CHECK-NEXT:    %[[K:.*]] = te.slice
// CHECK-NEXT:    %[[V:.*]] = te.slice
// CHECK-NEXT:    %[[KEY:.*]] = te.copy %[[K]]
// CHECK-NEXT:    %[[VALUE:.*]] = te.copy %[[V]]
// CHECK-NEXT:    te.attention %[[Q]], %[[KEY]], %[[VALUE]]
func.func @forward(%qk: tensor<1x4x24xbf16>, %wide: tensor<1x4x9xbf16>) -> !head {
  %q = te.slice %qk axis 2 from 16 : (tensor<1x4x24xbf16>) -> !head
  %k = te.slice %qk axis 2 from 3 : (tensor<1x4x24xbf16>) -> !head
  %v = te.slice %wide axis 2 from 0 : (tensor<1x4x9xbf16>) -> !head
  %out, %lse = te.attention %q, %k, %v <heads = 1, kv_heads = 1>
      : (!head, !head, !head) -> (!head, tensor<1x1x4xf32>)
  return %out : !head
}

// -----

!history = tensor<2x4xf32>

// State is updated in place. Any other argument is the caller's to keep.
// CHECK-LABEL: func @forward
// CHECK-NEXT:    %[[STATE:.*]] = te.record_amax %arg0[0]
// CHECK-NEXT:    %[[COPY:.*]] = te.copy %arg1
// CHECK-NEXT:    %[[OTHER:.*]] = te.record_amax %[[COPY]][0]
// CHECK-NEXT:    return %[[STATE]], %[[OTHER]]
func.func @forward(%state: !history {te.name = "state", te.role = #te.role<state>}, %input: !history,
                   %amax: tensor<f32>, %record: i1 {te.role = #te.role<record>})
    -> (!history {te.name = "state", te.role = #te.role<state>}, !history) {
  %0 = te.record_amax %state[0], %amax if %record : (!history, tensor<f32>, i1) -> !history
  %1 = te.record_amax %input[0], %amax if %record : (!history, tensor<f32>, i1) -> !history
  return %0, %1 : !history, !history
}

// -----

// CHECK-LABEL: func.func @forward
// CHECK-SAME:    (%[[INDICES:.*]]: tensor<4xi32>, %[[MASK:.*]]: tensor<4xi1>, %[[FLAGS:.*]]: tensor<1xi32>)
// CHECK:         %[[OWN:.*]] = te.map (%{{.*}} = %[[FLAGS]]) {te.label = "copy"}
// CHECK:         %[[CHECKED:.*]] = te.check_indices %[[INDICES]] errors %[[OWN]]
// CHECK:         %[[FIRST:.*]] = te.map (%[[INDEX:.*]] = %[[INDICES]]) {te.label = "copy"}
// CHECK-NEXT:      te.yield %[[INDEX]] : i32
// CHECK:         %[[SECOND:.*]] = te.map (%{{.*}} = %[[MASK]]) {te.label = "copy"}
// CHECK:         %[[AGAIN:.*]] = te.map (%{{.*}} = %[[CHECKED]]) {te.label = "copy"}
// CHECK:         return %[[FIRST]], %[[SECOND]], %[[CHECKED]], %[[AGAIN]]
func.func @forward(%indices: tensor<4xi32>, %mask: tensor<4xi1>, %flags: tensor<1xi32>)
    -> (tensor<4xi32>, tensor<4xi1>, tensor<1xi32>, tensor<1xi32>) {
  %0 = te.check_indices %indices errors %flags : (tensor<4xi32>, tensor<1xi32>) -> tensor<1xi32>
  return %indices, %mask, %0, %0 : tensor<4xi32>, tensor<4xi1>, tensor<1xi32>, tensor<1xi32>
}

// -----

func.func @forward(%seed: tensor<2xi64>) -> (tensor<2xi64> {te.name = "again"}) {
  // expected-error @+1 {{result "again" is an argument, a slice or another result, and 'tensor<2xi64>' cannot be copied}}
  return %seed : tensor<2xi64>
}
