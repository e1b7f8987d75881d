bitmill_layer(ref USES ops)
