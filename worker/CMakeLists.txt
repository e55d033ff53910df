add_subdirectory(node)
add_subdirectory(app)
