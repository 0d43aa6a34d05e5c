// One step of AdamW on an FP32 weight, written in primitives, and the FP8 copies of the new weight.
// It is one kernel, which updates the weight and its moments in place. As under delayed scaling,
// the caller gives the scale, and gets the amax for the next one. `step` counts from 1.
//
//   te-compile examples/adamw.mlir --require-fusion -o adamw.tem

!weight = tensor<4096x4096xf32>
!gradient = tensor<4096x4096xbf16>
!scalar = tensor<f32>
!rows = !te.quantized<tensor<4096x4096xf8E4M3FN>, rowwise>
!columns = !te.quantized<tensor<4096x4096xf8E4M3FN>, columnwise>

func.func @optimizer_step(
    %weight: !weight {te.name = "weight", te.role = #te.role<parameter>},
    %mean: !weight {te.name = "exp_avg", te.role = #te.role<state>},
    %square: !weight {te.name = "exp_avg_sq", te.role = #te.role<state>},
    %gradient: !gradient {te.name = "gradient"},
    %rate: !scalar {te.name = "learning_rate"},
    %step: tensor<i32> {te.name = "step"},
    %scale: !scalar {te.name = "scale"})
    -> (!weight {te.name = "weight", te.role = #te.role<parameter>},
        !weight {te.name = "exp_avg", te.role = #te.role<state>},
        !weight {te.name = "exp_avg_sq", te.role = #te.role<state>},
        !rows {te.name = "rowwise"}, !columns {te.name = "columnwise"},
        !scalar {te.name = "amax"})
    attributes {te.entry} {
  // What is the same for every element: the betas are 0.9 and 0.999, and the decay is 0.1.
  %step_size, %correction, %shrink = te.map (%lr = %rate, %count = %step)
      : (!scalar, tensor<i32>) -> (!scalar, !scalar, !scalar) {
    %one = arith.constant 1.0 : f32
    %beta1 = arith.constant 0.9 : f32
    %beta2 = arith.constant 0.999 : f32
    %decay = arith.constant 0.1 : f32
    %t = arith.sitofp %count : i32 to f32
    %power1 = math.powf %beta1, %t : f32
    %power2 = math.powf %beta2, %t : f32
    %bias1 = arith.subf %one, %power1 : f32
    %bias2 = arith.subf %one, %power2 : f32
    %size = arith.divf %lr, %bias1 : f32
    %unbias = math.rsqrt %bias2 : f32
    %lost = arith.mulf %lr, %decay : f32
    %kept = arith.subf %one, %lost : f32
    te.yield %size, %unbias, %kept : f32, f32, f32
  }

  %new:3 = te.map (%w = %weight, %m = %mean, %v = %square, %g = %gradient,
                   %size = %step_size, %unbias = %correction, %kept = %shrink) {te.label = "adamw"}
      : (!weight, !weight, !weight, !gradient, !scalar, !scalar, !scalar)
      -> (!weight, !weight, !weight) {
    %rest1 = arith.constant 0.1 : f32
    %rest2 = arith.constant 0.001 : f32
    %epsilon = arith.constant 1.0e-8 : f32
    %m_gap = arith.subf %g, %m : f32
    %new_m = math.fma %m_gap, %rest1, %m : f32
    %g2 = arith.mulf %g, %g : f32
    %v_gap = arith.subf %g2, %v : f32
    %new_v = math.fma %v_gap, %rest2, %v : f32
    %root = math.sqrt %new_v : f32
    %denominator = math.fma %root, %unbias, %epsilon : f32
    %direction = arith.divf %new_m, %denominator : f32
    %move = arith.mulf %size, %direction : f32
    %decayed = arith.mulf %w, %kept : f32
    %new_w = arith.subf %decayed, %move : f32
    te.yield %new_w, %new_m, %new_v : f32, f32, f32
  }

  %amax = te.amax %new#0 : (!weight) -> !scalar
  %copies:2 = te.quantize %new#0, %scale : (!weight, !scalar) -> (!rows, !columns)
  return %new#0, %new#1, %new#2, %copies#0, %copies#1, %amax
      : !weight, !weight, !weight, !rows, !columns, !scalar
}
