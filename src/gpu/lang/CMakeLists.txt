bitmill_layer(lang USES ir COLD)
