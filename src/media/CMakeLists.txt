# Only the headers of the decoding libraries: each library is opened when a file needs it.
bitmill_layer(media USES base)
