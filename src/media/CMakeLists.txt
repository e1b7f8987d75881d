# Only the headers of the decoding libraries: each library is opened when a file needs it.
bitmill_layer(media USES base)

foreach(header turbojpeg.h png.h webp/decode.h sndfile.h soxr.h zlib.h kissfft/kissfft.hh)
  string(MAKE_C_IDENTIFIER ${header} name)
  find_path(${name}_INCLUDE_DIR ${header} REQUIRED)
  target_include_directories(bitmill_media SYSTEM PRIVATE ${${name}_INCLUDE_DIR})
endforeach()
