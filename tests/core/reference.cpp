#include "reference.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <sstream>

namespace bitroof::test {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// Both signs, and magnitudes of about 1/16 to 2, so that no term hides the others.
uint32_t random_bits(int32_t dtype, Random& random) {
  const auto moderate = [&](int exponent_bits, int fraction_bits) {
    const int64_t exponent = (1 << (exponent_bits - 1)) - random.between(1, 5);
    const int64_t sign = random.between(0, 1);
    const int64_t fraction = random.between(0, (1 << fraction_bits) - 1);
    return static_cast<uint32_t>((sign << exponent_bits | exponent) << fraction_bits | fraction);
  };
  switch (dtype) {
    case BITROOF_F32: return moderate(8, 23);
    case BITROOF_F16: return moderate(5, 10);
    case BITROOF_BF16: return moderate(8, 7);
    case BITROOF_E4M3: return moderate(4, 3);
    case BITROOF_E8M0: return static_cast<uint32_t>(random.between(123, 127));
    default: return static_cast<uint32_t>(random.between(0, 255));
  }
}

int64_t groups_in(int64_t size, int64_t group) { return group == 0 ? 1 : (size - 1) / group + 1; }

TestGrid random_grid(const TestWeight& w, int64_t group_rows, int64_t group_cols, Random& random) {
  const int32_t dtype = random.one_in(2) ? random.float_dtype() : random.factor_dtype();
  return {Array::filled(dtype, groups_in(w.n, group_rows), groups_in(w.k, group_cols), random),
          group_rows, group_cols};
}

TestGrid random_coarse_grid(const TestWeight& w, Random& random) {
  const int64_t group_rows = w.scale.group_rows * random.between(0, 2);
  return random_grid(w, group_rows, w.scale.group_cols * random.pick({0, 1, 3, 8}), random);
}

// An entry of the rotation's matrix, straight from its definition.
double rotation_entry(int32_t rotation, int64_t block, int64_t row, int64_t col) {
  if (rotation == BITROOF_ROTATION_HADAMARD) {
    return std::popcount(static_cast<uint64_t>(row & col)) % 2 == 0 ? 1 : -1;
  }
  double entry = 1;
  for (; block > 1; block /= 4, row /= 4, col /= 4) entry *= row % 4 + col % 4 == 3 ? -1 : 1;
  return entry;
}

// Multiplies by the Kronecker product's left factor, then by its right, which is much quicker than
// by the whole matrix.
void rotate(int32_t rotation, int64_t block, std::vector<Bounded>& row) {
  for (int64_t stride = 1; stride < block; stride *= 16) {
    const int64_t size = std::min<int64_t>(16, block / stride);
    std::vector<Bounded> rotated(row.size());
    for (int64_t i = 0; i < std::ssize(row); ++i) {
      const int64_t digit = i / stride % size;
      for (int64_t j = 0; j < size; ++j) {
        const Bounded& term = row[i + (j - digit) * stride];
        rotated[i].value += term.value * rotation_entry(rotation, size, digit, j);
        rotated[i].magnitude += term.magnitude;
      }
    }
    row = rotated;
  }
  const double norm = std::sqrt(static_cast<double>(block));
  for (Bounded& entry : row) entry = {entry.value / norm, entry.magnitude / norm};
}

}  // namespace

double ieee_value(uint32_t bits, int exponent_bits, int fraction_bits) {
  const double sign = (bits >> (exponent_bits + fraction_bits) & 1) != 0 ? -1 : 1;
  const int top = (1 << exponent_bits) - 1;
  const int exponent = static_cast<int>(bits >> fraction_bits) & top;
  const double fraction = std::ldexp(bits & ((1U << fraction_bits) - 1), -fraction_bits);
  if (exponent == top) return fraction == 0 ? sign * std::numeric_limits<double>::infinity() : kNan;
  if (exponent == 0) return sign * std::ldexp(fraction, 1 - top / 2);
  return sign * std::ldexp(1 + fraction, exponent - top / 2);
}

double element_value(int32_t dtype, uint32_t bits) {
  switch (dtype) {
    case BITROOF_F32: return ieee_value(bits, 8, 23);
    case BITROOF_F16: return ieee_value(bits, 5, 10);
    case BITROOF_BF16: return ieee_value(bits, 8, 7);
    case BITROOF_E4M3:
      if (bits % 128 == 127) return kNan;
      // The top exponent holds ordinary numbers.
      return bits % 128 >= 120 ? 2 * ieee_value(bits - 8, 4, 3) : ieee_value(bits, 4, 3);
    case BITROOF_E8M0: return bits == 255 ? kNan : std::ldexp(1, static_cast<int>(bits) - 127);
    case BITROOF_I8: return bits < 128 ? bits : bits - 256.0;
    case BITROOF_I32: return static_cast<int32_t>(bits);
    default: return bits;
  }
}

int element_bytes(int32_t dtype) {
  if (dtype == BITROOF_F16 || dtype == BITROOF_BF16) return 2;
  return dtype == BITROOF_F32 || dtype == BITROOF_I32 ? 4 : 1;
}

double rounding_error(int32_t dtype, double value) {
  if (dtype == BITROOF_F16) return std::max(std::abs(value) * 0x1p-11, 0x1p-25);
  return std::abs(value) * (dtype == BITROOF_BF16 ? 0x1p-8 : 0x1p-24);
}

Array::Array(int32_t dtype, int64_t rows, int64_t cols)
    : view_{nullptr, dtype, rows, cols, cols, 1} {
  allocate(0, false);
}

Array::Array(int32_t dtype, int64_t rows, int64_t cols, Random& random)
    : view_{nullptr, dtype, rows, cols, cols, 1} {
  if (random.one_in(8)) {
    view_.row_stride = 1;
    view_.col_stride = rows + random.between(0, 1);
  } else if (random.one_in(3)) {
    view_.col_stride = random.pick({1, 1, 2});
    view_.row_stride = cols * view_.col_stride + random.between(1, 9);
  }
  const int64_t band = random.pick({0, 0, 1, 3}) * int64_t{element_bytes(dtype)};
  allocate(band, random.one_in(4));
}

Array Array::filled(int32_t dtype, int64_t rows, int64_t cols, Random& random) {
  Array array(dtype, rows, cols, random);
  if (random.one_in(20)) array.view_.row_stride = 0;
  if (random.one_in(40)) array.view_.col_stride = 0;
  array.randomize(random);
  return array;
}

void Array::allocate(int64_t band, bool at_start) {
  const int64_t bytes = offset(view_.rows - 1, view_.cols - 1) + element_bytes(view_.dtype);
  memory_ = std::make_shared<Guarded>(bytes, band, at_start);
  view_.data = memory_->data();
}

int64_t Array::offset(int64_t row, int64_t col) const {
  return (row * view_.row_stride + col * view_.col_stride) * element_bytes(view_.dtype);
}

uint32_t Array::bits(int64_t row, int64_t col) const {
  uint32_t bits = 0;
  std::memcpy(&bits, memory_->data() + offset(row, col), element_bytes(view_.dtype));
  return bits;
}

void Array::set_bits(int64_t row, int64_t col, uint32_t bits) const {
  std::memcpy(memory_->data() + offset(row, col), &bits, element_bytes(view_.dtype));
}

void Array::fill_bits(uint32_t bits) const {
  for (int64_t row = 0; row < view_.rows; ++row) {
    for (int64_t col = 0; col < view_.cols; ++col) set_bits(row, col, bits);
  }
}

void Array::randomize(Random& random) const {
  for (int64_t row = 0; row < view_.rows; ++row) {
    for (int64_t col = 0; col < view_.cols; ++col) {
      set_bits(row, col, random_bits(view_.dtype, random));
    }
  }
}

std::vector<uint32_t> Array::all_bits() const {
  std::vector<uint32_t> all;
  for (int64_t row = 0; row < view_.rows; ++row) {
    for (int64_t col = 0; col < view_.cols; ++col) all.push_back(bits(row, col));
  }
  return all;
}

bool Array::is_intact() const {
  std::vector<uint8_t> gaps(memory_->data(), memory_->data() + memory_->size());
  for (int64_t row = 0; row < view_.rows; ++row) {
    for (int64_t col = 0; col < view_.cols; ++col) {
      std::fill_n(&gaps[offset(row, col)], element_bytes(view_.dtype), Guarded::kFill);
    }
  }
  return memory_->bands_are_intact() &&
         std::ranges::count(gaps, Guarded::kFill) == std::ssize(gaps);
}

TestTransform TestTransform::random(int64_t k, Random& random) {
  TestTransform steps;
  if (random.one_in(2)) {
    steps.gather = Array(BITROOF_I32, 1, k, random);
    for (int64_t i = 0; i < k; ++i) {
      steps.gather.set_bits(0, i, static_cast<uint32_t>(random.between(-2, k + 1)));
    }
  }
  if (random.one_in(2)) steps.column_scale = Array::filled(random.factor_dtype(), 1, k, random);
  steps.rotation = static_cast<int32_t>(random.between(0, 2));
  const int64_t most = std::countr_zero(static_cast<uint64_t>(k));
  const int64_t power = random.one_in(2) ? most : random.between(0, most);
  const bool convrot = steps.rotation == BITROOF_ROTATION_CONVROT;
  steps.block = int64_t{1} << (convrot ? std::min<int64_t>(power / 2 * 2, 10) : power);
  return steps;
}

bitroof_transform TestTransform::describe() const {
  return {gather.vector(), column_scale.vector(), rotation, block};
}

bool TestTransform::is_identity() const {
  return !gather.is_present() && !column_scale.is_present() && rotation == BITROOF_ROTATION_NONE;
}

std::vector<Bounded> TestTransform::apply(const Array& x, int64_t row) const {
  const int64_t k = x.matrix().cols;
  std::vector<Bounded> result;
  for (int64_t col = 0; col < k; ++col) {
    const int64_t source = gather.is_present() ? static_cast<int64_t>(gather.at(0, col)) : col;
    const double value = x.at(row, std::clamp<int64_t>(source, 0, k - 1)) *
                         (column_scale.is_present() ? column_scale.at(0, col) : 1);
    result.push_back({value, std::abs(value)});
  }
  if (rotation != BITROOF_ROTATION_NONE) rotate(rotation, block, result);
  return result;
}

double TestGrid::at(int64_t n, int64_t k, double if_absent) const {
  if (!values.is_present()) return if_absent;
  return values.at(group_rows == 0 ? 0 : n / group_rows, group_cols == 0 ? 0 : k / group_cols);
}

TestWeight::TestWeight(int64_t rows, int64_t cols, int32_t type, int32_t width)
    : n(rows),
      k(cols),
      code_type(type),
      bits(width),
      row_stride_bits(cols * width),
      codes(rows * cols),
      packed(std::make_shared<Guarded>((rows * row_stride_bits + 7) / 8)),
      scale{Array(BITROOF_F32, 1, 1)} {
  std::fill_n(packed->data(), packed->size(), uint8_t{0});
  scale.values.fill_bits(std::bit_cast<uint32_t>(1.0F));
}

TestWeight TestWeight::random(int64_t n, int64_t k, Random& random) {
  const int32_t type =
      random.one_in(5)
          ? random.pick({BITROOF_CODE_E4M3, BITROOF_CODE_E5M2})
          : random.pick({BITROOF_CODE_SIGNED, BITROOF_CODE_UNSIGNED, BITROOF_CODE_TABLE});
  const bool fp8 = type == BITROOF_CODE_E4M3 || type == BITROOF_CODE_E5M2;
  TestWeight w(n, k, type, fp8 ? 8 : random.pick({1, 2, 3, 4, 4, 4, 5, 6, 7, 8, 8}));
  if (!random.one_in(3)) w.row_stride_bits = (w.row_stride_bits + 7) / 8 * 8;
  w.row_stride_bits += random.pick({0, 0, 0, 0, 3, 8, 512});
  const int64_t bytes = ((n - 1) * w.row_stride_bits + k * w.bits + 7) / 8;
  w.packed = std::make_shared<Guarded>(bytes, 0, random.one_in(4));
  for (int64_t i = 0; i < n * k; ++i) {
    do {
      w.set_code(i / k, i % k, static_cast<uint32_t>(random.between(0, (1 << w.bits) - 1)));
    } while (fp8 && !(std::abs(w.code_value(i / k, i % k)) <= 448));
  }
  if (type == BITROOF_CODE_TABLE) {
    const int32_t dtype = random.one_in(4) ? BITROOF_I8 : random.float_dtype();
    w.table = Array::filled(dtype, 1, int64_t{1} << w.bits, random);
  }

  const int64_t group_rows = random.pick({1, 1, 1, 1, 0, 5, 128});
  const int64_t group_cols = random.pick({0, 0, 0, 1, 7, 16, 32, 32, 48, 64, 96, 128, 128, 640});
  w.scale = random_grid(w, group_rows, group_cols, random);
  if (random.one_in(5)) w.coarse_scale = random_coarse_grid(w, random);
  if (random.one_in(2)) {
    w.shift = random_grid(w, group_rows, group_cols, random);
    w.shift_is_zero_point = random.one_in(3);
    if (random.one_in(4)) w.coarse_shift = random_coarse_grid(w, random);
  }
  return w;
}

bitroof_weight TestWeight::describe() const {
  return {.size = sizeof(bitroof_weight),
          .n = n,
          .k = k,
          .codes = packed->data(),
          .code_bytes = packed->size(),
          .row_stride_bits = row_stride_bits,
          .bits = bits,
          .code_type = code_type,
          .table = table.vector(),
          .scale = scale.describe(),
          .shift = shift.describe(),
          .shift_is_zero_point = shift_is_zero_point ? 1 : 0,
          .coarse_scale = coarse_scale.describe(),
          .coarse_shift = coarse_shift.describe(),
          .transform = transform.describe(),
          .layout = BITROOF_LAYOUT_ROWS};
}

std::string TestWeight::summary() const {
  std::ostringstream text;
  text << n << " x " << k << ", code type " << code_type << " of " << bits << " bits, groups of "
       << scale.group_rows << " x " << scale.group_cols
       << (shift.values.is_present() ? ", shifted" : "");
  return text.str();
}

void TestWeight::set_code(int64_t row, int64_t col, uint32_t code) {
  codes[row * k + col] = static_cast<uint8_t>(code);
  for (int i = 0; i < bits; ++i) {
    const int64_t bit = row * row_stride_bits + col * bits + i;
    uint8_t& byte = packed->data()[bit / 8];
    byte = static_cast<uint8_t>((byte & ~(1U << bit % 8)) | (code >> i & 1) << bit % 8);
  }
}

double TestWeight::code_value(int64_t row, int64_t col) const {
  const int code = codes[row * k + col];
  switch (code_type) {
    case BITROOF_CODE_SIGNED: return code < 1 << (bits - 1) ? code : code - (1 << bits);
    case BITROOF_CODE_E4M3: return element_value(BITROOF_E4M3, code);
    case BITROOF_CODE_E5M2: return ieee_value(code, 5, 2);
    case BITROOF_CODE_TABLE: return table.at(0, code);
    default: return code;
  }
}

float TestWeight::table_step() const {
  if (!table.is_present() || table.matrix().dtype == BITROOF_I8) return 0;
  double greatest = 0;
  for (int code = 0; code < 1 << bits; ++code)
    greatest = std::max(greatest, std::abs(table.at(0, code)));
  return static_cast<float>(greatest / 127);
}

Bounded TestWeight::at(int64_t row, int64_t col, double step) const {
  double value = code_value(row, col);
  if (step != 0) value = std::nearbyint(static_cast<float>(value / step)) * step;
  const double factor = scale.at(row, col, 1) * coarse_scale.at(row, col, 1);
  const double offset =
      shift.at(row, col, 0) * coarse_shift.at(row, col, 1) * (shift_is_zero_point ? -factor : 1);
  const double product = factor * value;
  return {product + offset, std::abs(product) + std::abs(offset)};
}

}  // namespace bitroof::test
