bitmill_layer(checker USES ir)
# Lets the loops over lanes vectorise; no result changes.
set_source_files_properties(arithmetic.cpp matrix.cpp PROPERTIES
  COMPILE_OPTIONS "-fno-trapping-math;-fno-math-errno;-ffp-contract=off" SKIP_PRECOMPILE_HEADERS ON)
