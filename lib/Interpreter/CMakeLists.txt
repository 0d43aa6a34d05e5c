find_package(Eigen3 3.4 REQUIRED NO_MODULE)

# The inner loops are optimized fully in every build type. They use nothing of MLIR.
add_library(TeArithmetic STATIC Formats.cpp Matrix.cpp Parallel.cpp Random.cpp)
target_compile_options(TeArithmetic PRIVATE -O3)
target_link_libraries(TeArithmetic PUBLIC TeHeaders LLVMSupport PRIVATE Eigen3::Eigen)

te_library(TeInterpreter
  SOURCES ActivationOps.cpp AttentionOps.cpp BlockScalingOps.cpp DataOps.cpp GemmOps.cpp
          GroupedOps.cpp Groups.cpp Interpreter.cpp LayerOps.cpp LossOps.cpp RoutingOps.cpp
          ScalarBody.cpp ScalingOps.cpp
          Tensor.cpp CollectiveOps.cpp DispatchOps.cpp RingOps.cpp EntryValues.cpp Shards.cpp MapOp.cpp
          PrimitiveOps.cpp QuantizedAttention.cpp
  LINK TeArithmetic TeDialect)
