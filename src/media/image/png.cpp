// Through libpng's full interface, since its simple one applies gamma.
#include <png.h>

#include <array>
#include <csetjmp>
#include <cstdio>
#include <new>

#include "base/error.h"
#include "media/image/codecs.h"
#include "media/shared_library.h"

namespace bitmill::codecs {
namespace {

struct LibPng {
  SharedLibrary library{{"libpng16.so.16", "libpng16.16.dylib"}, "reading a PNG file", "libpng16-16"};
  BITMILL_LIBRARY_FUNCTION(png_create_read_struct);
  BITMILL_LIBRARY_FUNCTION(png_create_info_struct);
  BITMILL_LIBRARY_FUNCTION(png_destroy_read_struct);
  BITMILL_LIBRARY_FUNCTION(png_get_error_ptr);
  BITMILL_LIBRARY_FUNCTION(png_set_read_fn);
  BITMILL_LIBRARY_FUNCTION(png_set_keep_unknown_chunks);
  BITMILL_LIBRARY_FUNCTION(png_read_info);
  BITMILL_LIBRARY_FUNCTION(png_set_expand);
  BITMILL_LIBRARY_FUNCTION(png_set_strip_16);
  BITMILL_LIBRARY_FUNCTION(png_set_gray_to_rgb);
  BITMILL_LIBRARY_FUNCTION(png_set_interlace_handling);
  BITMILL_LIBRARY_FUNCTION(png_read_update_info);
  BITMILL_LIBRARY_FUNCTION(png_get_channels);
  BITMILL_LIBRARY_FUNCTION(png_read_row);
};

const LibPng& lib() {
  static const LibPng functions;
  return functions;
}

/// libpng leaves by `longjmp` when it fails, so whatever has a destructor lives here and not in the frames between.
class PngReader {
 public:
  explicit PngReader(std::string_view file)
      : rest_(file),
        png_(lib().png_create_read_struct(PNG_LIBPNG_VER_STRING, this, give_up, [](png_structp, const char*) {})),
        info_(lib().png_create_info_struct(png_)) {}
  ~PngReader() { lib().png_destroy_read_struct(&png_, &info_, nullptr); }
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;

  bool read(Extent size, Samples& samples) {
    if (info_ == nullptr) throw std::bad_alloc();
    if (setjmp(escape_) != 0) return false;
    read_rows(size, samples);
    return true;
  }

  [[nodiscard]] const char* problem() const { return problem_.data(); }

 private:
  void read_rows(Extent size, Samples& samples) {
    lib().png_set_read_fn(png_, this, take);
    // Text and profiles are compressed, so that skipping them bounds the work.
    lib().png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    lib().png_read_info(png_, info_);
    lib().png_set_expand(png_);
    lib().png_set_strip_16(png_);
    lib().png_set_gray_to_rgb(png_);
    const int passes = lib().png_set_interlace_handling(png_);
    lib().png_read_update_info(png_, info_);
    samples.channels = lib().png_get_channels(png_, info_);
    samples.bytes.resize(size.area() * samples.channels);
    for (int64_t row = 0; row < passes * size.height; ++row) {
      lib().png_read_row(png_, &samples.bytes[row % size.height * size.width * samples.channels], nullptr);
    }
  }

  static PngReader& of(png_structp png) { return *static_cast<PngReader*>(lib().png_get_error_ptr(png)); }

  static void take(png_structp png, png_bytep to, size_t count) {
    std::string_view& rest = of(png).rest_;
    if (count > rest.size()) give_up(png, "it ends too soon");
    rest.remove_prefix(rest.copy(reinterpret_cast<char*>(to), count));
  }

  [[noreturn]] static void give_up(png_structp png, const char* problem) {
    std::snprintf(of(png).problem_.data(), of(png).problem_.size(), "%s", problem);
    std::longjmp(of(png).escape_, 1);
  }

  std::string_view rest_;
  std::array<char, 200> problem_{};
  std::jmp_buf escape_{};
  png_structp png_;
  png_infop info_;
};

}  // namespace

Samples decode_png(std::string_view file, const ImageHeader& header, std::string_view name) {
  Samples samples;
  if (PngReader reader(file); !reader.read(header.stored, samples)) {
    fail(ErrorKind::invalid_argument, "{} cannot be decoded: {}", name, reader.problem());
  }
  return samples;
}

}  // namespace bitmill::codecs
