// Which format `--quantize` means, for a given row length.
#include <string>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "quant/encode.h"
#include "quant/encoder.h"

namespace bitmill {
namespace {

/// The stand-ins for formats with blocks of 256. Each has a little more precision than the one it replaces.
constexpr std::pair<std::string_view, std::string_view> kSmallerBlocks[] = {
    {"Q2_K", "IQ4_NL"}, {"Q3_K", "IQ4_NL"}, {"IQ3_S", "IQ4_NL"}, {"IQ4_XS", "IQ4_NL"},
    {"Q4_K", "Q5_0"},   {"Q5_K", "Q5_1"},   {"Q6_K", "Q8_0"},
};

const Format* with_smaller_blocks(const Format& format) {
  for (const auto& [name, stand_in] : kSmallerBlocks) {
    if (format.name == name) return find_format(stand_in);
  }
  if (format.min.stream == 0) return nullptr;
  return find_mlx_affine_format(format.code.bits(), format.group / 2, format.scale.encoding);
}

}  // namespace

void require_writable(const Format& format) {
  if (!format.read_only) return;
  fail(ErrorKind::invalid_argument, "bitmill runs {} weights but cannot make them; quantize to another format",
       format.name);
}

const Format& parse_format(std::string_view name) {
  std::string stem = lowercase(name);
  for (const char* mix : {"_k_s", "_k_m", "_k_l"}) {
    if (stem.ends_with(mix)) stem.resize(stem.size() - 2);
  }
  for (const char* defaults : {"", "-f16", "-g64-f16"}) {
    const Format* format = find_format(stem + defaults);
    if (format == nullptr) continue;
    require_writable(*format);
    return *format;
  }
  std::string names;
  for (const Format& format : all_formats()) {
    if (format.min.stream == 0 && !format.read_only) names += format.name + ", ";
  }
  fail(ErrorKind::invalid_argument,
       "unknown format \"{}\"; use {}or mlx-{{2,3,4,5,6,8}}[-g{{32,64,128}}[-{{f16,bf16,f32}}]]", name, names);
}

const Format* fitting_format(const Format& wanted, int64_t cols) {
  const Format* format = &wanted;
  while (format != nullptr && cols % format->block != 0) format = with_smaller_blocks(*format);
  return format;
}

}  // namespace bitmill
