// Devices, weights and ops in C.
#include "bitmill/ops.h"

#include "api/c/boundary.h"
#include "base/error.h"
#include "quant/format.h"

using namespace bitmill;
using c::create;
using c::guarded;
using c::read_options;
using c::required;

struct bitmill_context {
  Context value;
  std::string device = value.device();
};

struct bitmill_buffer {
  std::shared_ptr<void> value;
};

struct bitmill_file {
  WeightFile value;
  std::vector<std::string> names = value.names();
};

struct bitmill_weight {
  Weight value;
};

struct bitmill_cache {
  PagedCache value;
};

namespace {

static_assert(BITMILL_F16 == static_cast<int>(DType::f16) && BITMILL_I32 == static_cast<int>(DType::i32));
static_assert(BITMILL_GELU_ERF == static_cast<int>(Activation::gelu_erf) &&
              BITMILL_SOFTPLUS == static_cast<int>(Activation::softplus));
static_assert(BITMILL_GATE_UP == static_cast<int>(Join::gate_up));
static_assert(BITMILL_TOKENS_PER_PAGE == PagedCache::kTokensPerPage);

const Context& cpp(const bitmill_context* context) { return required(context, "the context")->value; }
const Weight& cpp(const bitmill_weight* weight) { return required(weight, "the weight")->value; }

Tensor cpp(const bitmill_tensor& t) {
  return {t.data, static_cast<DType>(t.dtype), t.rows, t.cols, t.stride == 0 ? t.cols : t.stride};
}

WeightData cpp(const bitmill_weight_data* given) {
  const auto d = read_options(required(given, "the weight data"), BITMILL_WEIGHT_DATA_INIT);
  const auto array = [](const void* data, size_t bytes) {
    return std::span(static_cast<const std::byte*>(data), bytes);
  };
  return {.format = required(d.format, "the format"),
          .experts = d.experts,
          .rows = d.rows,
          .cols = d.cols,
          .codes = array(d.codes, d.codes_bytes),
          .scales = array(d.scales, d.scales_bytes),
          .biases = array(d.biases, d.biases_bytes),
          .tensor_scale = static_cast<float>(d.tensor_scale),
          .column_order = {d.column_order, d.column_order != nullptr && d.cols > 0 ? static_cast<size_t>(d.cols) : 0}};
}

NormOptions cpp(const bitmill_norm_options* given) {
  const auto o = read_options(given, BITMILL_NORM_OPTIONS_INIT);
  return {cpp(o.weight), cpp(o.bias), static_cast<float>(o.eps), cpp(o.addend), cpp(o.addend_scale), cpp(o.sum)};
}

AttentionOptions cpp(const bitmill_attention_options* given) {
  const auto o = read_options(given, BITMILL_ATTENTION_OPTIONS_INIT);
  AttentionOptions options{.causal = o.causal != 0, .window = o.window, .soft_cap = o.soft_cap};
  if (o.scale != 0) options.scale = static_cast<float>(o.scale);
  return options;
}

}  // namespace

bitmill_status bitmill_context_create(const char* device, int32_t threads, bitmill_context** context) {
  return create(context, [&] { return bitmill_context{Context(required(device, "the device"), threads)}; });
}

bitmill_status bitmill_context_on_stream(const bitmill_context* context, void* stream, bitmill_context** bound) {
  return create(bound, [&] { return bitmill_context{cpp(context).on_stream(stream)}; });
}

void bitmill_context_free(bitmill_context* context) { delete context; }

const char* bitmill_context_device(const bitmill_context* context) {
  return context == nullptr ? nullptr : context->device.c_str();
}

bitmill_status bitmill_buffer_create(const bitmill_context* context, int64_t bytes, bitmill_buffer** buffer) {
  return create(buffer, [&] { return bitmill_buffer{cpp(context).allocate(bytes)}; });
}

void bitmill_buffer_free(bitmill_buffer* buffer) { delete buffer; }

void* bitmill_buffer_data(const bitmill_buffer* buffer) { return buffer == nullptr ? nullptr : buffer->value.get(); }

bitmill_status bitmill_upload(const bitmill_context* context, void* to, const void* from, int64_t bytes) {
  return guarded([&] { cpp(context).upload(to, from, bytes); });
}

bitmill_status bitmill_download(const bitmill_context* context, void* to, const void* from, int64_t bytes) {
  return guarded([&] { cpp(context).download(to, from, bytes); });
}

bitmill_status bitmill_synchronize(const bitmill_context* context) {
  return guarded([&] { cpp(context).synchronize(); });
}

bitmill_status bitmill_file_open(const char* path, bitmill_file** file) {
  return create(file, [&] { return bitmill_file{WeightFile(required(path, "the path"))}; });
}

void bitmill_file_free(bitmill_file* file) { delete file; }

const char* bitmill_file_name(const bitmill_file* file, size_t index) {
  return file == nullptr || index >= file->names.size() ? nullptr : file->names[index].c_str();
}

bitmill_status bitmill_file_weight(const bitmill_file* file, const char* name, bitmill_weight_data* data) {
  return guarded([&] {
    c::check_struct_size(required(data, "the weight data")->size, sizeof *data);
    const WeightData d = required(file, "the file")->value[required(name, "the name")];
    if (!d.column_order.empty() && data->size <= offsetof(bitmill_weight_data, column_order)) {
      fail(ErrorKind::unsupported, "tensor {} has a column_order, which this program's bitmill.h lacks", name);
    }
    const bitmill_weight_data filled{.size = data->size,
                                     .format = find_format(d.format)->name.c_str(),
                                     .experts = d.experts,
                                     .rows = d.rows,
                                     .cols = d.cols,
                                     .codes = d.codes.data(),
                                     .scales = d.scales.data(),
                                     .biases = d.biases.data(),
                                     .codes_bytes = d.codes.size(),
                                     .scales_bytes = d.scales.size(),
                                     .biases_bytes = d.biases.size(),
                                     .tensor_scale = d.tensor_scale,
                                     .column_order = d.column_order.data()};
    std::memcpy(data, &filled, filled.size);
  });
}

bitmill_status bitmill_weight_prepare(const bitmill_context* context, const bitmill_weight_data* data,
                                      bitmill_weight** weight) {
  return create(weight, [&] { return bitmill_weight{Weight::prepare(cpp(context), cpp(data))}; });
}

bitmill_status bitmill_weight_prepare_joined(const bitmill_context* context, const bitmill_weight_data* const* parts,
                                             size_t count, int32_t join, bitmill_weight** weight) {
  return create(weight, [&] {
    std::vector<WeightData> all;
    for (const bitmill_weight_data* part : std::span(required(parts, "the parts"), count)) all.push_back(cpp(part));
    return bitmill_weight{Weight::prepare(cpp(context), all, static_cast<Join>(join))};
  });
}

bitmill_status bitmill_weight_in_place(const bitmill_context* context, const bitmill_weight_data* data,
                                       bitmill_weight** weight) {
  return create(weight, [&] { return bitmill_weight{Weight::in_place(cpp(context), cpp(data))}; });
}

bitmill_status bitmill_weight_expert(const bitmill_weight* stack, int64_t index, bitmill_weight** weight) {
  return create(weight, [&] { return bitmill_weight{cpp(stack).expert(index)}; });
}

void bitmill_weight_free(bitmill_weight* weight) { delete weight; }

bitmill_status bitmill_weight_shape(const bitmill_weight* weight, int64_t shape[3]) {
  return guarded([&] {
    required(shape, "the shape")[0] = cpp(weight).experts();
    shape[1] = cpp(weight).rows();
    shape[2] = cpp(weight).cols();
  });
}

bitmill_status bitmill_matmul(const bitmill_context* context, bitmill_tensor x, const bitmill_weight* w,
                              bitmill_tensor y, const bitmill_matmul_options* options) {
  return guarded([&] {
    const auto o = read_options(options, BITMILL_MATMUL_OPTIONS_INIT);
    matmul(cpp(context), cpp(x), cpp(w), cpp(y),
           {cpp(o.norm_weight), static_cast<float>(o.norm_eps), cpp(o.bias), static_cast<Activation>(o.activation),
            o.accumulate != 0, cpp(o.expert_ids), cpp(o.expert_mix)});
  });
}

bitmill_status bitmill_route(const bitmill_context* context, bitmill_tensor logits, bitmill_tensor ids,
                             bitmill_tensor mix, const bitmill_route_options* options) {
  return guarded([&] {
    const auto o = read_options(options, BITMILL_ROUTE_OPTIONS_INIT);
    route(cpp(context), cpp(logits), cpp(ids), cpp(mix), {o.sigmoid != 0, o.renormalize != 0});
  });
}

bitmill_status bitmill_embed(const bitmill_context* context, const bitmill_weight* table, bitmill_tensor ids,
                             bitmill_tensor y, float scale) {
  return guarded([&] { embed(cpp(context), cpp(table), cpp(ids), cpp(y), scale); });
}

bitmill_status bitmill_dequantize(const bitmill_context* context, const bitmill_weight* w, bitmill_tensor y) {
  return guarded([&] { dequantize(cpp(context), cpp(w), cpp(y)); });
}

bitmill_status bitmill_elementwise(const bitmill_context* context, bitmill_tensor x, bitmill_tensor y,
                                   const bitmill_elementwise_options* options) {
  return guarded([&] {
    const auto o = read_options(options, BITMILL_ELEMENTWISE_OPTIONS_INIT);
    elementwise(cpp(context), cpp(x), cpp(y),
                {static_cast<Activation>(o.activation), o.scale, cpp(o.times), cpp(o.plus)});
  });
}

bitmill_status bitmill_rms_norm(const bitmill_context* context, bitmill_tensor x, bitmill_tensor y,
                                const bitmill_norm_options* options) {
  return guarded([&] { rms_norm(cpp(context), cpp(x), cpp(y), cpp(options)); });
}

bitmill_status bitmill_layer_norm(const bitmill_context* context, bitmill_tensor x, bitmill_tensor y,
                                  const bitmill_norm_options* options) {
  return guarded([&] { layer_norm(cpp(context), cpp(x), cpp(y), cpp(options)); });
}

bitmill_status bitmill_softmax(const bitmill_context* context, bitmill_tensor x, bitmill_tensor y) {
  return guarded([&] { softmax(cpp(context), cpp(x), cpp(y)); });
}

bitmill_status bitmill_argmax(const bitmill_context* context, bitmill_tensor x, bitmill_tensor indices) {
  return guarded([&] { argmax(cpp(context), cpp(x), cpp(indices)); });
}

bitmill_status bitmill_rope(const bitmill_context* context, bitmill_tensor x, bitmill_tensor y,
                            bitmill_tensor positions, bitmill_tensor frequencies, int64_t head_dim,
                            const bitmill_rope_options* options) {
  return guarded([&] {
    const auto o = read_options(options, BITMILL_ROPE_OPTIONS_INIT);
    rope(cpp(context), cpp(x), cpp(y), cpp(positions), cpp(frequencies), head_dim, {o.adjacent != 0, o.magnitude});
  });
}

bitmill_status bitmill_attention(const bitmill_context* context, bitmill_tensor q, bitmill_tensor k, bitmill_tensor v,
                                 bitmill_tensor y, int64_t head_dim, const bitmill_attention_options* options) {
  return guarded([&] { attention(cpp(context), cpp(q), cpp(k), cpp(v), cpp(y), head_dim, cpp(options)); });
}

bitmill_status bitmill_cache_create(const bitmill_context* context, int64_t pages, int64_t kv_heads, int64_t head_dim,
                                    const bitmill_cache_options* options, bitmill_cache** cache) {
  return create(cache, [&] {
    const auto o = read_options(options, BITMILL_CACHE_OPTIONS_INIT);
    return bitmill_cache{PagedCache(cpp(context), pages, kv_heads, head_dim, {o.int8 != 0})};
  });
}

void bitmill_cache_free(bitmill_cache* cache) { delete cache; }

bitmill_status bitmill_paged_attention(const bitmill_context* context, bitmill_tensor q, bitmill_tensor k,
                                       bitmill_tensor v, bitmill_tensor y, const bitmill_cache* cache,
                                       const bitmill_paged_batch* batch, const bitmill_attention_options* options) {
  return guarded([&] {
    const bitmill_paged_batch& b = *required(batch, "the batch");
    paged_attention(cpp(context), cpp(q), cpp(k), cpp(v), cpp(y), required(cache, "the cache")->value,
                    {cpp(b.positions), cpp(b.starts), cpp(b.page_table)}, cpp(options));
  });
}
