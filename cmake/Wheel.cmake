# What a wheel needs beyond the install rules, whose tree goes inside the Python package.

# A wheel cannot hold links, so the library's file takes its soname.
get_target_property(soversion thinwire SOVERSION)
set_target_properties(thinwire PROPERTIES VERSION ${soversion})

foreach(program thinwire thinwire-server thinwire-worker)
  configure_file(packaging/launcher.py launchers/${program} @ONLY)
  install(PROGRAMS ${PROJECT_BINARY_DIR}/launchers/${program} DESTINATION ${SKBUILD_SCRIPTS_DIR})
endforeach()
