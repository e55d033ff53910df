foreach(topic idx models schedule)
  tw_add_test(test_app_${topic} SOURCES test_${topic}.c LIBRARIES tw_models)
endforeach()
