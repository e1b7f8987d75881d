bitmill_layer(sim USES checker gpu COLD)
