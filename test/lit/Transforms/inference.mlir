// DEFINE: %{start} = te-opt %s -te-lower-dense -te-prepare-inference

// RUN: %{start} -te-apply-recipe=recipe=delayed -te-hoist-weights -verify-diagnostics \
// RUN:   | FileCheck %s --check-prefix=DELAYED --implicit-check-not=te.record_amax
// RUN: %{start} -te-hoist-weights -verify-diagnostics | FileCheck %s --check-prefix=BF16
// RUN: te-opt %s -te-lower-dense -te-autodiff -te-prepare-inference -verify-diagnostics \
// RUN:   | FileCheck %s --check-prefix=STRIPPED \
// RUN:   --implicit-check-not=backward --implicit-check-not=saved

!t = tensor<8x8xbf16>
!wide = tensor<8x16xbf16>
#parameter = #te.role<parameter>

// The second layer's kernel is an input, so it is cast in every forward.
func.func @forward(%x: !t, %seed: tensor<2xi64>, %other: !wide,
                   %gate: !t {te.name = "gate", te.role = #parameter},
                   %up: !t {te.name = "up", te.role = #parameter}) -> !t {
  %w = te.concat %gate, %up axis 0 : (!t, !t) -> tensor<16x8xbf16>
  %h = te.dense %x, %w contract [1] x [1] {layer = "fc"} : (!t, tensor<16x8xbf16>) -> !wide
  // expected-remark @+1 {{dropout stays active in inference}}
  %d = te.dropout %h, %seed {rate = 0.5 : f32} : (!wide, tensor<2xi64>) -> !wide
  %y = te.dense %d, %other contract [1] x [1] : (!wide, !wide) -> !t
  return %y : !t
}

// DELAYED-LABEL: func @forward
// DELAYED-NOT: parameter
// DELAYED-SAME: %[[W:arg[0-9]]]: !te.quantized<tensor<16x8xf8E4M3FN>, rowwise>
// DELAYED-SAME: {te.name = "fc.prepared_weight", te.role = #te.role<prepared_weight>}
// DELAYED: te.record_amax %{{.*}}[0]
// DELAYED: te.scaled_gemm fprop %{{.*}}, %[[W]]
// DELAYED: te.record_amax %{{.*}}[3]
// DELAYED: te.record_amax %{{.*}}[4]
// DELAYED: te.quantize %arg2
// DELAYED-LABEL: func @quantize_weights
// DELAYED-NEXT: %[[JOINED:.*]] = te.concat
// DELAYED-NEXT: %[[AMAX:.*]] = te.amax %[[JOINED]] {finite_only}
// DELAYED-NEXT: te.read_scale %{{.*}}[1] history %{{.*}} amax %[[AMAX]]
// DELAYED-NEXT: %[[CAST:.*]] = te.quantize %[[JOINED]]
// DELAYED-NEXT: te.amax %[[JOINED]] :
// DELAYED-NEXT: %[[HISTORY:.*]] = te.record_amax %{{.*}}[1]
// DELAYED-NEXT: return %[[CAST]], %[[HISTORY]]

// BF16-LABEL: func @forward
// BF16-NEXT: te.gemm fprop %arg0 rowwise, %arg3 rowwise
// BF16-LABEL: func @quantize_weights
// BF16-NEXT: te.concat

// STRIPPED: func @forward
