te_library(TeSafetensors SOURCES Safetensors.cpp LINK TeInterpreter TeSupport)

te_library(TeRunner
  SOURCES Backend.cpp Benchmark.cpp Check.cpp Checkpoint.cpp CpuBackend.cpp CudaBackend.cpp
          CudaTimer.cpp Defaults.cpp DeviceLayout.cpp Inputs.cpp Launcher.cpp Main.cpp
          ModelSteps.cpp ProgramFile.cpp RunOptions.cpp Schedule.cpp Shards.cpp Tables.cpp
          TokenFile.cpp Training.cpp WholeModel.cpp
  LINK TeCublas TeCudaDriver TeDriver TeInterpreter TeSafetensors TeTuner te_runtime)
