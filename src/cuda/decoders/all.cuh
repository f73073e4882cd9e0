#pragma once

#include "cuda/decoders/bytes.cuh"
#include "cuda/decoders/integers.cuh"
#include "cuda/decoders/lookups.cuh"
