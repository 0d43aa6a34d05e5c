// RUN: te-opt %s --te-lower-to-plan --te-assign-streams=nccl-sms=12 --te-plan-memory -o %t
// RUN: FileCheck %s < %t

// The verifier misses none of the waits.
// RUN: awk '!(/te_plan.wait/ && ++n == 1)' %t | not te-opt 2>&1 | FileCheck %s --check-prefix=FORK
// RUN: awk '!(/te_plan.wait/ && ++n == 2)' %t | not te-opt 2>&1 | FileCheck %s --check-prefix=JOIN
// RUN: awk '!(/te_plan.wait/ && ++n == 3)' %t | not te-opt 2>&1 | FileCheck %s --check-prefix=SEND
// RUN: awk '!(/te_plan.wait/ && ++n == 4)' %t | not te-opt 2>&1 | FileCheck %s --check-prefix=END
// FORK: 'te_plan.collective' op may start before the entry does; stream 1 must wait for stream 0
// JOIN: 'te_plan.gemm' op may run beside "ring_exchange", and one writes bytes that the other touches; stream 0 must wait for stream 1
// SEND: 'te_plan.collective' op may run beside "up.fprop.2"
// END:  'te_plan.collective' op may outlast the entry; stream 0 must wait for stream 1

#tp = #te.ranks<"tp", 2>
!part = tensor<8x16xbf16>
!whole = tensor<16x16xbf16>

// Each GEMM writes its own piece of the whole, while another chunk is on its way.
// CHECK-LABEL: te_plan.entry @forward
// CHECK-NEXT:    %[[START:.*]] = te_plan.signal on 0
// CHECK:         %[[THEIRS:.*]] = te_plan.buffer workspace bytes 256
// CHECK-NEXT:    te_plan.wait %[[START]] on 1
// CHECK-NEXT:    te_plan.collective "ring_exchange" exchange {{.*}} outs(%[[THEIRS]]) bytes [256] shifts [1] {overlapped, {{.*}}te_plan.stream = 1
// CHECK-NEXT:    %[[ARRIVED:.*]] = te_plan.signal on 1
// CHECK:         %[[WHOLE:.*]] = te_plan.buffer workspace bytes 512
// CHECK-NEXT:    te_plan.piece %[[WHOLE]] shift 0 over <"tp", 2> step 256 bytes 256
// CHECK:         te_plan.gemm "up.fprop" {{.*}}te_plan.spare_sms = 12
// CHECK:         te_plan.piece %[[WHOLE]] shift 1
// CHECK:         te_plan.wait %[[ARRIVED]] on 0
// CHECK-NEXT:    te_plan.gemm "up.fprop.2"
// CHECK-NOT:       spare_sms
// CHECK-NEXT:    %[[DONE:.*]] = te_plan.signal on 0
// CHECK-NOT:     te_plan.launch
// CHECK:         te_plan.wait %[[DONE]] on 1
// CHECK-NEXT:    te_plan.collective "reduce_scatter" reduce_scatter {{.*}} ins(%[[WHOLE]]) {{.*}} bytes [256]
// CHECK-NEXT:    %[[SUMMED:.*]] = te_plan.signal on 1
// CHECK-NEXT:    te_plan.wait %[[SUMMED]] on 0
func.func @forward(%x: !part, %w: !whole) -> !part {
  %started = te.ring_exchange start %x shifts [1] over #tp : (!part) -> !part
  %y0 = te.gemm fprop %x rowwise, %w rowwise {layer = "up"} : (!part, !whole) -> !part
  %theirs = te.wait %started : (!part) -> !part
  %y1 = te.gemm fprop %theirs rowwise, %w rowwise {layer = "up"} : (!part, !whole) -> !part
  %y = te.assemble %y0, %y1 over #tp : (!part, !part) -> !whole
  %sum = te.reduce_scatter %y over #tp : (!whole) -> !part
  return %sum : !part
}
