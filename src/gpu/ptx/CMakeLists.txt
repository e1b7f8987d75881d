bitmill_layer(ptx USES ir COLD)
