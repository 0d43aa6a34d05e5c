add_subdirectory(te)
add_subdirectory(kernel)
add_subdirectory(plan)
