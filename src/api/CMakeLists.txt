bitmill_layer(api USES engine ref cpu sim COLD)
