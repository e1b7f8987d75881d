bitmill_layer(api USES ref cpu COLD)
