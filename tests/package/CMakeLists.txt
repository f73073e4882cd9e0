# The shared library as other programs meet it.
if(LINUX)
  add_test(NAME exported_symbols COMMAND ${CMAKE_COMMAND}
    -D NM=${CMAKE_NM} -D LIBRARY=$<TARGET_FILE:bitroof> -D HEADER=${PROJECT_SOURCE_DIR}/include/bitroof.h
    -P ${CMAKE_CURRENT_SOURCE_DIR}/CheckExports.cmake)
endif()

if(NOT BITROOF_TORCH AND NOT CMAKE_CROSSCOMPILING)
  set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)
  add_test(NAME install
    COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --config $<CONFIG> --prefix ${prefix})
  add_test(NAME find_package COMMAND ${CMAKE_CTEST_COMMAND}
    --build-and-test ${PROJECT_SOURCE_DIR}/examples ${CMAKE_CURRENT_BINARY_DIR}/examples
    --build-generator ${CMAKE_GENERATOR}
    --build-options -DCMAKE_PREFIX_PATH=${prefix} "-DCMAKE_C_FLAGS=${CMAKE_C_FLAGS}"
    --test-command linear)
  set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
  set_tests_properties(find_package PROPERTIES
    FIXTURES_REQUIRED installed
    PASS_REGULAR_EXPRESSION "y = 37.5 107.5\n"
    ENVIRONMENT_MODIFICATION "PATH=path_list_prepend:${prefix}/bin")
endif()
