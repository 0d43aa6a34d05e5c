add_subdirectory(lit)
add_subdirectory(unit)
add_subdirectory(host)
add_subdirectory(runtime)
