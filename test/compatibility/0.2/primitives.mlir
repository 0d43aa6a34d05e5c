// The primitives, with every op that the body of a te.map may hold.

!tokens = tensor<?xi32, #te.dims<tokens: 6>>
!rows = tensor<?x16xf32, #te.dims<tokens: 6>>
!per_head = tensor<?x2xf32, #te.dims<tokens: 6>>
!mask = tensor<?x16xi1, #te.dims<tokens: 6>>
!table = tensor<8x16xf32>

func.func @forward(%x: !rows {te.name = "x"}, %seed: tensor<2xi64> {te.name = "seed"},
                   %table: !table {te.name = "table", te.role = #te.role<parameter>})
    -> (!table {te.name = "y"}, tensor<4xf32> {te.name = "columns"}, tensor<f32> {te.name = "total"}) {
  %tokens = te.iota axis 0 : !tokens
  %column = te.iota axis 0 : tensor<16xi32>
  %three = te.constant 3 : i32 -> tensor<i32>
  %yes = te.constant true -> tensor<i1>
  %half = te.constant 0.5 : f32 -> tensor<f32>
  %slopes = te.constant array<f32: 0.5, 0.25, -1.0, 2.0> -> tensor<4xf32>
  %bits = te.random_bits %seed {stream = 1} : (tensor<2xi64>) -> !rows
  %embedded = te.gather_rows %table, %tokens : (!table, !tokens) -> !rows
  %turned = te.rotate_half %x {head_dim = 8, rotary_dim = 4, distance = 2} : (!rows) -> !rows
  %largest = te.reduce max %x per_row {width = 8} : (!rows) -> !per_head
  %shift = te.stop_gradient %largest : (!per_head) -> !per_head

  %steps, %kept = te.map (%c = %column, %n = %three, %t = %yes, %drawn = %bits)
      : (tensor<16xi32>, tensor<i32>, tensor<i1>, !rows) -> (!rows, !mask) {
    %0 = arith.muli %c, %n : i32
    %1 = arith.subi %0, %n : i32
    %2 = arith.xori %1, %c : i32
    %3 = arith.maxsi %2, %c : i32
    %4 = arith.andi %3, %n : i32
    %5 = arith.cmpi slt, %c, %n : i32
    %6 = arith.extui %5 : i1 to i32
    %7 = arith.addi %4, %6 : i32
    %8 = arith.minsi %7, %n : i32
    %9 = arith.sitofp %8 : i32 to f32
    %10 = arith.uitofp %t : i1 to f32
    %11 = arith.subf %9, %10 : f32
    %middle = arith.constant 32768.0 : f32
    %12 = arith.cmpf olt, %drawn, %middle : f32
    %13 = arith.ori %12, %5 : i1
    te.yield %11, %13 : f32, i1
  }
  %mixed = te.map (%a = %turned, %b = %embedded, %by = %shift, %slope = %slopes, %h = %half,
                   %step = %steps, %keep = %kept) {te.label = "mix"}
      : (!rows, !rows, !per_head, tensor<4xf32>, tensor<f32>, !rows, !mask) -> !rows {
    %0 = arith.subf %a, %by : f32
    %1 = math.tanh %0 fastmath<afn> : f32
    %2 = math.exp %1 : f32
    %3 = math.absf %b : f32
    %4 = math.log1p %3 : f32
    %5 = math.powf %2, %4 : f32
    %6 = math.fma %a, %a, %h : f32
    %7 = math.sqrt %6 : f32
    %8 = math.rsqrt %2 : f32
    %9 = math.log %7 : f32
    %10 = math.sin %9 : f32
    %11 = math.cos %8 : f32
    %12 = math.erf %b : f32
    %13 = arith.maximumf %10, %12 : f32
    %14 = arith.minimumf %11, %5 : f32
    %15 = arith.maxnumf %13, %slope : f32
    %16 = arith.minnumf %14, %step : f32
    %17 = arith.divf %15, %7 : f32
    %18 = arith.mulf %16, %5 : f32
    %19 = arith.negf %18 : f32
    %20 = arith.addf %17, %19 : f32
    %21 = arith.select %keep, %20, %17 : f32
    te.yield %21 : f32
  }
  %y = te.scatter_add_rows %mixed, %tokens {rows = 8} : (!rows, !tokens) -> !table
  %columns = te.reduce sum %mixed per_column {width = 4} : (!rows) -> tensor<4xf32>
  %total = te.reduce sum %mixed scalar : (!rows) -> tensor<f32>
  return %y, %columns, %total : !table, tensor<4xf32>, tensor<f32>
}
