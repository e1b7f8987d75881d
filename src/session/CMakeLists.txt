# Whoever links it also supplies `open_device`, so that `make races` can do without the GPU layers.
bitmill_layer(session USES placement shards engine text grammar media COLD)
