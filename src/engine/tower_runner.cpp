// Each view is a sequence of one ragged batch. All that a run needs lies in one buffer, with the inputs at its start.
#include "engine/tower_runner.h"

#include <algorithm>
#include <numeric>

#include "models/graph.h"

namespace bitmill {
namespace {

/// The ops of a run over `views` of one size, and where their operands lie.
struct TowerPass {
  TowerPass(const Device& device, const Tower& tower, Extent view, int64_t views, std::byte* memory,
            bool batch_invariant)
      : grid(tower.patch_grid(view)), lead(tower.class_row.empty() ? 0 : 1), rows(lead + grid.area()) {
    const int64_t pages = ceil_div(rows, kPageTokens);
    const int64_t all = views * rows;
    const KvLayout layout{tower.cache.heads, tower.cache.head_dim};
    Graph places(tower.weights, {}, memory);
    batch = {.positions = places.activation(1, all, DType::i32),
             .starts = places.activation(1, views + 1, DType::i32),
             .page_table = places.activation(views, pages, DType::i32),
             .rotary_positions = places.activation(2, all, DType::i32)};
    positions = places.activation(all, tower.hidden);
    patches = places.activation(all, tower.patch * tower.patch * Pixels::kChannels);
    output = places.activation(views * tower.output_grid(view).area(), tower.output_width);
    const int64_t page_words = layout.heads > 0 ? ceil_div(device.kv_page_bytes(layout), 4) : 0;
    const KvCache cache{places.activation(views * pages, page_words).data, views * pages, layout};

    Step step{.inputs = patches, .batch = batch, .caches = {&cache, 1}};
    step.batch_invariant = batch_invariant;
    Graph graph(tower.weights, step, memory + places.scratch_bytes());
    const Tensor x = graph.activation(all, tower.hidden);
    graph.add(Elementwise{.a = positions, .y = x});
    for (const Tower::Stage& stage : tower.stages) graph.scoped([&] { stage(graph, x, output); });
    ops = graph.take_ops();
    bytes = places.scratch_bytes() + graph.scratch_bytes();
  }

  /// The column and the row of a view's patch, which are numbered square by square.
  [[nodiscard]] std::pair<int64_t, int64_t> place_of(int64_t patch, int64_t merge) const {
    const int64_t square = patch / (merge * merge);
    const int64_t across = grid.width / merge;
    return {square % across * merge + patch % merge, square / across * merge + patch / merge % merge};
  }

  Extent grid;
  int64_t lead;  // rows before a view's patches
  int64_t rows;  // of a view
  Batch batch;
  Tensor positions;
  Tensor patches;
  Tensor output;
  std::vector<Op> ops;
  int64_t bytes = 0;
};

template <class T>
void upload(Device& device, const Tensor& to, const std::vector<T>& values) {
  device.upload(to.data, values.data(), std::ssize(values) * size_of(to.dtype));
}

void upload_positions(Device& device, const Tower& tower, const TowerPass& pass) {
  const Batch& batch = pass.batch;
  const int64_t all = batch.positions.cols;
  std::vector<int32_t> slots(all);
  std::vector<int32_t> axes(2 * all);
  std::vector<float> learned = tower.class_row;
  learned.resize(pass.rows * tower.hidden);
  for (int64_t row = pass.lead; row < pass.rows; ++row) {
    const auto [x, y] = pass.place_of(row - pass.lead, tower.merge);
    tower.embed_position(pass.grid, x, y, std::span(learned).subspan(row * tower.hidden, tower.hidden));
    for (int64_t same = row; same < all; same += pass.rows) {
      slots[same] = static_cast<int32_t>(row);
      axes[same] = static_cast<int32_t>(y);
      axes[all + same] = static_cast<int32_t>(x);
    }
  }
  std::vector<int32_t> starts{0};
  for (int64_t first = 0; first < all; first += pass.rows) {
    starts.push_back(static_cast<int32_t>(first + pass.rows));
    upload(device, pass.positions.row_range(first, pass.rows), learned);
  }
  std::vector<int32_t> pages(batch.page_table.rows * batch.page_table.cols);
  std::iota(pages.begin(), pages.end(), 0);
  upload(device, batch.positions, slots);
  upload(device, batch.starts, starts);
  upload(device, batch.page_table, pages);
  upload(device, batch.rotary_positions, axes);
}

std::vector<float> patches_of(const Pixels& view, const Tower& tower, const TowerPass& pass) {
  std::vector<float> values(pass.rows * pass.patches.cols);
  const int64_t pixel_step = tower.channels_first ? 1 : Pixels::kChannels;
  const int64_t channel_step = tower.channels_first ? tower.patch * tower.patch : 1;
  for (int64_t patch = 0; patch < pass.grid.area(); ++patch) {
    const auto [column, row] = pass.place_of(patch, tower.merge);
    float* to = &values[(pass.lead + patch) * pass.patches.cols];
    for (int64_t y = 0; y < tower.patch; ++y) {
      const uint8_t* from = view.at(column * tower.patch, row * tower.patch + y);
      for (int64_t x = 0; x < tower.patch; ++x, to += pixel_step) {
        for (int64_t c = 0; c < Pixels::kChannels; ++c)
          to[c * channel_step] = tower.gain[c] * static_cast<float>(*from++) + tower.offset[c];
      }
    }
  }
  return values;
}

}  // namespace

int64_t TowerRunner::bytes(const Device& device, const Tower& tower, Extent view, int64_t views) {
  std::byte anywhere{};  // the ops never run
  return TowerPass(device, tower, view, views, &anywhere, /*batch_invariant=*/false).bytes;
}

std::vector<float> TowerRunner::run(std::span<const Pixels> views) {
  const Extent size = views[0].size;
  const int64_t count = std::ssize(views);
  const bool is_new = size != view_ || count != views_;
  views_ = 0;  // until its positions are there
  if (const int64_t needed = is_new ? bytes(*device_, *tower_, size, count) : 0; needed > bytes_) {
    memory_.reset();
    bytes_ = 0;
    memory_ = device_->allocate(needed);
    bytes_ = needed;
  }
  const TowerPass pass(*device_, *tower_, size, count, memory_.get(), batch_invariant_);
  if (is_new) upload_positions(*device_, *tower_, pass);
  view_ = size;
  views_ = count;
  for (int64_t i = 0; i < count; ++i) {
    upload(*device_, pass.patches.row_range(i * pass.rows, pass.rows), patches_of(views[i], *tower_, pass));
  }
  device_->run(pass.ops, {});
  std::vector<float> output(pass.output.rows * pass.output.cols);
  device_->download(output.data(), pass.output.data, std::ssize(output) * size_of(DType::f32));
  return output;
}

}  // namespace bitmill
