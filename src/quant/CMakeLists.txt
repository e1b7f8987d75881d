bitmill_layer(quant USES base)
target_compile_options(bitmill_quant PRIVATE -ffp-contract=off)  # so that every processor encodes alike
