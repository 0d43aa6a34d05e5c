// RUN: te-opt %s -te-shard=tp=4 | FileCheck %s --check-prefix=TP
// RUN: te-opt %s -te-shard='tp=4 sequence-parallel' | FileCheck %s --check-prefix=SP
// RUN: te-opt %s -te-shard='tp=2 sequence-parallel cp=2' | FileCheck %s --check-prefix=BOTH
// RUN: te-opt %s -te-shard | FileCheck %s --check-prefix=ONE

// RUN: te-opt %s -te-shard='tp=4 sequence-parallel' -te-autodiff -o %t
// RUN: te-opt %t -te-split-step | FileCheck %s --check-prefix=GRAD
// RUN: te-opt %t -te-apply-recipe='recipe=delayed te-exact' -cse -te-fuse-casts -cse -te-split-step \
// RUN:   | FileCheck %s --check-prefix=DELAYED
// RUN: te-opt %t -te-apply-recipe=recipe=delayed -cse -te-fuse-casts -cse -te-split-step \
// RUN:   | FileCheck %s --check-prefix=COLD --implicit-check-not='all_reduce max'
// RUN: te-opt %t -te-apply-recipe=recipe=current -cse -te-fuse-casts -cse -te-split-step \
// RUN:   | FileCheck %s --check-prefix=CURRENT
// RUN: te-opt %t -te-apply-recipe=recipe=nvfp4 -cse -te-fuse-casts -cse -te-split-step \
// RUN:   | FileCheck %s --check-prefix=NVFP4
// RUN: te-opt %t -te-apply-recipe=recipe=mxfp8 -cse -te-fuse-casts -cse -te-split-step \
// RUN:   | FileCheck %s --check-prefix=MXFP8 --implicit-check-not='all_reduce max'
// RUN: te-opt %t -te-apply-recipe=recipe=block 2>&1 | FileCheck %s --check-prefix=BLOCK

!x = tensor<?x?x64xbf16, #te.dims<batch: 2, seq: 64>>
!wide = tensor<?x?x256xbf16, #te.dims<batch: 2, seq: 64>>
!inner = tensor<?x?x128xbf16, #te.dims<batch: 2, seq: 64>>

func.func @forward(%x: !x {te.name = "x"}, %gamma: tensor<64xbf16> {te.name = "gamma"},
                   %up: tensor<256x64xbf16> {te.name = "up"},
                   %down: tensor<128x64xbf16> {te.name = "down"},
                   %bias: tensor<64xbf16> {te.name = "bias"}) -> (!x {te.name = "y"}) {
  %n = te.norm rms %x, %gamma : (!x, tensor<64xbf16>) -> !x
  %w = te.gemm fprop %n rowwise, %up rowwise {layer = "up"} : (!x, tensor<256x64xbf16>) -> !wide
  %a = te.activation swiglu %w : (!wide) -> !inner
  %y = te.gemm fprop %a rowwise, %down columnwise, %bias {layer = "down"}
      : (!inner, tensor<128x64xbf16>, tensor<64xbf16>) -> !x
  return %y : !x
}

// ONE: tensor<?x?x64xbf16
// ONE-NOT: te.sharding

// Each half of the gated weight is split on its own, and the bias is added once.
// TP: tensor<2x64x64xbf16> {te.name = "x"}
// TP-SAME: tensor<64x64xbf16> {te.name = "up", te.sharding = [#te.split<axis 0 over <"tp", 4> parts [32, 32]>]}
// TP-SAME: tensor<32x64xbf16> {te.name = "down", te.sharding = [#te.split<axis 0 over <"tp", 4>>]}
// TP-SAME: %[[BIAS:[^:]*]]: tensor<64xbf16> {te.name = "bias"}
// TP-NEXT: %[[N:.*]] = te.norm
// TP-NEXT: te.fan_out %[[N]]
// TP-NEXT: te.gemm
// TP-NEXT: te.activation
// TP-NEXT: %[[PART:.*]] = te.gemm {{.*}} columnwise {
// TP-NEXT: %[[SUM:.*]] = te.all_reduce sum %[[PART]]
// TP-NEXT: te.add %[[SUM]], %[[BIAS]]

// The batch leads, and yet no rows are reordered.
// SP: tensor<2x16x64xbf16> {te.name = "x", te.sharding = [#te.split<axis 1 over <"tp", 4>>]}
// SP-SAME: tensor<2x16x64xbf16> {te.name = "y", te.sharding = [#te.split<axis 1 over <"tp", 4>>]}
// SP-COUNT-2: te.fan_out %arg
// SP-NEXT: te.norm
// SP-NEXT: te.all_gather {{.*}} -> tensor<8x16x64xbf16>
// SP-NEXT: te.gemm
// SP-NEXT: te.activation
// SP-NEXT: te.gemm
// SP-NEXT: te.reduce_scatter {{.*}} -> tensor<2x16x64xbf16>
// SP-NEXT: te.add

// BOTH: tensor<2x16x64xbf16> {te.name = "x", te.sharding = [#te.split<axis 1 over <"tp", 2>>, #te.split<axis 1 over <"cp", 2>>]}
// BOTH: te.fan_out %arg2 over <"cp", 2>

// A rank saves its own rows of the norm's result, and backward gathers them again.
// GRAD: func @forward{{.*}}tensor<2x16x64xbf16> {te.name = "saved.0"
// GRAD-NOT: te.fan_out
// GRAD: func @backward({{.*}}"grad.y", {{[^}]*}}te.sharding
// GRAD-SAME: %[[SAVED:[^:]*]]: tensor<2x16x64xbf16> {te.name = "saved.0"
// GRAD-SAME: "grad.up", {{[^}]*}} parts [32, 32]
// GRAD: te.all_gather %arg0
// GRAD: %[[DX:.*]] = te.gemm dgrad {{.*}}"up"
// GRAD: %[[X:.*]] = te.all_gather %[[SAVED]]
// GRAD: te.gemm wgrad {{.*}}, %[[X]] columnwise
// GRAD: te.reduce_scatter %[[DX]]
// GRAD-COUNT-2: te.all_reduce sum

// Ranks that gather codes give a cold slot one scale, and each records its own amax.
// COLD: %[[OWN:.*]] = te.amax
// COLD-NEXT: %[[FINITE:.*]] = te.amax %{{.*}} {finite_only}
// COLD-NEXT: %[[ALL:.*]] = te.all_reduce max %[[FINITE]]
// COLD-NEXT: te.record_amax %{{.*}}[0], %[[OWN]]
// COLD-NEXT: te.read_scale %{{.*}}[0] history %{{.*}} amax %[[ALL]]
// COLD: func @backward
// COLD: te.all_reduce max
// COLD: func @update_scales
// COLD-NEXT: te.all_reduce max

// Only rowwise codes travel, and under te-exact no amax is reduced before the update.
// DELAYED: func @forward
// DELAYED: te.norm {{.*}} -> tensor<2x16x64xf32>
// DELAYED-NOT: all_reduce
// DELAYED: te.all_gather {{.*}} -> !te.quantized<tensor<8x16x64xf8E4M3FN>, rowwise>
// DELAYED: func @backward
// DELAYED: %[[DY:.*]] = te.all_gather {{.*}} -> !te.quantized<tensor<8x16x64xf8E5M2>, rowwise>
// DELAYED: %[[DECODED:.*]] = te.dequantize %[[DY]]
// DELAYED: te.quantize %[[DECODED]], {{.*}} columnwise>
// DELAYED: te.all_gather %arg{{.*}} -> !te.quantized<tensor<8x16x64xf8E4M3FN>, rowwise>
// DELAYED-NOT: {{all_gather|all_reduce max}}
// DELAYED: func @update_scales
// DELAYED-NEXT: %[[ALL:.*]] = te.all_reduce max %arg1 over <"tp", 4>
// DELAYED-NEXT: te.update_scale max %arg0, %[[ALL]]

// One amax is reduced in each direction: that of the gathered tensor.
// CURRENT: %[[AMAX:.*]] = te.all_reduce max
// CURRENT-NEXT: te.compute_scale %[[AMAX]]
// CURRENT-NEXT: %[[X:.*]] = te.quantize
// CURRENT-NEXT: te.all_gather %[[X]]
// CURRENT-NOT: all_reduce max
// CURRENT: func @backward
// CURRENT: te.all_reduce max
// CURRENT-NOT: all_reduce max

// Forward makes both copies of its own rows, each under the group's amax.
// NVFP4-COUNT-2: te.all_reduce max
// NVFP4: te.block_quantize {{.*}}hadamard{{.*}} -> !te.quantized<tensor<2x16x64xf4E2M1FN>, columnwise
// NVFP4: func @backward
// NVFP4: %[[SEED:.*]] = te.chunk
// NVFP4: te.block_quantize {{.*}} seed %[[SEED]]

// MXFP8: te.all_gather {{.*}} rowwise, 1x32xf8E8M0FNU>
// MXFP8: func @backward
// MXFP8: te.all_gather {{.*}} rowwise, 1x32xf8E8M0FNU>
// MXFP8: te.all_gather {{.*}} columnwise, 32x1xf8E8M0FNU>
// MXFP8: te.all_gather %arg{{.*}} columnwise, 32x1xf8E8M0FNU>

// BLOCK: remark: an operand of "up" is gathered before it is quantized: each rank has 32 rows, and its blocks have 128
// BLOCK: te.all_gather {{.*}} -> tensor<8x16x64xbf16>
