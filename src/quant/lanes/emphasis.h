// How much each weight's error counts in the encoder's search, given the importance of its column. Each encoder
// includes it within a namespace of its own, so it has no guard.

/// A share of a group's mean importance that every column gets, since a text never shows all that a model will meet.
constexpr float kDamping = 0.01F;
/// Least squares shrinks weights, and so every output the same way. To offset that, a weight counts as its size plus
/// this many times the mean size in its group.
constexpr float kSizeFloor = 2.5F;

/// For a group of weights, in floats or in vectors of them. The results have a mean of 1.
template <class Number>
void emphasize(const Number* weights, Number* importance, int count) {
  const auto size_of = [&](int i) { return weights[i] < 0 ? -weights[i] : weights[i]; };
  const auto n = static_cast<float>(count);
  Number mean_importance{}, mean_size{}, total{};
  for (int i = 0; i < count; ++i) {
    mean_importance += importance[i] / n;
    mean_size += size_of(i) / n;
  }
  for (int i = 0; i < count; ++i) {
    importance[i] =
        (importance[i] / (mean_importance + 1e-30F) + kDamping) * (size_of(i) / (mean_size + 1e-30F) + kSizeFloor);
    total += importance[i];
  }
  for (int i = 0; i < count; ++i) importance[i] *= n / total;
}
