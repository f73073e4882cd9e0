# Enables CUDA where there is an nvcc, and sets BITROOF_CUDA_ARCHITECTURES; empty means CPU-only.
set(BITROOF_CUDA_ARCHITECTURES "")
if(BITROOF_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(NOT BITROOF_CUDA OR NOT CMAKE_CUDA_COMPILER)
  if(BITROOF_RELEASE_GPUS)
    message(FATAL_ERROR "BITROOF_RELEASE_GPUS needs nvcc and BITROOF_CUDA. Name nvcc in CUDACXX.")
  endif()
  message(NOTICE "bitroof: building for the CPU only, as nvcc was not found or BITROOF_CUDA is off")
  return()
endif()

if(BITROOF_RELEASE_GPUS)
  # sm_80's code also runs on sm_86. For any other GPU, the driver compiles sm_89's PTX once.
  set(BITROOF_CUDA_ARCHITECTURES 75-real 80-real 89-real 89-virtual 90a-real 120-real)
elseif(CMAKE_CUDA_ARCHITECTURES)
  set(BITROOF_CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES})
elseif(NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(BITROOF_CUDA_ARCHITECTURES $ENV{CUDAARCHS})
else()
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE capabilities ERROR_QUIET RESULT_VARIABLE failed)
  if(NOT failed)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${capabilities}")
    list(FILTER capabilities EXCLUDE REGEX "^([0-6]\\.|7\\.[0-4])")  # older than Turing
    list(REMOVE_DUPLICATES capabilities)
    list(TRANSFORM capabilities REPLACE "^9\\.0$" "9.0a")  # wgmma exists only in sm_90a
    list(TRANSFORM capabilities REPLACE "\\.(.*)" "\\1-real")
    set(BITROOF_CUDA_ARCHITECTURES ${capabilities})
  endif()
  if(NOT BITROOF_CUDA_ARCHITECTURES)
    set(BITROOF_CUDA_ARCHITECTURES 80-real 80-virtual)
  endif()
endif()

# A normal variable, not a cache entry, so that a build folder notices a change of GPU.
set(CMAKE_CUDA_ARCHITECTURES ${BITROOF_CUDA_ARCHITECTURES})
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  message(FATAL_ERROR "bitroof needs nvcc 12.8 or later, got ${CMAKE_CUDA_COMPILER_VERSION}. "
    "Name a newer one in CUDACXX, or build for the CPU only with CMAKE_ARGS=-DBITROOF_CUDA=OFF.")
endif()
message(NOTICE "bitroof: building CUDA kernels for ${BITROOF_CUDA_ARCHITECTURES}")
