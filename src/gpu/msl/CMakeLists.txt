bitmill_layer(msl USES ir COLD)
