// The compiler-specific spellings that shared code needs.
#pragma once

#if defined(__CUDACC__)
#define BITROOF_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define BITROOF_HOST_DEVICE inline
#endif

#if defined(__GNUC__)
#define BITROOF_PRINTF_LIKE(format_index) \
  __attribute__((format(printf, format_index, (format_index) + 1)))
#else
#define BITROOF_PRINTF_LIKE(format_index)
#endif
