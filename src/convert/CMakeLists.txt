bitmill_layer(convert USES models text COLD)
