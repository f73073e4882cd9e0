// A weight that passes through scratch, some rows at a time, to reach a kernel in aligned rows.
#pragma once

#include "format/kernel.h"

namespace bitroof {

inline constexpr int64_t kRowAlignment = 16;

// The heights to try, in turn, until one is 0. A weight in rows is copied whole or not at all.
int64_t tallest_slab(const Weight& w, int64_t most_bytes);
int64_t shorter_slab(const Weight& w, int64_t rows);

int64_t slab_bytes(const Weight& w, int64_t rows);

// The problem for rows [first, first + rows) of W, once they stand at `scratch`. While planning,
// `scratch` is null.
Problem slab_problem(Problem problem, int64_t first, int64_t rows, char* scratch);

}  // namespace bitroof
