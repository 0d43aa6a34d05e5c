# Writes the files in HEADERS to OUTPUT as initializers of DeviceHeader.

set(text)
foreach(header IN LISTS HEADERS)
  cmake_path(GET header FILENAME name)
  file(READ ${header} contents)
  string(APPEND text "{\"${name}\", R\"cuh(${contents})cuh\"},\n")
endforeach()
file(WRITE ${OUTPUT} "${text}")
