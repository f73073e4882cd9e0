find_package(CUDAToolkit REQUIRED)
# Unreachable and unused code is normal in kernels that are templates.
set(cuda_options --compress-mode=size --diag-suppress=128,177)

option(BITROOF_CHECK_KERNELS "Fail on register spills in tuned kernels, and on serialized wgmma" OFF)
if(BITROOF_CHECK_KERNELS)
  list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER
    ${CMAKE_COMMAND} -P ${PROJECT_SOURCE_DIR}/cmake/CheckKernels.cmake --)
  set_target_properties(bitroof_core PROPERTIES CUDA_COMPILER_LAUNCHER "${CMAKE_CUDA_COMPILER_LAUNCHER}")
endif()

target_sources(bitroof_core PRIVATE
  architectures.cpp backend.cpp device.cpp launch.cpp rewriting.cpp
  add_parts.cu align.cu dequantize.cu expanded.cu fma.cu folded.cu general.cu sum_rows.cu widened.cu
  prepare/general.cu prepare/plain.cu prepare/gather.cu prepare/schedule.cpp
  gemv/schedule.cpp gemv/kernel.cu
  few_rows/schedule.cpp few_rows/bf16.cu few_rows/f16.cu
  many_rows/schedule.cpp many_rows/bf16.cu many_rows/f16.cu many_rows/bytes.cu)
target_compile_definitions(bitroof_core PRIVATE BITROOF_WITH_CUDA)
add_subdirectory(tiled)
target_compile_options(bitroof_core PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")
target_link_libraries(bitroof_core PUBLIC CUDA::cudart_static)

if(BITROOF_CUDA_ARCHITECTURES MATCHES "90a")
  add_library(bitroof_wgmma STATIC wgmma/bf16.cu wgmma/f16.cu wgmma/bytes.cu tiled/hopper.cu)
  set_target_properties(bitroof_wgmma PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_include_directories(bitroof_wgmma PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(bitroof_wgmma PRIVATE ${cuda_options})
  target_sources(bitroof_core PRIVATE wgmma/layout.cpp wgmma/run.cpp wgmma/schedule.cpp wgmma/tensor_map.cpp)
  target_compile_definitions(bitroof_core PRIVATE BITROOF_WITH_WGMMA)
  target_link_libraries(bitroof_core PUBLIC bitroof_wgmma)
endif()
