te_library(TeSafetensors SOURCES Safetensors.cpp LINK TeInterpreter TeSupport)
te_library(TeTokenFile SOURCES TokenFile.cpp LINK TeSupport)

te_library(TeRunner
  SOURCES Backend.cpp Batches.cpp Benchmark.cpp Check.cpp Checkpoint.cpp CpuBackend.cpp
          CudaBackend.cpp CudaTimer.cpp Defaults.cpp DeviceLayout.cpp Inputs.cpp Launcher.cpp
          Main.cpp ModelSteps.cpp ProgramFile.cpp RunOptions.cpp RunSettings.cpp SavedRun.cpp
          Schedule.cpp Shards.cpp StepFolders.cpp Tables.cpp Training.cpp
          TrainingLog.cpp TrainingOptions.cpp WholeModel.cpp
  LINK TeCublas TeCudaDriver TeDriver TeInterpreter TeSafetensors TeTokenFile TeTuner te_runtime)
