// All that the kernels share with baseline code. It must be included before BITROOF_BEGIN_TARGET,
// so the headers in simd/ and kernels/ include nothing else from outside those two folders.
//
// Those headers are compiled once for each instruction set, in the namespace BITROOF_ISA.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <numbers>
#include <span>
#include <type_traits>

#include "cpu/codes.h"
#include "cpu/compiler.h"
#include "cpu/features.h"
#include "cpu/isa.h"
#include "cpu/schedule.h"
#include "cpu/tasks.h"
#include "format/codebook.h"
