# Language level, warnings and the flags that equal bits depend on.
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

include_directories(${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
add_compile_definitions(_GNU_SOURCE)
add_compile_definitions("$<$<COMPILE_LANGUAGE:C>:TW_VERSION=\"${PROJECT_VERSION}\">")

# A compiler that fuses a * b + c by itself would make replicas on different machines drift apart.
set(c_flags -ffp-contract=off -fno-math-errno -Wall -Wextra -Wpedantic -Wshadow -Wvla -Wformat=2
    -Wno-format-truncation -Wstrict-prototypes -Wmissing-prototypes)
if(THINWIRE_WERROR)
  list(APPEND c_flags -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${c_flags}>")

if(THINWIRE_SANITIZE)
  set(sanitize -fsanitize=${THINWIRE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${sanitize}>")
  add_link_options(-fsanitize=${THINWIRE_SANITIZE})
endif()
