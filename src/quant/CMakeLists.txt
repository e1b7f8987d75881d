bitmill_layer(quant USES base)
