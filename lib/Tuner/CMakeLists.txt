te_library(TeTuner
  SOURCES Candidates.cpp Display.cpp Search.cpp TrialCompiler.cpp TuneIntoFile.cpp
  LINK TeDriver)
