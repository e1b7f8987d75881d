bitmill_layer(api USES engine text ref cpu cuda sim COLD)
