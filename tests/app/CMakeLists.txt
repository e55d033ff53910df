foreach(topic idx models schedule)
  tw_add_test(test_app_${topic} SOURCES test_${topic}.c LIBRARIES tw_models)
endforeach()

# So that the warnings and linters see it. tests/integration runs it against an installed tree.
add_library(tw_example OBJECT ${PROJECT_SOURCE_DIR}/examples/train.c)
