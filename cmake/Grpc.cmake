# tw_grpc: gRPC, from its static libraries wherever those can go into a shared one.
#
# Two shared builds of gRPC in one process, such as ours and that of conda's grpcio, are bound to
# each other's C++ globals and crash. A static one is hidden inside libthinwire. Where there is
# none, as in conda, the environment's grpcio uses the same shared library as we do.
include(CheckCSourceCompiles)

function(tw_find_static_grpc result)
  list(GET grpc_LINK_LIBRARIES 0 shared)
  get_filename_component(folder ${shared} DIRECTORY)
  # Abseil and the rest stay shared: distributions do not build their archives for this use.
  set(archives)
  set(others ${grpc_STATIC_LIBRARIES})
  foreach(name grpc gpr upb address_sorting)
    if(EXISTS ${folder}/lib${name}.a)
      list(APPEND archives ${folder}/lib${name}.a)
      list(REMOVE_ITEM others ${name})
    elseif(name STREQUAL grpc)
      return()
    endif()
  endforeach()
  list(REMOVE_DUPLICATES others)
  # The list also has what only a static OpenSSL needs, such as zstd, which may not be installed.
  foreach(name ${others})
    find_library(path_of_${name} ${name} HINTS ${folder} ${CMAKE_C_IMPLICIT_LINK_DIRECTORIES} NO_CACHE)
    if(NOT path_of_${name})
      list(REMOVE_ITEM others ${name})
    endif()
  endforeach()
  list(TRANSFORM others PREPEND -l)
  set(libraries ${archives} -L${folder} -Wl,--push-state,--as-needed ${others} -lstdc++ -lm
      -Wl,--pop-state)

  set(CMAKE_REQUIRED_LIBRARIES ${libraries})
  set(CMAKE_REQUIRED_LINK_OPTIONS -shared -Wl,--no-undefined)
  check_c_source_compiles("void grpc_init(void); int main(void) { grpc_init(); }" TW_STATIC_GRPC)
  if(TW_STATIC_GRPC)
    set(${result} ${libraries} PARENT_SCOPE)
  endif()
endfunction()

# The thread sanitizer can be told to ignore gRPC only while that is a shared library.
if(NOT THINWIRE_SANITIZE)
  tw_find_static_grpc(static_grpc)
endif()

add_library(tw_grpc INTERFACE)
if(static_grpc)
  target_include_directories(tw_grpc SYSTEM INTERFACE ${grpc_INCLUDE_DIRS})
  target_link_libraries(tw_grpc INTERFACE ${static_grpc})
else()
  target_link_libraries(tw_grpc INTERFACE PkgConfig::grpc)
endif()
