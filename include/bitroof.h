/* bitroof: y = x · Wᵀ + bias, with W in 1 to 8 bits.
 *
 * The library allocates nothing, starts no threads and never synchronizes a device: the caller
 * supplies the stream, the scratch memory and a parallel_for. Every function may be called from
 * several threads at once.
 *
 * Descriptors passed by pointer begin with their own size, so that later versions can append
 * fields: those that a shorter descriptor lacks count as zero. Zero-initialize them and set `size`:
 * zero always means "absent" or "the default".
 */
#ifndef BITROOF_H
#define BITROOF_H

#include <stddef.h>
#include <stdint.h>

#if defined(_WIN32) && defined(BITROOF_BUILDING)
#define BITROOF_API __declspec(dllexport)
#elif defined(_WIN32)
#define BITROOF_API __declspec(dllimport)
#else
#define BITROOF_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* Changes only when a program built for an earlier version would break. */
#define BITROOF_ABI_VERSION 1

/* Limits, all above what real layers need. */
#define BITROOF_MAX_FEATURES (INT64_C(1) << 26) /* N and K */
#define BITROOF_MAX_ROWS (INT64_C(1) << 34)     /* M */
#define BITROOF_MAX_CONVROT_BLOCK (INT64_C(1) << 10)
#define BITROOF_MAX_HADAMARD_BLOCK (INT64_C(1) << 16)

#define BITROOF_DEFAULT_SCRATCH_LIMIT (INT64_C(64) << 20)

typedef enum bitroof_status {
  BITROOF_OK = 0,
  BITROOF_INVALID_ARGUMENT = 1, /* nothing was written */
  BITROOF_UNSUPPORTED = 2,      /* valid, but this build or device cannot run it */
  BITROOF_DEVICE_ERROR = 3      /* CUDA reported a failure */
} bitroof_status;

typedef enum bitroof_dtype {
  BITROOF_F32 = 1,
  BITROOF_F16 = 2,
  BITROOF_BF16 = 3,
  BITROOF_E4M3 = 4, /* the "fn" variant: no infinities; 0x7F and 0xFF are NaN */
  BITROOF_E8M0 = 5, /* 2^(byte - 127); 255 is NaN */
  BITROOF_I8 = 6,
  BITROOF_U8 = 7,
  BITROOF_I32 = 8
} bitroof_dtype;

/* Views of the caller's memory. Strides count elements and may be zero, but not negative. `data`
 * needs only the alignment of one element. An optional view is absent when `data` is NULL. */
typedef struct bitroof_vector {
  void* data;
  int32_t dtype; /* bitroof_dtype */
  int64_t length;
  int64_t stride;
} bitroof_vector;

typedef struct bitroof_matrix {
  void* data;
  int32_t dtype; /* bitroof_dtype */
  int64_t rows, cols;
  int64_t row_stride, col_stride;
} bitroof_matrix;

/* One number for each tile of group_rows × group_cols weights. Edge tiles may be partial, so
 * `values` is ⌈N / group_rows⌉ × ⌈K / group_cols⌉. A group size of 0 spans the whole dimension.
 * Any dtype but I32. */
typedef struct bitroof_grid {
  bitroof_matrix values;
  int64_t group_rows, group_cols;
} bitroof_grid;

typedef enum bitroof_code_type {
  BITROOF_CODE_SIGNED = 1, /* two's complement */
  BITROOF_CODE_UNSIGNED = 2,
  BITROOF_CODE_E4M3 = 3,
  BITROOF_CODE_E5M2 = 4,
  BITROOF_CODE_TABLE = 5 /* an index into `table` */
} bitroof_code_type;

typedef enum bitroof_rotation {
  BITROOF_ROTATION_NONE = 0,
  /* Kronecker powers of the 4 × 4 matrix with -1 on its antidiagonal and +1 elsewhere. */
  BITROOF_ROTATION_CONVROT = 1,
  /* Sylvester's matrix, H[i,j] = (-1)^popcount(i & j). */
  BITROOF_ROTATION_HADAMARD = 2
} bitroof_rotation;

/* What happens to each row of x before the product, in f32. Each step is optional:
 *   z[j] = x[gather[j]] · column_scale[j];  then each run of `block` values is multiplied by the
 *   rotation's matrix and by 1/√block;  then the result is rounded to x's dtype. */
typedef struct bitroof_transform {
  bitroof_vector gather;       /* I32 [K]; indices outside [0, K) are clamped */
  bitroof_vector column_scale; /* [K]; any dtype but I32 */
  int32_t rotation;            /* bitroof_rotation */
  int64_t block;               /* divides K; a power of 4 for CONVROT, of 2 for HADAMARD */
} bitroof_transform;

/* Where each code lies. Other programs hand over all but the first. Those are dense, have no coarse
 * grids, and have one row of scales for each row of W or one in all.
 *   TRANSPOSED  1, 2, 4 or 8 bits. The bytes of ROWS, as a ⌈K · bits / 8⌉ × N matrix.
 *   AWQ         Version 2's tiles: 4 bits, N % 4 = K % 64 = 0. With k % 32 = 8a + 2b + c, code
 *               (n, k) is number 4K·(n/4) + 256·(k/64) + 64·(n%4) + 32·(k/32%2) + 8b + 4c + a.
 *   MARLIN      4 or 8 bits, N % 64 = K % 16 = 0. With n % 64 = 16w + 8h + c and
 *               k % 16 = 8u + 2v + e, code (n, k) is number 16N·(k/16) + 1024·(n/64) + 128c + 32v
 *               + 8w + u, plus 4e + 2h for 4 bits or 4h + 2e for 8. The rows of scale and shift are
 *               permuted: in each 64, row 8i + j serves W's row 8j + i; or, with one group along K,
 *               in each 32, row 8i + 2j + e serves W's row 8j + 2i + e. */
typedef enum bitroof_layout {
  BITROOF_LAYOUT_ROWS = 0,
  BITROOF_LAYOUT_TRANSPOSED = 1,
  BITROOF_LAYOUT_AWQ = 2,
  BITROOF_LAYOUT_MARLIN = 3
} bitroof_layout;

/* An N × K weight, in the basis that `transform` maps x into:
 *   W[n,k] = scale · value(code[n,k]) + shift,   or, with shift_is_zero_point,
 *   W[n,k] = scale · (value(code[n,k]) - shift).
 * In rows, code (n, k) is the `bits` bits from bit n · row_stride_bits + k · bits of a
 * little-endian bit stream. Kernels read these bytes in place and keep nothing between calls. */
typedef struct bitroof_weight {
  size_t size;
  int64_t n, k; /* n ≥ 0, k ≥ 1 */
  const void* codes;
  int64_t code_bytes;      /* readable bytes at `codes` */
  int64_t row_stride_bits; /* 0: k · bits */
  int32_t bits;            /* 1 to 8; 8 for FP8 */
  int32_t code_type;       /* bitroof_code_type */
  bitroof_vector table;    /* 2^bits finite floats or I8, for BITROOF_CODE_TABLE */
  bitroof_grid scale;
  bitroof_grid shift; /* optional; has the same groups as `scale` */
  int32_t shift_is_zero_point;
  /* Optional factors of scale and of shift. Their groups are unions of the groups of `scale`. */
  bitroof_grid coarse_scale, coarse_shift;
  bitroof_transform transform;
  int32_t layout; /* bitroof_layout */
} bitroof_weight;

/* What happens to x first, in f32. */
typedef enum bitroof_input_act {
  BITROOF_INPUT_ACT_NONE = 0,
  BITROOF_INPUT_ACT_GELU_TANH = 1,
  BITROOF_INPUT_ACT_SWIGLU = 2 /* x has 2K columns, gate and then up; gives silu(gate) · up */
} bitroof_input_act;

/* How each row v = transform(input_act(x)), still in f32, enters the product. A quantized row is
 * 8-bit codes a and a scale s; s is NaN if v is not finite.
 *   INT8    s = max(max|v| / 127, 1e-30), a = v / s, rounded to nearest even.
 *   FP8     s = max(max|v| / 448, 1e-30), a = v / s, rounded to e4m3. For FP8 weights.
 *   ORBITb  Each v / (‖v‖ + 1e-10) becomes the nearest centroid of bitroof_codebook(K, b). a is its
 *           int8 surrogate, and s is ‖v‖ times the surrogates' scale. For table weights.
 * With integer codes, a weight's table counts as rounded to multiples of max|table| / 127, unless
 * its dtype is I8. */
typedef enum bitroof_activations {
  BITROOF_ACTIVATIONS_FLOAT = 0, /* v is rounded to x's dtype */
  BITROOF_ACTIVATIONS_INT8 = 1,
  BITROOF_ACTIVATIONS_ORBIT2 = 2,
  BITROOF_ACTIVATIONS_ORBIT3 = 3,
  BITROOF_ACTIVATIONS_ORBIT4 = 4,
  BITROOF_ACTIVATIONS_ORBIT5 = 5,
  BITROOF_ACTIVATIONS_ORBIT6 = 6,
  BITROOF_ACTIVATIONS_ORBIT7 = 7,
  BITROOF_ACTIVATIONS_ORBIT8 = 8,
  BITROOF_ACTIVATIONS_FP8 = 9
} bitroof_activations;

typedef enum bitroof_backend { BITROOF_CPU = 0, BITROOF_CUDA = 1 } bitroof_backend;

/* Must call body(begin, end, closure) on disjoint ranges that cover [0, count), on any threads,
 * and return when all have finished. */
typedef void (*bitroof_parallel_for)(void* pool, int64_t count,
                                     void (*body)(int64_t begin, int64_t end, void* closure),
                                     void* closure);

/* Where a call runs. All of its pointers must belong to this device. */
typedef struct bitroof_context {
  size_t size;
  int32_t backend;                   /* bitroof_backend */
  int32_t device;                    /* CUDA ordinal; the current device is left as it was */
  void* stream;                      /* cudaStream_t */
  bitroof_parallel_for parallel_for; /* CPU; NULL runs on the calling thread */
  void* pool;                        /* handed to parallel_for */
  int32_t threads;                   /* how many threads parallel_for has */
  void* scratch;                     /* any alignment; in use until the call's work has run */
  int64_t scratch_bytes;
  /* For tests and benchmarks. */
  const char* kernel; /* use this kernel or fail; NULL lets the planner choose */
  int32_t plan_as;    /* CUDA: keep to the kernels and limits of this architecture, such as 86 */
} bitroof_context;

typedef struct bitroof_linear_args {
  size_t size;
  bitroof_matrix x;    /* M × K; F32, F16 or BF16 */
  bitroof_matrix y;    /* M × N; F32, F16 or BF16; overlaps no other argument, nor itself */
  bitroof_vector bias; /* optional; N values of F32, F16 or BF16 */
  int32_t input_act;   /* bitroof_input_act */
  int32_t activations; /* bitroof_activations */
  /* Optional; F32 [M]. If given, x and x_scale are the results of bitroof_quantize_activations with
   * this weight's transform: x is I8 or E4M3, and input_act and activations stay zero. */
  bitroof_vector x_scale;
  /* Optional: y also gets lora_hidden · lora_upᵀ, the second product of low-rank adapters. They are
   * M × R and N × R, in y's dtype. Only a kernel that can do so at little cost takes this on; else
   * the call is BITROOF_UNSUPPORTED, and the caller adds the term with a dense product. */
  bitroof_matrix lora_hidden, lora_up;
} bitroof_linear_args;

typedef struct bitroof_quantize_args {
  size_t size;
  bitroof_matrix x;     /* M × K; F32, F16 or BF16 */
  bitroof_matrix codes; /* M × K; E4M3 for FP8, else I8; overlaps no other argument, nor itself */
  bitroof_vector scale; /* F32 [M] */
  int32_t input_act;    /* bitroof_input_act */
  int32_t activations;  /* bitroof_activations, but not FLOAT */
  /* Optional, for ORBITb: the caller's own codebook. With u = v / (‖v‖ + epsilon), a is
   * levels[the number of boundaries below u], and s is ‖v‖. */
  bitroof_vector boundaries; /* F32 [2^b - 1], ascending */
  bitroof_vector levels;     /* I8 [2^b] */
  float epsilon;
} bitroof_quantize_args;

typedef struct bitroof_plan {
  size_t size;
  const char* kernel;    /* a static string */
  int64_t scratch_bytes; /* given this much, bitroof_linear runs this kernel */
} bitroof_plan;

/* The BITROOF_ABI_VERSION that the library was built with. */
BITROOF_API int32_t bitroof_abi_version(void);

/* Why the calling thread's last failed call failed: the argument, the rule and the value given. */
BITROOF_API const char* bitroof_last_error(void);

/* The GPU architectures compiled in, such as "80-real,80-virtual"; "" in a CPU-only build. */
BITROOF_API const char* bitroof_cuda_architectures(void);

/* The name of row `index` of the kernel table, or NULL past its end. */
BITROOF_API const char* bitroof_kernel_name(int32_t index);

/* Checks a weight and, unless it is NULL, a call's arguments. Touches no device and no data. */
BITROOF_API bitroof_status bitroof_validate(const bitroof_weight* weight,
                                            const bitroof_linear_args* args);

/* Says how bitroof_linear would run with at most `scratch_limit` bytes of scratch. The context's
 * own scratch is ignored, and args->y.data may be NULL. */
BITROOF_API bitroof_status bitroof_plan_linear(const bitroof_context* context,
                                               const bitroof_weight* weight,
                                               const bitroof_linear_args* args,
                                               int64_t scratch_limit, bitroof_plan* plan);

/* y = transform(input_act(x)) · Wᵀ + bias, by the fastest kernel that the context's scratch allows.
 * Scratch is needed only to change or quantize x: room for one row, or more for speed. */
BITROOF_API bitroof_status bitroof_linear(const bitroof_context* context,
                                          const bitroof_weight* weight,
                                          const bitroof_linear_args* args);

/* Writes W, as stored (its transform is not undone), to the N × K matrix `out`. */
BITROOF_API bitroof_status bitroof_dequantize(const bitroof_context* context,
                                              const bitroof_weight* weight,
                                              const bitroof_matrix* out);

/* Writes the transform of each row of x to `out`, which has x's shape and does not overlap it. */
BITROOF_API bitroof_status bitroof_apply_transform(const bitroof_context* context,
                                                   const bitroof_transform* transform,
                                                   const bitroof_matrix* x,
                                                   const bitroof_matrix* out);

/* Quantizes each row of transform(input_act(x)) once, for all the weights with that transform. */
BITROOF_API bitroof_status bitroof_quantize_activations(const bitroof_context* context,
                                                        const bitroof_transform* transform,
                                                        const bitroof_quantize_args* args);

/* Writes the codes, scales and shifts that `weight` points to, so that W is close to the finite
 * N × K matrix `dense`; the transform is ignored. CPU only. The weight has unsigned codes in rows
 * of whole bytes, and a scale and a shift of one float dtype for each group of one row. A group's
 * scale is NaN if its step is not a normal number of a 16-bit dtype. */
BITROOF_API bitroof_status bitroof_quantize_weight(const bitroof_context* context,
                                                   const bitroof_matrix* dense,
                                                   const bitroof_weight* weight);

/* Writes to host memory the 2^bits ascending centroids that best quantize one coordinate of a
 * random unit vector of k elements: OrbitQuant's codebook, version 2. */
BITROOF_API bitroof_status bitroof_codebook(int64_t k, int32_t bits, double* centroids);

#ifdef __cplusplus
}
#endif

#endif /* BITROOF_H */
