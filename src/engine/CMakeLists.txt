bitmill_layer(engine USES models ops)
