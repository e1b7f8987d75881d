// The blocks that towers are made of.
#pragma once

#include <string>
#include <vector>

#include "models/layer_norm_blocks.h"
#include "models/padded_attention.h"
#include "models/vision/reader.h"

namespace bitmill {

/// How the image is resampled, and how its bytes become numbers.
void read_pixel_scale(TowerReader& reader);
/// The same, and the first stage: the convolution that embeds each patch, as a matmul. A kernel over
/// several frames is summed, since an image is the same in each.
void read_patches(TowerReader& reader, int64_t merge = 1);
/// For a tower whose views are all one square: the image is stretched to it, and each patch has a learned position.
/// `first` rows of their table come before those of the patches, and are returned.
std::vector<float> read_square_view(TowerReader& reader, int64_t first = 0);
/// One view of the whole image.
Framing whole_view(Extent size, std::string before = {}, std::string after = {});

LayerNorm read_layer_norm(TowerReader& reader, const std::string& name, int64_t width);

/// Each patch attends to all of its view.
PaddedAttention read_view_attention(TowerReader& reader);
/// down(activation(up(x))), from the tensors NAME_up and NAME_down.
Branch read_plain_mlp(TowerReader& reader, const std::string& name);
/// The layer of CLIP's encoder: attention and then that MLP, each after a LayerNorm.
void read_encoder_layer(TowerReader& reader, const PaddedAttention& attention);
/// All such layers with no rotation, and the LayerNorm after them.
void read_siglip_encoder(TowerReader& reader);

/// y = W x + b
void project(Graph& graph, const Linear& linear, const Tensor& x, const Tensor& y);
/// `gain` times the mean of each square of `merge` x `merge` patches.
Tensor mean_of_squares(Graph& graph, const Tensor& x, int64_t merge, float gain = 1);

}  // namespace bitmill
