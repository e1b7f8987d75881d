// A vision tower: how an image is cut into views and marked in a prompt, and the network from a view to its vectors.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "media/image/pixels.h"
#include "models/network.h"

namespace bitmill {

/// What the tower sees at once: the whole image, or a tile of it.
struct ImageView {
  std::string before;  // its rows, in the prompt
  Region region;       // of the image after `Framing::resizes`
  Extent size;         // that the region is then resized to
};

struct Framing {
  std::vector<Extent> resizes;  // in turn, since each rounds
  std::vector<ImageView> views;
  std::string after;
};

/// Patches are its rows. They come in squares of `merge` x `merge`, each of which becomes one row of the output, so
/// that merging them only reads the same memory in wider rows.
struct Tower {
  /// Works on the stream `x`, f32 [patches, hidden], or writes some of the output `y`.
  using Stage = std::function<void(Graph& graph, const Tensor& x, const Tensor& y)>;

  // The prompt, of a model that chats.
  std::string placeholder;      // that the chat template writes for an image
  std::string row_token;        // whose id an image's rows have
  bool grid_positions = false;  // their rotary positions are a time, a row and a column

  // The pixels.
  std::function<Framing(Extent image)> frame;
  Extent largest_view;
  Resampling filter = Resampling::bicubic;
  std::array<float, Pixels::kChannels> gain{};  // a byte b becomes gain * b + offset
  std::array<float, Pixels::kChannels> offset{};
  int64_t patch = 0;
  int64_t merge = 1;
  bool channels_first = false;  // in a patch; if not, it goes by row, column and channel

  // The network.
  int64_t hidden = 0;
  int64_t output_width = 0;
  bool pools = false;  // the output has one row for a view
  CacheShape cache;    // one serves all layers
  /// The stream starts with these, and the first stage adds the patches.
  std::function<void(Extent grid, int64_t column, int64_t row, std::span<float> out)> embed_position;
  std::vector<float> class_row;  // if there is one, it comes first, with no pixels
  /// `Step::inputs` has the patches. `Batch::rotary_positions` are rows, then columns.
  std::vector<Stage> stages;
  WeightStore weights;
  std::vector<float> patch_kernel;  // that `weights` lists

  [[nodiscard]] Extent patch_grid(Extent view) const { return {view.width / patch, view.height / patch}; }
  [[nodiscard]] Extent output_grid(Extent view) const {
    return pools ? Extent{1, 1} : Extent{view.width / patch / merge, view.height / patch / merge};
  }
};

/// Whether a model of this kind reads images, given a tower. GGUF keeps that in another file, the projector.
bool takes_images(const Checkpoint& model);
/// Whether `file` holds a tower that suits the model. For a folder, the two are the same.
bool holds_tower(const Checkpoint& file, const Checkpoint& model, const Network& network);
/// Checks every setting and shape, as `describe_network` does. Matrices of floats are to become `format`, if given.
Tower describe_tower(const Checkpoint& file, const Checkpoint& model, const Format* format);
/// The most rows that a view can have where they attend to each other. It is known before the tower is.
int64_t longest_joint_span(const Checkpoint& model);

}  // namespace bitmill
