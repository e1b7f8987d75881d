bitmill_layer(selftest USES ref COLD)
