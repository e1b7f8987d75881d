bitmill_layer(io USES quant LINKS nlohmann_json::nlohmann_json COLD)
