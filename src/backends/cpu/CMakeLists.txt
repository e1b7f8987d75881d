bitmill_layer(cpu USES ops)
