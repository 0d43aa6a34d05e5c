// RUN: te-opt %s -split-input-file -verify-diagnostics

// expected-error @+1 {{must list names with their bounds}}
func.func private @dims_c1() attributes {a = #te.dims<>}

// -----

// expected-error @+1 {{the bound of "n" is 0}}
func.func private @dims_c2() attributes {a = #te.dims<n: 0>}

// -----

// expected-error @+1 {{has the bounds 2 and 3}}
func.func private @dims_c3() attributes {a = #te.dims<n: 2, n: 3>}

// -----

// expected-error @+1 {{the current recipe has no margin; leave it out, or use the delayed recipe}}
func.func private @recipe_c1() attributes {a = #te.recipe<current, margin = 1>}

// -----

// expected-error @+1 {{the delayed recipe has no backward}}
func.func private @recipe_c1_backward() attributes {a = #te.recipe<delayed, backward = dequantized>}

// -----

// expected-error @+1 {{epsilon}}
func.func private @recipe_c4_own() attributes {a = #te.recipe<block, weight = <epsilon = -1.0>>}

// -----

// expected-error @+1 {{only one of square_inputs, square_weights and square_gradients can be set}}
func.func private @recipe_c5() attributes {a = #te.recipe<block, square_inputs = true>}

// -----

// expected-error @+1 {{the bf16 recipe has no format}}
func.func private @recipe_c1_format() attributes {a = #te.recipe<bf16, format = e4m3>}

// -----

// expected-error @+1 {{the mxfp8 recipe has no hadamard; leave it out, or use the nvfp4 recipe}}
func.func private @recipe_c1_hadamard() attributes {a = #te.recipe<mxfp8, hadamard = false>}

// -----

// expected-error @+1 {{margin is 65}}
func.func private @recipe_c2() attributes {a = #te.recipe<delayed, margin = 65>}

// -----

// expected-error @+1 {{history is 0}}
func.func private @recipe_c3() attributes {a = #te.recipe<delayed, history = 0>}

// -----

// expected-error @+1 {{must be finite and not negative}}
func.func private @recipe_c4() attributes {a = #te.recipe<current, epsilon = 1.0e99>}

// -----

// expected-error @+1 {{must be a positive multiple of kv_heads}}
func.func private @attention_c1() attributes {a = #te.attention<heads = 3, kv_heads = 2>}

// -----

// expected-error @+1 {{a window reaches -2 tokens}}
func.func private @attention_c2() attributes {a = #te.attention<heads = 1, kv_heads = 1, window_left = -2>}

// -----

// expected-error @+1 {{causal attention sees no later token}}
func.func private @attention_c2_causal() attributes {a = #te.attention<heads = 1, kv_heads = 1, causal = true, window_right = 2>}

// -----

// expected-error @+1 {{must be finite in FP32}}
func.func private @attention_c3() attributes {a = #te.attention<heads = 1, kv_heads = 1, scale = 1.0e99>}

// -----

// expected-error @+1 {{must be at least 0 and below 1}}
func.func private @attention_c4() attributes {a = #te.attention<heads = 1, kv_heads = 1, dropout = 1.0>}

// -----

// expected-error @+1 {{must be f8E4M3FN, f8E5M2 or f4E2M1FN}}
func.func private @quantized_c1(!te.quantized<tensor<32x32xbf16>, rowwise>)

// -----

// expected-error @+1 {{must have two positive ones}}
func.func private @quantized_c2(!te.quantized<tensor<32x32xf8E5M2>, rowwise, 32xf32>)

// -----

// expected-error @+1 {{a columnwise block must be square or Nx1}}
func.func private @quantized_c3(!te.quantized<tensor<32x32xf8E5M2>, columnwise, 1x32xf32>)

// -----

// expected-error @+1 {{block scales are 'bf16'}}
func.func private @quantized_c4(!te.quantized<tensor<32x32xf8E5M2>, rowwise, 1x32xbf16>)

// -----

// expected-error @+1 {{4-bit codes need block scales}}
func.func private @quantized_c5(!te.quantized<tensor<32x32xf4E2M1FN>, rowwise>)

// -----

// expected-error @+1 {{f4E2M1FN codes and f8E4M3FN scales go together}}
func.func private @quantized_c5_scales(!te.quantized<tensor<32x32xf4E2M1FN>, rowwise, 1x32xf8E8M0FNU>)

// -----

// expected-error @+1 {{block is 1x32, but 'f32' scales take lines or squares of 128}}
func.func private @quantized_c6(!te.quantized<tensor<32x32xf8E5M2>, rowwise, 1x32xf32>)

// -----

// expected-error @+1 {{scales take lines or squares of 32}}
func.func private @quantized_c6_square(!te.quantized<tensor<32x32xf8E5M2>, rowwise, 16x16xf8E8M0FNU>)

// -----

// expected-error @+1 {{only 8-bit scales can be}}
func.func private @quantized_c7(!te.quantized<tensor<32x32xf8E5M2>, rowwise, 1x128xf32, swizzled>)
