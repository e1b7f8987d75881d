bitmill_layer(placement USES engine COLD)
