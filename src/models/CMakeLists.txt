bitmill_layer(models USES ops io COLD)
