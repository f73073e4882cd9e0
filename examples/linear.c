/* y = x · Wᵀ + bias on the CPU, with a 2 × 8 weight of 4-bit codes in groups of 4. */
#include <stdio.h>
#include <stdlib.h>

#include "bitroof.h"

enum { N = 2, K = 8, GROUP = 4, GROUPS = K / GROUP };

static int report_failure(void) {
  fprintf(stderr, "bitroof: %s\n", bitroof_last_error());
  return EXIT_FAILURE;
}

int main(void) {
  /* Two codes to a byte, the first in the low bits: the rows are 0..7 and 8..15. */
  const uint8_t codes[N * K / 2] = {0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE};
  float scale[N * GROUPS] = {0.5F, 0.25F, 1.0F, 2.0F};
  float shift[N * GROUPS] = {-1.0F, 0.0F, -8.0F, -24.0F};
  float bias[N] = {0.5F, -0.5F};
  float x[K] = {1, 2, 3, 4, 5, 6, 7, 8};
  float y[N];

  /* Fields that are not named are zero, which means absent or the default. */
  const bitroof_weight weight = {
      .size = sizeof(weight),
      .n = N,
      .k = K,
      .codes = codes,
      .code_bytes = sizeof(codes),
      .bits = 4,
      .code_type = BITROOF_CODE_UNSIGNED,
      .scale = {{scale, BITROOF_F32, N, GROUPS, GROUPS, 1}, .group_rows = 1, .group_cols = GROUP},
      .shift = {{shift, BITROOF_F32, N, GROUPS, GROUPS, 1}, .group_rows = 1, .group_cols = GROUP},
  };
  const bitroof_linear_args args = {
      .size = sizeof(args),
      .x = {x, BITROOF_F32, 1, K, K, 1},
      .y = {y, BITROOF_F32, 1, N, N, 1},
      .bias = {bias, BITROOF_F32, N, 1},
  };
  bitroof_context context = {.size = sizeof(context), .backend = BITROOF_CPU};

  /* The library allocates nothing, so ask how much scratch the fastest kernel wants. */
  bitroof_plan plan = {.size = sizeof(plan)};
  if (bitroof_plan_linear(&context, &weight, &args, BITROOF_DEFAULT_SCRATCH_LIMIT, &plan) !=
      BITROOF_OK) {
    return report_failure();
  }
  if (plan.scratch_bytes > 0) context.scratch = malloc((size_t)plan.scratch_bytes);
  if (context.scratch != NULL) context.scratch_bytes = plan.scratch_bytes;

  const bitroof_status status = bitroof_linear(&context, &weight, &args);
  free(context.scratch);
  if (status != BITROOF_OK) return report_failure();
  printf("y = %g %g\n", y[0], y[1]);
  return EXIT_SUCCESS;
}
