// Weights: from a file, from the quantizer, and onto a device.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/error.h"
#include "base/mapped_file.h"
#include "python/native/bindings.h"
#include "python/native/borrowed.h"
#include "python/native/unlocked.h"
#include "quant/encode.h"

namespace bitmill::python {
namespace {

using Bytes = nb::ndarray<nb::numpy, const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Order = nb::ndarray<nb::numpy, const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
/// The fields of WeightData, in order.
using Part = std::tuple<std::string, int64_t, int64_t, int64_t, Bytes, Bytes, Bytes, float, std::optional<Order>>;

Part part_of(const WeightData& data, nb::handle owner) {
  const auto view = [&](std::span<const std::byte> bytes) {
    return Bytes(bytes.empty() ? static_cast<const void*>("") : bytes.data(), {bytes.size()}, owner);
  };
  std::optional<Order> order;
  if (!data.column_order.empty()) order = Order(data.column_order.data(), {data.column_order.size()}, owner);
  return {data.format,       data.experts,      data.rows,         data.cols, view(data.codes),
          view(data.scales), view(data.biases), data.tensor_scale, order};
}

Prepared prepare(const std::string& device_name, const std::vector<Part>& parts, bool gate_up) {
  const auto span = [](const Bytes& bytes) { return std::as_bytes(std::span(bytes.data(), bytes.size())); };
  std::vector<WeightData> data;
  for (const auto& [format, experts, rows, cols, codes, scales, biases, scale, order] : parts) {
    data.push_back({format, experts, rows, cols, span(codes), span(scales), span(biases), scale});
    if (order) data.back().column_order = {order->data(), order->size()};
  }
  const OpenDevice& device = device_named(device_name);
  const Unlocked unlocked;
  return {&device, Weight::prepare(device.context, data, gate_up ? Join::gate_up : Join::concatenate)};
}

Part quantize_array(nb::handle array, const std::string& format_name) {
  constexpr auto kInvalid = ErrorKind::invalid_argument;
  const Format& format = parse_format(format_name);
  const Borrowed borrowed("quantize", "the array", array, exchange_of(array), nullptr);
  const Tensor x = borrowed.tensor(Row::last_axis);
  if (borrowed.place() != kOnHost) fail(kInvalid, "quantize: the array is on a GPU; copy it to the host");
  if (x.dtype == DType::i32) fail(kInvalid, "quantize: the array is int32; use float32, float16 or bfloat16");
  if (x.rows == 0 || x.cols == 0) fail(kInvalid, "quantize: the array is empty");
  if (x.stride != x.cols) fail(kInvalid, "quantize: the array has gaps between its rows; pass a contiguous copy");

  const Format* dense = find_format(x.dtype == DType::f32 ? "F32" : x.dtype == DType::f16 ? "F16" : "BF16");
  auto result = std::make_unique<OwnedMatrix>();
  {
    const Unlocked unlocked;
    *result = quantize({dense, x.rows, x.cols, {static_cast<const std::byte*>(x.data)}}, format);
  }
  const Matrix matrix = result->matrix;
  const nb::capsule owner(result.release(), [](void* owned) noexcept { delete static_cast<OwnedMatrix*>(owned); });
  const auto stream = [&](int s) { return std::span(matrix.streams[s], matrix.rows * matrix.row_bytes(s)); };
  return part_of({format.name, 1, x.rows, x.cols, stream(0), stream(1), stream(2), matrix.scale}, owner);
}

}  // namespace

void bind_weights(nb::module_& m) {
  nb::class_<WeightFile>(m, "File")
      .def("__init__",
           [](WeightFile* self, const nb::bytes& path) {
             const std::string name(path.c_str(), path.size());
             const Unlocked unlocked;
             new (self) WeightFile(name);
           })
      .def("names",
           [](const WeightFile& file) {
             nb::list names;
             for (const std::string& name : file.names()) names.append(text_of(name));
             return names;
           })
      .def("part", [](const WeightFile& file, const std::string& name) { return part_of(file[name], nb::find(file)); });

  nb::class_<Prepared>(m, "Prepared")
      .def_prop_ro("device", [](const Prepared& w) { return w.device->name; })
      .def_prop_ro("place", [](const Prepared& w) { return name_of_place(w.device->place); })
      .def("expert", [](const Prepared& w, int64_t index) { return Prepared{w.device, w.weight.expert(index)}; });

  m.def("prepare", prepare);
  m.def("require_intact",
        [](const Bytes& bytes) { MappedFile::require_intact_at(reinterpret_cast<const std::byte*>(bytes.data())); });
  m.def("quantize", quantize_array);
  m.def("device_name", [](const std::string& name) { return device_named(name).name; });
  m.def("fitting_format", [](const std::string& wanted, int64_t cols) {
    const Format* format = fitting_format(parse_format(wanted), cols);
    return format != nullptr ? format->name : std::string();
  });
}

}  // namespace bitmill::python
