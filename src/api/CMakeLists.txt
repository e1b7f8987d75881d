bitmill_layer(api USES engine ref cpu cuda sim COLD)
