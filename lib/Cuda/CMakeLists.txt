file(GLOB_RECURSE headers CONFIGURE_DEPENDS device/*.cuh)
set(embedded ${TE_GENERATED_DIR}/te/Cuda/DeviceHeaders.inc)
add_custom_command(
  OUTPUT ${embedded} DEPENDS ${headers} EmbedHeaders.cmake VERBATIM
  COMMENT "Embedding the device library"
  COMMAND ${CMAKE_COMMAND} "-DHEADERS=${headers}" -DOUTPUT=${embedded}
          -P ${CMAKE_CURRENT_SOURCE_DIR}/EmbedHeaders.cmake)

te_library(TeCuda
  SOURCES ChunkPasses.cpp DeviceCallPrinter.cpp DeviceHeaders.cpp Emitter.cpp GemmPrinter.cpp
          PrimitivePrinter.cpp Spelling.cpp TileProgramPrinter.cpp ${embedded}
  LINK TeKernelDialect)
