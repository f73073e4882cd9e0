#include "describe.h"

#include <torch/headeronly/core/ScalarType.h>

#include <algorithm>
#include <charconv>
#include <functional>
#include <numeric>

#include "errors.h"

namespace bitroof::binding {
namespace {

// Zero for a dtype that the C ABI lacks.
int32_t to_bitroof(int32_t dtype) {
  // The shim of torch 2.10 has no function for this number, which saved models have fixed.
  constexpr auto kE8m0 = static_cast<int32_t>(torch::headeronly::ScalarType::Float8_e8m0fnu);
  if (dtype == aoti_torch_dtype_bfloat16()) return BITROOF_BF16;
  if (dtype == aoti_torch_dtype_float16()) return BITROOF_F16;
  if (dtype == aoti_torch_dtype_float32()) return BITROOF_F32;
  if (dtype == aoti_torch_dtype_uint8()) return BITROOF_U8;
  if (dtype == aoti_torch_dtype_int8()) return BITROOF_I8;
  if (dtype == aoti_torch_dtype_int32()) return BITROOF_I32;
  if (dtype == aoti_torch_dtype_float8_e4m3fn()) return BITROOF_E4M3;
  return dtype == kE8m0 ? BITROOF_E8M0 : 0;
}

// A run of bitroof_dtype values.
struct Types {
  int32_t first, last;
  const char* names;
};

constexpr Types kFloats{BITROOF_F32, BITROOF_BF16, "float32, float16 or bfloat16"};
constexpr Types kFactors{
    BITROOF_F32, BITROOF_U8,
    "float32, float16, bfloat16, float8_e4m3fn, float8_e8m0fnu, int8 or uint8"};
constexpr Types kBytes{BITROOF_I8, BITROOF_U8, "uint8 or int8"};
constexpr Types kIndices{BITROOF_I32, BITROOF_I32, "int32"};

int32_t checked_dtype(const char* name, int32_t torch_dtype, const Types& types) {
  const int32_t dtype = to_bitroof(torch_dtype);
  if (dtype < types.first || dtype > types.last) {
    fail("TypeError", name, " must be ", types.names, ", got ", dtype_name(torch_dtype));
  }
  return dtype;
}

void check_placement(const char* name, const Tensor& tensor, Device device) {
  if (!tensor) fail("TypeError", name, " must be a tensor, got None");
  if (!tensor.is_strided()) {
    fail("TypeError", name, " must be a dense tensor, got a sparse, nested or opaque one");
  }
  if (tensor.device() != device) {
    fail("ValueError", name, " must be on the weight's device, ", to_string(device), ", got ",
         to_string(tensor.device()));
  }
}

void check_rank(const char* name, const Tensor& tensor, size_t rank) {
  if (tensor.sizes().size() != rank) {
    fail("ValueError", name, " must be ", rank, "-D, got shape ", to_string(tensor.sizes()));
  }
}

// Null means "absent" to the core, so an optional tensor that is empty or was freed must not pass.
void* present_data(const char* name, const Tensor& tensor) {
  if (void* data = tensor.data()) return data;
  if (std::ranges::find(tensor.sizes(), 0) != tensor.sizes().end()) return placeholder_address();
  fail("ValueError", name, " must have storage, got a tensor whose memory was freed");
}

bitroof_vector describe_vector(const char* name, const Tensor& tensor, const Types& types,
                               Device device) {
  if (!tensor) return {};
  check_placement(name, tensor, device);
  check_rank(name, tensor, 1);
  return {present_data(name, tensor), checked_dtype(name, tensor.dtype(), types), tensor.sizes()[0],
          tensor.strides()[0]};
}

struct Groups {
  int64_t rows = 0, cols = 0;
};

bitroof_grid describe_grid(const char* name, const Tensor& tensor, Groups groups, Device device) {
  if (!tensor) return {};
  check_placement(name, tensor, device);
  check_rank(name, tensor, 2);
  return {{present_data(name, tensor), checked_dtype(name, tensor.dtype(), kFactors),
           tensor.sizes()[0], tensor.sizes()[1], tensor.strides()[0], tensor.strides()[1]},
          groups.rows,
          groups.cols};
}

bool is_one_number(const bitroof_grid& grid) {
  return grid.values.rows == 1 && grid.values.cols == 1;
}

bitroof_grid describe_coarse(const char* name, const Tensor& tensor, Groups groups, Device device) {
  const bitroof_grid grid = describe_grid(name, tensor, groups, device);
  return is_one_number(grid) ? bitroof_grid{grid.values, 0, 0} : grid;
}

void describe_codes(const Tensor& codes, bitroof_weight& w) {
  check_placement("codes", codes, codes.device());
  checked_dtype("codes", codes.dtype(), kBytes);
  const Sizes sizes = codes.sizes();
  const bool has_rows = sizes.size() == 2 && sizes[0] == w.n;
  if (sizes.size() != 1 && !has_rows) {
    fail("ValueError", "codes must be a flat stream or have N = ", w.n, " rows, got shape ",
         to_string(sizes));
  }
  if (sizes.back() > 1 && w.n > 0 && codes.strides().back() != 1) {
    fail("ValueError", "codes must be contiguous along K, got strides ",
         to_string(codes.strides()));
  }
  w.codes = codes.data();
  w.code_bytes = sizes.back();
  if (!has_rows || w.n <= 1) return;
  // The core sees only the stride, which may be longer than the rows of a sliced tensor.
  const int64_t pitch = codes.strides()[0];
  const bool in_range = w.k <= BITROOF_MAX_FEATURES && w.bits <= 8;
  if (in_range && std::min(sizes[1], pitch) * 8 < w.k * w.bits) {
    fail("ValueError", "codes must have separate rows of ", (w.k * w.bits + 7) / 8, " bytes for ",
         w.k, " codes of ", w.bits, " bits, got ", sizes[1], " bytes with a stride of ", pitch);
  }
  w.row_stride_bits = pitch * 8;
  w.code_bytes += (w.n - 1) * pitch;
}

template <typename... Numbers>
void parse_layout(const std::string& text, Numbers&... numbers) {
  const char* next = text.data();
  const char* end = next + text.size();
  const auto read = [&](auto& number) {
    const auto [stop, error] = std::from_chars(next, end, number);
    next = stop == end ? end : stop + 1;
    return error == std::errc{};
  };
  if (!(read(numbers) && ...) || next != end) {
    fail("ValueError", "the weight's shape, bits and groups must be whole numbers, got ", text);
  }
}

int64_t count_rows(Sizes leading) {
  return std::accumulate(leading.begin(), leading.end(), int64_t{1}, std::multiplies{});
}

}  // namespace

bitroof_weight describe_weight(const WeightArguments& weight) {
  bitroof_weight w{};
  w.size = sizeof(w);
  Groups fine;
  Groups coarse;
  int64_t rotation = 0;
  int64_t block = 0;
  parse_layout(weight.layout, w.n, w.k, w.bits, w.code_type, fine.rows, fine.cols,
               w.shift_is_zero_point, coarse.rows, coarse.cols, rotation, block);
  describe_codes(weight.codes, w);
  const Device device = weight.codes.device();
  w.table = describe_vector("centroids", weight.table, kFloats, device);
  w.scale = describe_grid("scale", weight.scale, fine, device);
  w.shift = describe_grid(w.shift_is_zero_point != 0 ? "zero_point" : "shift", weight.shift, fine,
                          device);
  if (is_one_number(w.shift)) {
    const bitroof_matrix& one = w.shift.values;
    w.shift.values = {one.data, one.dtype, w.scale.values.rows, w.scale.values.cols, 0, 0};
  }
  w.coarse_scale = describe_coarse("coarse_scale", weight.coarse_scale, coarse, device);
  w.coarse_shift = describe_coarse("coarse_shift", weight.coarse_shift, coarse, device);
  w.transform = describe_transform(weight.gather, weight.column_scale, rotation, block, device);
  return w;
}

bitroof_transform describe_transform(const Tensor& gather, const Tensor& column_scale,
                                     int64_t rotation, int64_t block, Device device) {
  return {describe_vector("gather", gather, kIndices, device),
          describe_vector("column_scale", column_scale, kFactors, device),
          static_cast<int32_t>(rotation), block};
}

bitroof_vector describe_bias(const Tensor& bias, Device device) {
  return describe_vector("bias", bias, kFloats, device);
}

std::optional<bitroof_matrix> describe_rows(const char* name, const Tensor& tensor, Device device) {
  check_placement(name, tensor, device);
  const Sizes sizes = tensor.sizes();
  const Sizes strides = tensor.strides();
  if (sizes.empty()) fail("ValueError", name, " must have at least one dimension, got a scalar");
  bitroof_matrix matrix = describe_contiguous(name, tensor.leading_sizes(), sizes.back(),
                                              tensor.dtype(), tensor.data());
  if (matrix.rows == 0 || matrix.cols == 0) return matrix;
  if (matrix.cols > 1) matrix.col_stride = strides.back();
  int64_t inner_rows = 1;
  for (size_t i = sizes.size() - 1; i-- > 0;) {
    if (sizes[i] == 1) continue;
    if (inner_rows == 1) matrix.row_stride = strides[i];
    if (strides[i] != inner_rows * matrix.row_stride) return std::nullopt;
    inner_rows *= sizes[i];
  }
  return matrix;
}

bitroof_matrix describe_contiguous(const char* name, Sizes leading, int64_t cols, int32_t dtype,
                                   void* data) {
  return {data, checked_dtype(name, dtype, kFloats), count_rows(leading), cols, cols, 1};
}

bitroof_matrix describe_out(const Tensor& out, Sizes leading, Device device) {
  std::optional<bitroof_matrix> matrix = describe_rows("out", out, device);
  if (!std::ranges::equal(out.leading_sizes(), leading)) {
    fail("ValueError", "out must have x's leading dimensions ", to_string(leading), ", got shape ",
         to_string(out.sizes()));
  }
  if (!matrix) {
    fail("ValueError", "out must have evenly spaced rows, got shape ", to_string(out.sizes()),
         " with strides ", to_string(out.strides()));
  }
  matrix->data = out.mutable_data();
  return *matrix;
}

}  // namespace bitroof::binding
