bitmill_layer(gpu USES kernels COLD)
