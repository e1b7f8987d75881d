// From a layer's arrays to its format. Every size is checked here, so that unpacking need check none.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <set>
#include <vector>

#include "base/error.h"
#include "base/sizes.h"
#include "io/packed/layer.h"
#include "quant/recode.h"

namespace bitmill::packed {
namespace {

template <class T>
T element(const StoredTensor& array, int64_t index) {
  T value;
  std::memcpy(&value, array.matrix.streams[0] + index * sizeof(T), sizeof(T));
  return value;
}

int64_t count_of(const StoredTensor& array) { return array.matrix.rows * array.matrix.cols; }

class Describer {
 public:
  Describer(const Arrays& arrays, const Scheme& scheme) : arrays_(arrays), scheme_(scheme) {}

  Layer describe() {
    const char* name = arrays_("qweight") != nullptr         ? "qweight"
                       : arrays_("weight_packed") != nullptr ? "weight_packed"
                                                             : "weight";
    const StoredTensor& codes = array(name);
    is_stack_ = codes.shape.size() == 3 && codes.type == "F8_E4M3";
    require((codes.shape.size() == 2 || is_stack_) && count_of(codes) > 0, codes);
    layer_.experts = is_stack_ ? codes.shape[0] : 1;
    layer_.matrix = codes.matrix;
    if (arrays_("qweight") != nullptr) {
      describe_qweight(codes);
    } else if (codes.type == "I32") {
      describe_words(codes);
    } else if (codes.type == "U8") {
      describe_fp4();
    } else if (codes.type == "I8") {
      describe_int8();
    } else {
      require(codes.type == "F8_E4M3", codes);
      describe_fp8();
    }
    return layer_;
  }

 private:
  [[nodiscard]] const StoredTensor& array(const char* name) const {
    if (const StoredTensor* found = arrays_(name)) return *found;
    fail(ErrorKind::bad_file, "is quantized, but its {} is missing", name);
  }

  static void require(bool fits, const StoredTensor& array) {
    if (fits) return;
    fail(ErrorKind::bad_file, "is quantized, but its {} is {} {}, which does not fit the layer",
         array.name.substr(array.name.rfind('.') + 1), array.type, array.shape_text());
  }

  [[nodiscard]] int64_t rows() const { return layer_.matrix.rows; }
  [[nodiscard]] int64_t cols() const { return layer_.matrix.cols; }

  void describe_qweight(const StoredTensor& codes) {
    if (scheme_.qweight == Qweight::unknown) {
      fail(ErrorKind::bad_file, "is a qweight, but config.json has no quantization_config that says GPTQ or AWQ");
    }
    const bool is_awq = scheme_.qweight == Qweight::awq;
    const StoredTensor& scales = array("scales");
    const StoredTensor& zeros = array("qzeros");
    const int64_t groups = scales.matrix.rows;
    require(codes.type == "I32", codes);
    layer_.matrix.rows = codes.matrix.cols * (is_awq ? 8 : 1);
    require(scales.matrix.format != nullptr && scales.shape.size() == 2 && scales.matrix.cols == rows() && groups > 0,
            scales);
    const int64_t bits = zeros.matrix.cols * 32 / rows();
    require(zeros.type == "I32" && zeros.matrix.rows == groups && bits * rows() == zeros.matrix.cols * 32, zeros);
    require(bits == 4 || (!is_awq && (bits == 2 || bits == 3 || bits == 8)), zeros);
    require(is_awq || codes.matrix.rows % bits == 0, codes);
    layer_.matrix.cols = is_awq ? codes.matrix.rows : codes.matrix.rows * 32 / bits;
    layer_.codes = is_awq ? Codes::awq : Codes::gptq;
    layer_.scales = {
        scales.matrix.streams[0], scales.matrix.format->code.encoding, 1, group_width(scales, groups), 1, rows()};
    layer_.zeros = {zeros.matrix.streams[0], 1, zeros.matrix.cols, scheme_.qweight == Qweight::gptq_zero_less_one};
    read_column_order("g_idx");
    choose_integers(bits, /*has_zero_points=*/true);
    if (is_symmetric(zeros, bits)) {
      layer_.zeros = {};
      choose_integers(bits, /*has_zero_points=*/false);
    }
  }

  /// By the data, since a config's `sym` may be overridden for single layers. 32 zeros fill `bits` words.
  [[nodiscard]] bool is_symmetric(const StoredTensor& zeros, int64_t bits) const {
    for (int64_t row = 0; row < std::min<int64_t>(rows(), 32); ++row) {
      if (zero_of(layer_, row, 0) != 1 << (bits - 1)) return false;
    }
    const int64_t period = 4 * std::min(bits, zeros.matrix.cols);
    return std::memcmp(zeros.matrix.streams[0], zeros.matrix.streams[0] + period, zeros.bytes - period) == 0;
  }

  /// compressed-tensors' integers, which hold each value plus the middle code.
  void describe_words(const StoredTensor& codes) {
    const StoredTensor& scales = array("weight_scale");
    const int64_t width = arrays_("weight_shape") != nullptr ? stated_width(codes) : implied_width(codes, scales);
    require(width > 0 && codes.matrix.cols * 32 % width == 0, codes);
    const int64_t bits = codes.matrix.cols * 32 / width;
    layer_.matrix.cols = width;
    layer_.codes = Codes::rows;
    read_scales(scales);
    read_column_order("weight_g_idx");
    const StoredTensor* zeros = arrays_("weight_zero_point");
    choose_integers(bits, zeros != nullptr);
    if (zeros == nullptr) return;
    const int64_t groups = ceil_div(cols(), layer_.scales.cols);
    require(zeros->type == "I32" && zeros->shape == std::vector{ceil_div(rows() * bits, int64_t{32}), groups}, *zeros);
    layer_.zeros = {zeros->matrix.streams[0], groups, 1};
  }

  [[nodiscard]] int64_t stated_width(const StoredTensor& codes) const {
    const StoredTensor& shape = array("weight_shape");
    require((shape.type == "I64" || shape.type == "I32") && count_of(shape) == 2, shape);
    const auto size = [&](int axis) {
      return shape.type == "I64" ? element<int64_t>(shape, axis) : element<int32_t>(shape, axis);
    };
    require(size(0) == rows(), codes);
    return size(1);
  }

  /// By the config's only kind of group that gives this many scales.
  [[nodiscard]] int64_t implied_width(const StoredTensor& codes, const StoredTensor& scales) const {
    std::set<int64_t> widths;
    for (const auto& [bits, size] : scheme_.groupings) {
      const int64_t width = bits > 0 ? codes.matrix.cols * 32 / bits : 0;
      if (width > 0 && (size > 0 ? ceil_div(width, size) : 1) == scales.matrix.cols) widths.insert(width);
    }
    if (widths.size() == 1) return *widths.begin();
    fail(ErrorKind::bad_file, "has no weight_shape, and config_groups does not tell its bits");
  }

  void describe_int8() {
    layer_.codes = Codes::int8;
    read_scales(array("weight_scale"));
    refuse_zeros();
    read_column_order("weight_g_idx");
    choose_integers(8, /*has_zero_points=*/false);
  }

  void describe_fp4() {
    const StoredTensor& scales = array("weight_scale");
    layer_.matrix.cols *= 2;
    view_as(scales.type == "F8_E4M3" ? "mlx-nvfp4" : "mlx-mxfp4", scales);
    if (scales.type != "F8_E4M3") return;
    const bool divides = arrays_("weight_packed") != nullptr;  // compressed-tensors; ModelOpt's multiplies
    const StoredTensor& global = array(divides ? "weight_global_scale" : "weight_scale_2");
    require(global.matrix.format != nullptr && count_of(global) == 1, global);
    const float value = global.to_floats()[0];
    layer_.matrix.scale = divides ? 1 / value : value;
    if (!std::isfinite(layer_.matrix.scale) || layer_.matrix.scale <= 0)
      fail(ErrorKind::bad_file, "has the global scale {}", value);
  }

  void describe_fp8() {
    const StoredTensor& scales = array(arrays_("weight_scale_inv") != nullptr ? "weight_scale_inv" : "weight_scale");
    refuse_zeros();
    if (is_exponents(scales) && scales.matrix.rows == rows() && scales.matrix.cols * 32 == cols()) {
      return view_as("mlx-mxfp8", scales);
    }
    layer_.codes = Codes::rows;
    read_scales(scales);
    choose(
        [&](const Format& format) {
          return format.code.encoding == Encoding::e4m3 && format.scale.encoding == Encoding::f32 &&
                 (scheme_.e4m3_activations || !format.e4m3_activations);
        },
        "FP8");
  }

  static bool is_exponents(const StoredTensor& scales) { return scales.type == "U8" || scales.type == "F8_E8M0"; }

  void view_as(const char* name, const StoredTensor& scales) {
    const Format* format = find_format(name);
    const bool right_type = format->scale.encoding == Encoding::e4m3 || is_exponents(scales);
    require(right_type && scales.matrix.rows == rows() && scales.matrix.cols * format->group == cols(), scales);
    layer_.matrix.format = format;
    layer_.matrix.streams[1] = scales.matrix.streams[0];
  }

  void refuse_zeros() const {
    const StoredTensor* zeros = arrays_("weight_zero_point");
    if (zeros == nullptr || std::all_of(zeros->matrix.streams[0], zeros->matrix.streams[0] + zeros->bytes,
                                        [](std::byte byte) { return byte == std::byte{0}; })) {
      return;
    }
    fail(ErrorKind::unsupported, "has 8-bit weights with a weight_zero_point, which is not supported");
  }

  /// One for the matrix, one for each group of a row, or one for each block. A stack has them for each expert.
  void read_scales(const StoredTensor& scales) {
    const bool by_expert = is_stack_ && count_of(scales) > 1;
    require((scales.matrix.format != nullptr || is_exponents(scales)) && count_of(scales) > 0, scales);
    require(!by_expert || scales.shape[0] == layer_.experts, scales);
    std::vector shape(scales.shape.begin() + (by_expert ? 1 : 0), scales.shape.end());
    if (shape.size() == 4 && shape[1] == 1 && shape[3] == 1) shape = {shape[0], shape[2]};  // ModelOpt's blocks
    require(shape.size() <= 2 || count_of(scales) == 1, scales);
    const int64_t count = count_of(scales) / (by_expert ? layer_.experts : 1);
    const int64_t height = rows() / layer_.experts;
    const int64_t down = shape.empty() ? 1 : shape[0];
    const int64_t across = count / down;
    layer_.scales = {.data = scales.matrix.streams[0],
                     .encoding = is_exponents(scales) ? Encoding::e8m0 : scales.matrix.format->code.encoding,
                     .rows = scheme_.block_rows,
                     .cols = scheme_.block_cols,
                     .row_stride = across,
                     .col_stride = 1,
                     .expert_stride = by_expert ? count : 0};
    const bool by_row = down == height || count == 1;
    if (!by_row && down == ceil_div(height, scheme_.block_rows) && across == ceil_div(cols(), scheme_.block_cols))
      return;
    const bool gate_and_up = is_stack_ && count == 2 && down == 2 && height % 2 == 0;  // one scale for each
    require(by_row || gate_and_up, scales);
    layer_.scales.rows = height / down;
    layer_.scales.cols = group_width(scales, across);
  }

  [[nodiscard]] int64_t group_width(const StoredTensor& scales, int64_t groups) const {
    std::set<int64_t> stated;
    for (const auto& [bits, size] : scheme_.groupings) {
      if (size > 0 && size < cols() && ceil_div(cols(), size) == groups) stated.insert(size);
    }
    if (stated.size() == 1) return *stated.begin();
    require(cols() % groups == 0, scales);
    return cols() / groups;
  }

  /// With `desc_act`, a group's columns lie anywhere. Sorting them by group makes an ordinary matrix of them.
  void read_column_order(const char* name) {
    const bool is_needed = scheme_.reorders_columns && layer_.scales.cols < cols();
    const StoredTensor* group_of = is_needed ? &array(name) : arrays_(name);
    if (group_of == nullptr) return;
    require(group_of->type == "I32" && count_of(*group_of) == cols(), *group_of);
    const int64_t width = layer_.scales.cols;
    const int64_t groups = ceil_div(cols(), width);
    for (int64_t k = 0; k < cols(); ++k) {
      if (const auto group = element<int32_t>(*group_of, k); group < 0 || group >= groups) {
        fail(ErrorKind::bad_file, "has a {} of {} for column {}, but only {} groups", name, group, k, groups);
      }
    }
    std::vector<int32_t> order(cols());
    std::vector<int64_t> taken(groups);
    for (int64_t k = 0; k < cols(); ++k) {
      const auto group = element<int32_t>(*group_of, k);
      const int64_t room = std::min(width, cols() - group * width);
      if (taken[group] == room)
        fail(ErrorKind::bad_file, "has a {} with more than {} columns in group {}", name, room, group);
      order[group * width + taken[group]++] = static_cast<int32_t>(k);
    }
    if (std::ranges::is_sorted(order)) return;
    layer_.column_order = std::make_shared<const std::vector<int32_t>>(std::move(order));
    layer_.matrix.column_order = layer_.column_order->data();
  }

  void choose_integers(int64_t bits, bool has_zero_points) {
    choose(
        [&](const Format& format) {
          return is_integers(format) && format.has_zero_points == has_zero_points && format.code.bits() == bits &&
                 format.scale.encoding == layer_.scales.encoding;
        },
        fmt::format("{}-bit", bits));
  }

  /// The widest group that lies within one of the file's. A wider one of the file's is repeated.
  void choose(const std::function<bool(const Format&)>& suits, std::string_view kind) {
    const Format* best = nullptr;
    for (const Format& format : all_formats()) {
      const bool fits = cols() % format.block == 0 && layer_.scales.cols % format.group == 0;
      if (fits && suits(format) && (best == nullptr || format.group > best->group)) best = &format;
    }
    if (best == nullptr) {
      fail(ErrorKind::unsupported, "has {} weights in rows of {} and groups of {}, which is not supported", kind,
           cols(), layer_.scales.cols);
    }
    layer_.matrix.format = best;
  }

  const Arrays& arrays_;
  const Scheme& scheme_;
  Layer layer_;
  bool is_stack_ = false;
};

}  // namespace

Layer describe_layer(const Arrays& arrays, const Scheme& scheme) { return Describer(arrays, scheme).describe(); }

}  // namespace bitmill::packed
