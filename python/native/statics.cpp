// The module's static objects, such as the table of formats, are never destroyed. Python exits without waiting for its
// daemon threads, and one of those may still be in the library.

/// The compiler registers each static destructor with this. Being hidden, it replaces libc's for this module alone.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" __attribute__((visibility("hidden"))) int __cxa_atexit(void (* /*destroy*/)(void*), void* /*object*/,
                                                                  void* /*library*/) noexcept {
  return 0;
}
