find_package(GTest REQUIRED)

te_executable(te-unit-test
  SOURCES FormatsTest.cpp InterfacesTest.cpp RandomTest.cpp SafetensorsTest.cpp ScalingTest.cpp
          TunerTest.cpp
  LINK TeInterpreter TeSafetensors TeTransforms TeTuner GTest::gmock_main)
add_test(NAME unit COMMAND te-unit-test)
