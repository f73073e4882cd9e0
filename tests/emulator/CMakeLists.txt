# The mma.sync kernels, compiled for the host. This folder's cuda/ replaces three headers of src/cuda.
find_package(CUDAToolkit REQUIRED)
find_package(GTest REQUIRED)

set(kernels
  add_parts.cu expanded.cu fma.cu sum_rows.cu gemv/kernel.cu few_rows/bf16.cu few_rows/f16.cu
  many_rows/bf16.cu many_rows/f16.cu many_rows/bytes.cu tiled/bf16.cu tiled/f16.cu)
set(sources
  format/status.cpp cuda/architectures.cpp cuda/rewriting.cpp
  cuda/gemv/schedule.cpp cuda/few_rows/schedule.cpp cuda/many_rows/schedule.cpp
  cuda/tiled/schedule.cpp)
list(TRANSFORM kernels PREPEND ${PROJECT_SOURCE_DIR}/src/cuda/)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/src/)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)

add_executable(emulator_tests kernels_test.cpp machine.cpp ../core/reference.cpp ${sources} ${kernels})
target_include_directories(emulator_tests PRIVATE
  . ../core ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_include_directories(emulator_tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(emulator_tests PRIVATE GTest::gtest_main)
# A fortified longjmp refuses to change stacks, and CUDA's headers take the name "half".
target_compile_options(emulator_tests PRIVATE
  -O1 -U_FORTIFY_SOURCE -fno-strict-aliasing -Wno-unknown-pragmas -Wno-shadow)
add_test(NAME emulator_tests COMMAND emulator_tests)
