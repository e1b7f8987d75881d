bitmill_layer(kernels USES lang ops COLD)
