bitmill_layer(ops USES quant COLD)
