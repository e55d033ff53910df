# What `cmake --install` gives. Every path in it is relative, so the tree can be moved.
include(CMakePackageConfigHelpers)

set(programs thinwire-cli thinwire-server thinwire-worker)
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(${programs} PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib}")
install(TARGETS ${programs})
install(TARGETS thinwire EXPORT thinwire INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES include/thinwire.h TYPE INCLUDE)

# These exist only where nvcc was found, and are looked for beside the library.
foreach(plugin thinwire_cuda thinwire-worker-cuda)
  if(TARGET ${plugin})
    install(TARGETS ${plugin} DESTINATION ${CMAKE_INSTALL_LIBDIR})
  endif()
endforeach()

# For find_package(thinwire), which gives the target thinwire::thinwire.
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/thinwire)
install(EXPORT thinwire NAMESPACE thinwire:: FILE thinwireConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(thinwireConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/thinwireConfigVersion.cmake DESTINATION ${package_dir})

# For pkg-config.
file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/thinwire.pc.in thinwire.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/thinwire.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
