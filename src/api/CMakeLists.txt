bitmill_layer(api USES ref COLD)
