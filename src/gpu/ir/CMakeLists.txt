bitmill_layer(ir USES base COLD)
