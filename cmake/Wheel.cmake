# What a wheel needs beyond the install rules, whose tree goes inside the Python package.

# A wheel cannot hold links, so the library's file takes its soname.
get_target_property(soversion thinwire SOVERSION)
set_target_properties(thinwire PROPERTIES VERSION ${soversion})

install(FILES packaging/_thinwire_programs.py DESTINATION ${SKBUILD_PLATLIB_DIR})
