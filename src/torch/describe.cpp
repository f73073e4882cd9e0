#include "describe.h"

#include <torch/headeronly/core/ScalarType.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <functional>
#include <numeric>
#include <optional>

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

struct Types {
  uint32_t set;  // a bit for each bitroof_dtype
  const char* names;
};

template <bitroof_dtype... kTypes>
constexpr uint32_t kSet = ((1U << kTypes) | ...);

constexpr Types kFloats{kSet<BITROOF_F32, BITROOF_F16, BITROOF_BF16>,
                        "float32, float16 or bfloat16"};
constexpr Types kBytes{kSet<BITROOF_I8, BITROOF_U8>, "uint8 or int8"};
constexpr Types kWords{kBytes.set | kSet<BITROOF_I32>, "uint8, int8, int16 or int32"};
constexpr Types kFactors{
    kFloats.set | kBytes.set | kSet<BITROOF_E4M3, BITROOF_E8M0>,
    "float32, float16, bfloat16, float8_e4m3fn, float8_e8m0fnu, int8 or uint8"};
constexpr Types kCentroids{kFloats.set | kSet<BITROOF_I8>, "float32, float16, bfloat16 or int8"};
constexpr Types kRowCodes{kSet<BITROOF_I8, BITROOF_E4M3>, "int8 or float8_e4m3fn"};
constexpr Types kFloat32{kSet<BITROOF_F32>, "float32"};
constexpr Types kInt8{kSet<BITROOF_I8>, "int8"};
constexpr Types kIndices{kSet<BITROOF_I32>, "int32"};

int32_t checked_dtype(const char* name, int32_t torch_dtype, const Types& types) {
  const int32_t dtype = to_bitroof(torch_dtype);
  if ((types.set >> dtype & 1) == 0) {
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

// Tiles arrive in words of any width.
void describe_dense_codes(const Tensor& codes, bitroof_weight& w) {
  check_placement("codes", codes, codes.device());
  int64_t bytes = 2;
  if (codes.dtype() != aoti_torch_dtype_int16())
    bytes = checked_dtype("codes", codes.dtype(), kWords) == BITROOF_I32 ? 4 : 1;
  int64_t count = 1;
  for (size_t i = codes.sizes().size(); i-- > 0; count *= codes.sizes()[i]) {
    if (count > 0 && codes.sizes()[i] > 1 && codes.strides()[i] != count)
      fail("ValueError", "codes must be contiguous, got strides ", to_string(codes.strides()));
  }
  w.codes = codes.data();
  w.code_bytes = count * bytes;
}

void transpose(bitroof_matrix& matrix) {
  std::swap(matrix.rows, matrix.cols);
  std::swap(matrix.row_stride, matrix.col_stride);
}

// `order` comes last, and may be left out.
template <typename... Numbers>
void parse_layout(const std::string& text, int32_t& order, Numbers&... numbers) {
  const char* next = text.data();
  const char* end = next + text.size();
  const auto read = [&](auto& number) {
    const auto [stop, error] = std::from_chars(next, end, number);
    next = stop == end ? end : stop + 1;
    return error == std::errc{};
  };
  if (!(read(numbers) && ...) || (next != end && !read(order)) || next != end) {
    fail("ValueError", "the weight's shape, bits and groups must be whole numbers, got ", text);
  }
}

bitroof_transform describe_steps(const Tensor& gather, const Tensor& column_scale, int32_t rotation,
                                 int64_t block, Device device) {
  return {describe_vector("gather", gather, kIndices, device),
          describe_vector("column_scale", column_scale, kFactors, device), rotation, block};
}

int64_t count_rows(Sizes leading) {
  return std::accumulate(leading.begin(), leading.end(), int64_t{1}, std::multiplies{});
}

// Nothing if no one stride steps through the rows.
std::optional<bitroof_matrix> describe_rows(const char* name, const Tensor& tensor,
                                            const Types& types, Device device) {
  check_placement(name, tensor, device);
  const Sizes sizes = tensor.sizes();
  const Sizes strides = tensor.strides();
  if (sizes.empty()) fail("ValueError", name, " must have at least one dimension, got a scalar");
  bitroof_matrix matrix{tensor.data(),
                        checked_dtype(name, tensor.dtype(), types),
                        count_rows(tensor.leading_sizes()),
                        sizes.back(),
                        sizes.back(),
                        1};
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

bitroof_matrix describe_or_copy(const char* name, Tensor& tensor, const Types& types,
                                Device device) {
  if (const auto rows = describe_rows(name, tensor, types, device)) return *rows;
  tensor = tensor.contiguous_copy();
  return describe_rows(name, tensor, types, device).value_or(bitroof_matrix{});
}

}  // namespace

bitroof_weight describe_weight(const WeightArguments& weight) {
  bitroof_weight w{};
  w.size = sizeof(w);
  Groups fine;
  Groups coarse;
  int32_t rotation = 0;
  int64_t block = 0;
  parse_layout(weight.layout, w.layout, w.n, w.k, w.bits, w.code_type, fine.rows, fine.cols,
               w.shift_is_zero_point, coarse.rows, coarse.cols, rotation, block);
  const bool in_rows = w.layout == BITROOF_LAYOUT_ROWS;
  (in_rows ? describe_codes : describe_dense_codes)(weight.codes, w);
  const Device device = weight.codes.device();
  w.table = describe_vector("centroids", weight.table, kCentroids, device);
  w.scale = describe_grid("scale", weight.scale, fine, device);
  w.shift = describe_grid(w.shift_is_zero_point != 0 ? "zero_point" : "shift", weight.shift, fine,
                          device);
  if (!in_rows) {
    transpose(w.scale.values);
    transpose(w.shift.values);
  }
  if (is_one_number(w.shift)) {
    const bitroof_matrix& one = w.shift.values;
    w.shift.values = {one.data, one.dtype, w.scale.values.rows, w.scale.values.cols, 0, 0};
  }
  w.coarse_scale = describe_coarse("coarse_scale", weight.coarse_scale, coarse, device);
  w.coarse_shift = describe_coarse("coarse_shift", weight.coarse_shift, coarse, device);
  w.transform = describe_steps(weight.gather, weight.column_scale, rotation, block, device);
  return w;
}

bitroof_transform describe_transform(const TransformArguments& transform, Device device) {
  return describe_steps(transform.gather, transform.column_scale, transform.rotation,
                        transform.block, device);
}

bitroof_vector describe_bias(const Tensor& bias, Device device) {
  return describe_vector("bias", bias, kFloats, device);
}

bitroof_matrix describe_input(Tensor& x, Device device, const char* name) {
  return describe_or_copy(name, x, kFloats, device);
}

bitroof_matrix describe_row_codes(Tensor& codes, Device device) {
  return describe_or_copy("quantized x", codes, kRowCodes, device);
}

bitroof_vector describe_row_scales(Tensor& scales, Sizes leading, Device device) {
  const bitroof_matrix column = describe_or_copy("x_scale", scales, kFloat32, device);
  if (column.cols != 1 || !std::ranges::equal(scales.leading_sizes(), leading)) {
    fail("ValueError", "x_scale must have x's leading dimensions ", to_string(leading),
         " and one column, got shape ", to_string(scales.sizes()));
  }
  return {present_data("x_scale", scales), column.dtype, column.rows, column.row_stride};
}

void describe_levels(const Tensor& boundaries, const Tensor& levels, Device device,
                     bitroof_quantize_args& args) {
  check_placement("boundaries", boundaries, device);
  check_placement("levels", levels, device);
  args.boundaries = describe_vector("boundaries", boundaries, kFloat32, device);
  args.levels = describe_vector("levels", levels, kInt8, device);
  const auto count = static_cast<uint64_t>(args.levels.length);
  args.activations = std::countr_zero(count);  // ORBITb has the value b
  if (!std::has_single_bit(count) || args.activations < BITROOF_ACTIVATIONS_ORBIT2 ||
      args.activations > BITROOF_ACTIVATIONS_ORBIT8) {
    fail("ValueError", "levels must have 4, 8, ... or 256 values, got ", count);
  }
}

bitroof_matrix describe_result(Sizes leading, int64_t cols, int32_t dtype) {
  return {nullptr, checked_dtype("out_dtype", dtype, kFloats), count_rows(leading), cols, cols, 1};
}

bitroof_matrix describe_out(const Tensor& out, Sizes leading, Device device) {
  std::optional<bitroof_matrix> matrix = describe_rows("out", out, kFloats, device);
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
