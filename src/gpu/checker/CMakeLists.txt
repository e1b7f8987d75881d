bitmill_layer(checker USES ir)
# Lets the loops over lanes vectorise; no result changes.
target_compile_options(bitmill_checker PRIVATE -fno-trapping-math -fno-math-errno -ffp-contract=off)
