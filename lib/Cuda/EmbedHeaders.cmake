# Writes the files in HEADERS to OUTPUT as initializers of DeviceHeader.

set(text)
foreach(header IN LISTS HEADERS)
  file(RELATIVE_PATH name ${CMAKE_CURRENT_LIST_DIR}/device ${header})
  file(READ ${header} contents)
  string(APPEND text "{\"${name}\", R\"cuh(${contents})cuh\"},\n")
endforeach()
file(WRITE ${OUTPUT} "${text}")
